"""Write the table fixtures: recipes/wine.csv, and Parquet files from pyarrow.

Requires scikit-learn and pyarrow. Run it from the repository root.
"""

import csv
import datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_wine

FIXTURES = Path("crates/fulmen-zoo/tests/fixtures/table")


def write_wine_tables() -> None:
    data = load_wine()
    names = [*data.feature_names, "cultivar"]
    rows = [
        [*map(float, values), str(data.target_names[label])]
        for values, label in zip(data.data, data.target, strict=True)
    ]
    with open("recipes/wine.csv", "w", newline="") as file:
        cells = [[f"{cell:.10g}" for cell in row[:-1]] + row[-1:] for row in rows]
        csv.writer(file, lineterminator="\n").writerows([names, *cells])
    table = pa.table(dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))
    codecs = dict(zip(names, ["snappy", "zstd", "gzip", "lz4", "none"] * 3, strict=False))
    pq.write_table(table, FIXTURES / "wine.parquet", row_group_size=100, compression=codecs)


def write_type_tables() -> None:
    """Write types.csv, and types.parquet with an extra nested column that CSV cannot store."""
    day = datetime.date(2024, 5, 17)
    columns = {
        "count": pa.array([None, 200, 3, 4], pa.uint8()),
        "price": pa.array([Decimal("-1.25"), Decimal("0.05"), None, Decimal("8.00")]),
        "colour": pa.array([None, "red", "blue", "red"]).dictionary_encode(),
        "fresh": pa.array([True, False, None, True]),
        "day": pa.array([day, day, None, day]),
        "label": pa.array([1, 2, 1, 2]),
    }
    table = pa.table(columns)
    with open(FIXTURES / "types.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(table.to_pylist())
    nested = table.add_column(1, "tags", pa.array([[1], [], [2, 3], None]))
    pq.write_table(nested, FIXTURES / "types.parquet")


if __name__ == "__main__":
    FIXTURES.mkdir(parents=True, exist_ok=True)
    write_wine_tables()
    write_type_tables()

"""Writes the Parquet files with which the `Table` tests check declared types and limits.

Needs pandas and pyarrow. Run it from the repository root.
"""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

FIXTURES = Path("crates/fulmen-zoo/tests/fixtures/table")


def write_times() -> None:
    """One table as CSV and in every time unit."""
    table = pd.DataFrame(
        {
            "created": pd.to_datetime(["2024-05-17 13:45:10", "2023-01-02 00:00:01", None] * 2),
            "wait": pd.to_timedelta([90, 200_000, 7, None, 61, 3], "s"),
            "label": ["p", "q"] * 3,
        }
    )
    table.to_csv(FIXTURES / "times.csv", index=False)
    for unit in ("s", "ms", "us", "ns"):
        types = {"created": f"datetime64[{unit}]", "wait": f"timedelta64[{unit}]"}
        converted = pa.Table.from_pandas(table.astype(types)).replace_schema_metadata()
        pq.write_table(converted, FIXTURES / f"times-{unit}.parquet")


def write_codes() -> None:
    """Strings that look like numbers or like missing values, and an index with duplicates."""
    table = pd.DataFrame(
        {
            "agent": ["007", "7", "07", "7"],
            "account": [2**62 + 1, 2**62 + 2] * 2,
            "label": ["NA", "yes"] * 2,
        },
        index=[5, 5, 9, 2],
    )
    table.to_parquet(FIXTURES / "codes.parquet", compression="brotli")


def write_partitions() -> None:
    table = pa.table({"size": [1.5, 2.5, 4.5, 8.5], "label": ["a b", "a b", "c", "c"]})
    directory = FIXTURES / "partitioned"
    pq.write_to_dataset(table, directory, ["label"], basename_template="part-{i}.parquet")


def write_null_rows() -> None:
    """100 million rows in a few kilobytes."""
    table = pa.table({"label": pa.nulls(100_000_000)})
    sizes = {"row_group_size": 50_000_000, "max_rows_per_page": 50_000_000}
    pq.write_table(table, FIXTURES / "null-rows.parquet", **sizes)


if __name__ == "__main__":
    write_times()
    write_codes()
    write_partitions()
    write_null_rows()

"""Write a Parquet file of edge-case column types with pyarrow, for the Parquet loader's tests."""

from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FIXTURE = Path(__file__).resolve().parent.parent / "crates/fulmen/tests/fixtures/columns.parquet"

COLUMNS = {
    "small": pa.array([-1, 2, 3], pa.int8()),
    "unsigned": pa.array([4_000_000_000, 0, 1], pa.uint32()),
    "flag": [True, False, True],
    "double": [0.1, 0.2, 0.3],
    "text": ["a", "", "größer"],
    "fixed": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
    "ragged": [[7], [], [8, 9]],
    "holes": [1.0, None, 3.0],
    "list_holes": [[1], [None], [3]],
    "money": [Decimal("1.50")] * 3,
    "nested": [[[1]], [[2]], [[3]]],
}

if __name__ == "__main__":
    pq.write_table(pa.table(COLUMNS), FIXTURE, row_group_size=2, store_schema=False)

"""Checks that the Python code in docs/tables.md reproduces `fulmen predict` from an export.

Usage: python oracles/table_export.py PATH_TO_FULMEN. Needs torch, pandas and safetensors.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

DOCS = Path(__file__).resolve().parent.parent / "docs/tables.md"


def create_table(row_count: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    area, days = rng.normal(90, 30, row_count).round(1), rng.integers(0, 300, row_count)
    table = pd.DataFrame(
        {
            "district": rng.choice(["North", "South side", "NA", ""], row_count),
            "area": np.where(rng.random(row_count) < 0.1, np.nan, area),
            "listed": (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).strftime(
                "%d/%m/%Y"
            ),
            "commute": pd.to_timedelta(rng.integers(5, 90, row_count), "min"),
            "garden": rng.choice([True, False], row_count),
        }
    )
    score = area + days / 5 + 40 * (table.district == "North") + 20 * table.garden
    return table.assign(price=1.7e9 + score, band=pd.qcut(score, 3, ["low", "middle", "high"]))


def compare_predictions(binary: Path, target: str, ignored: str) -> None:
    def run_fulmen(arguments: str) -> Any:
        command = [str(binary), *arguments.split(), "--run_dir", "run", "--json"]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    create_table(1000, seed=0).to_csv("train.csv", index=False)
    create_table(500, seed=1).iloc[:, ::-1].to_csv("new.csv", index=False)
    columns = f"--data.target {target} --data.ignore {ignored}"
    run_fulmen(f"fit --data Table --data.path train.csv {columns} --trainer.max_epochs 5")
    run_fulmen("export --output exported")
    expected = run_fulmen("predict --data.predict_path new.csv")["prediction"]
    namespace: dict[str, Any] = {}
    exec(DOCS.read_text().split("```python\n")[1].split("```")[0], namespace)
    actual = namespace["predictions"]
    if isinstance(expected[0], str):
        assert actual == expected, "the predicted classes differ"
        print(f"{target}: all {len(actual)} classes are equal")
    else:
        difference = np.abs(np.subtract(actual, expected)).max()
        assert difference < 1e-3, f"the predictions differ by {difference}"
        print(f"{target}: {len(actual)} values differ by at most {difference:.1e}")


if __name__ == "__main__":
    fulmen = Path(sys.argv[1]).resolve()
    for names in [("band", "price"), ("price", "band")]:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            compare_predictions(fulmen, *names)

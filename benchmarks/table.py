"""Time end-to-end training on a CSV file of one million rows, in fulmen and in Lightning.

Each process reads the file, standardizes 16 numeric columns, one-hot encodes 4 categorical columns,
trains the built-in Mlp with Adam for one epoch, and validates on 10% of the rows.
Requires lightning and pandas.

    python benchmarks/table.py target/release/fulmen
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROW_COUNT, BATCH_SIZE = 1_000_000, 256


def write_table(path: Path) -> None:
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    numbers, codes = rng.normal(size=(ROW_COUNT, 16)), rng.integers(0, 6, size=(ROW_COUNT, 4))
    score = numbers[:, 0] * numbers[:, 1] + numbers[:, 2] + codes[:, 0] % 2
    frame = pd.DataFrame((numbers * 40 + 100).round(2)).add_prefix("x")
    for column in range(4):
        frame[f"c{column}"] = np.array(["ash", "beech", "elm", "fir", "oak", "yew"])[
            codes[:, column]
        ]
    frame["label"] = np.array(["low", "middle", "high"])[np.digitize(score, [0, 1])]
    frame.to_csv(path, index=False)


def train_lightning(path: str) -> None:
    import lightning
    import pandas as pd
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    class Mlp(lightning.LightningModule):
        def __init__(self, inputs: int) -> None:
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 3)
            )

        def training_step(self, batch: Any) -> Any:
            loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch: Any) -> None:
            logits = self.net(batch[0])
            self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]))
            self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters(), lr=1e-3)

    frame, train_row_count = pd.read_csv(path), ROW_COUNT * 9 // 10
    labels = torch.tensor(pd.factorize(frame.pop("label"))[0])
    numeric = frame.select_dtypes("number").columns
    frame[numeric] = (frame[numeric] - frame[numeric][:train_row_count].mean()) / frame[numeric][
        :train_row_count
    ].std()
    inputs = torch.tensor(pd.get_dummies(frame).to_numpy("float32")).contiguous()
    train = DataLoader(
        TensorDataset(inputs[:train_row_count], labels[:train_row_count]), BATCH_SIZE, shuffle=True
    )
    validation = DataLoader(
        TensorDataset(inputs[train_row_count:], labels[train_row_count:]), BATCH_SIZE
    )
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu")
    trainer.fit(Mlp(inputs.shape[1]), train, validation)
    print("\n" + json.dumps({"val_acc": float(trainer.callback_metrics["val_acc"])}))


def time_command(name: str, command: list[str], directory: str) -> float:
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    accuracy = json.loads(result.stdout.splitlines()[-1])["val_acc"]
    print(
        f"{name:<10} {seconds:6.1f} s  ({cpu_seconds:.1f} s of CPU)  val_acc {accuracy:.3f}",
        flush=True,
    )
    return seconds


def main(fulmen: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_table(Path(directory, "table.csv"))
        flags = "--data Table --data.path table.csv --data.target label"
        flags += f" --data.batch_size {BATCH_SIZE}"
        fulmen_command = [
            str(fulmen),
            "fit",
            *flags.split(),
            "--trainer.max_epochs=1",
            "--json",
        ]
        lightning_command = [
            sys.executable,
            str(Path(__file__).resolve()),
            "--lightning",
            "table.csv",
        ]
        fulmen_seconds = time_command(
            "fulmen", [*fulmen_command, "--trainer.accelerator=cpu"], directory
        )
        lightning_seconds = time_command("Lightning", lightning_command, directory)
        print(f"fulmen is {lightning_seconds / fulmen_seconds:.1f} times as fast")


if __name__ == "__main__":
    if sys.argv[1] == "--lightning":
        train_lightning(sys.argv[2])
    else:
        main(Path(sys.argv[1]).resolve())

"""PyTorch reference results for the built-in models, and numpy files for the array reader.

    python oracles/stock_models.py write
        rewrites crates/fulmen-zoo/tests/fixtures, with small models
    python oracles/stock_models.py check target/release/fulmen FASHION_MNIST_DIRECTORY
        trains the default-sized models in PyTorch and in the binary, and compares the results

Requires torch, safetensors, numpy and scikit-learn.
"""

import argparse
import csv
import gzip
import inspect
import json
import random
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch_models import Cnn, Gpt, Mlp, compute_loss, read_idx

FIXTURES = Path(__file__).parent.parent / "crates/fulmen-zoo/tests/fixtures"
STEP_COUNT = 20
LOSS_TOLERANCE = 1e-4
WEIGHT_TOLERANCE = 1e-5
OPTIMIZERS: dict[str, dict[str, float]] = {
    "SGD": {"lr": 0.01, "momentum": 0.9},
    "Adam": {"lr": 1e-3},
    "AdamW": {"lr": 1e-3, "weight_decay": 0.1},
}


@dataclass
class DataSpec:
    """The `data` section of a fulmen config, and the equivalent tensors."""

    name: str
    args: dict[str, Any]
    x: Tensor
    y: Tensor


def write_npz_data(directory: Path, x: Any, y: Any, batch_size: int) -> DataSpec:
    np.savez_compressed(directory / "data.npz", x_train=x, y_train=y)
    targets = torch.tensor(y, dtype=torch.float32 if y.dtype.kind == "f" else torch.int64)
    args = {"path": "data.npz", "batch_size": batch_size}
    return DataSpec("Npz", args, torch.tensor(x, dtype=torch.float32), targets)


def write_idx(path: Path, array: Any) -> None:
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), mtime=0))


def read_idx_data(directory: Path, path: Path, batch_size: int) -> DataSpec:
    x = read_idx(directory / path / "train-images-idx3-ubyte.gz")
    y = read_idx(directory / path / "train-labels-idx1-ubyte.gz")
    return DataSpec(
        "Idx", {"path": str(path), "batch_size": batch_size}, x[:, None] / 255, y.long()
    )


def write_text_data(directory: Path, text: str, context: int, batch_size: int) -> DataSpec:
    (directory / "text.txt").write_bytes(text.encode())
    windows = torch.tensor(list(text.encode())).unfold(0, context + 1, context)
    args = {"path": "text.txt", "context": context, "batch_size": batch_size}
    return DataSpec("Text", args, windows[:, :-1], windows[:, 1:])


def write_case(
    directory: Path, model: nn.Module, model_args: dict[str, Any], data: DataSpec
) -> None:
    """Train with each optimizer, and write the results and the equivalent fulmen config."""
    save_file(model.state_dict(), directory / "init.safetensors")
    batch_size = data.args["batch_size"]
    batches = list(zip(data.x.split(batch_size), data.y.split(batch_size), strict=True))
    runs = []
    for name, args in OPTIMIZERS.items():
        model.load_state_dict(load_file(directory / "init.safetensors"))
        optimizer = getattr(torch.optim, name)(model.parameters(), **args)
        losses = []
        for step in range(STEP_COUNT):
            x, y = batches[step % len(batches)]
            loss = compute_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        entry = {"class_path": f"torch.optim.{name}", "init_args": args}
        runs.append({"optimizer": entry, "losses": losses})
        if name == "SGD":
            save_file(model.state_dict(), directory / "sgd.safetensors")
    config = {
        "init_weights": "init.safetensors",
        "trainer": {"max_steps": STEP_COUNT, "log_every_n_steps": 1, "accelerator": "cpu"},
        "model": {"class_path": type(model).__name__, "init_args": model_args},
        "data": {
            "class_path": data.name,
            "init_args": {**data.args, "shuffle": False, "val_fraction": 0},
        },
    }
    (directory / "config.json").write_text(json.dumps(config) + "\n")
    (directory / "runs.json").write_text(json.dumps(runs) + "\n")


def write_dtypes() -> None:
    base_array = np.arange(24).reshape(2, 3, 4)
    arrays: dict[str, Any] = {
        f"{kind}_{byte_order}_{order}": base_array.astype(order_prefix + kind, order=order)  # type: ignore
        for kind in ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
        for byte_order, order_prefix in [("little", "<"), ("big", ">")]
        for order in "CF"
    }
    arrays["bool"] = np.array([True, False])
    arrays["strings"] = np.array(["cat", "dog"])
    arrays["objects"] = np.array([1, None])
    arrays["records"] = np.zeros(2, dtype=[("a", "f4"), ("b", "i4")])
    arrays["complex"] = np.array([1j])
    np.savez(FIXTURES / "dtypes.npz", **arrays)


def write_fixtures() -> None:
    directories = [FIXTURES / name for name in ["mlp", "regression", "cnn", "gpt"]]
    for directory in directories:
        directory.mkdir(parents=True, exist_ok=True)
    mlp, regression, cnn, gpt = directories
    write_dtypes()

    # With 100 samples, each epoch ends on a partial batch, and 20 steps span three epochs.
    digits = load_digits()
    images, labels = digits.images[:100], digits.target[:100]
    args: dict[str, Any] = {"hidden": [16, 12]}
    write_case(mlp, Mlp(64, 10, **args), args, write_npz_data(mlp, images / 16, labels, 12))

    rows = images[:, 3] / 16
    data = write_npz_data(regression, rows, rows[:, 2] - rows[:, 5] ** 2, 12)
    write_case(regression, Mlp(8, 1, **args), args, data)

    write_idx(cnn / "train-images-idx3-ubyte.gz", images * 15)
    write_idx(cnn / "train-labels-idx1-ubyte.gz", labels)
    args = {"channels": [4, 6], "hidden": 16}
    write_case(cnn, Cnn(8, **args), args, read_idx_data(cnn, Path(), 12))

    words = ["rain", "falls", "on", "the", "naïve", "hill", "and", "stops.\n"]
    text = " ".join(random.Random(0).choices(words, k=150))
    args = {"layers": 2, "width": 8, "heads": 2}
    write_case(gpt, Gpt(12, **args), args, write_text_data(gpt, text, 12, 8))


def compare_runs(binary: Path, directory: Path) -> bool:
    passed = True
    for run in json.loads((directory / "runs.json").read_text()):
        name = run["optimizer"]["class_path"].split(".")[-1]
        command = [str(binary), "fit", "--config", "config.json", "--run_dir", name]
        command += ["--optimizer", json.dumps(run["optimizer"])]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(result.stderr)
        with open(directory / name / "metrics.csv") as file:
            losses = [float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]]
        max_difference = max(abs(a - b) for a, b in zip(losses, run["losses"], strict=True))
        passed &= max_difference <= LOSS_TOLERANCE
        line = f"{directory.name:4} {name:6} losses differ by {max_difference:.1e}"
        if name == "SGD":
            actual = load_file(directory / name / "checkpoints/last.safetensors")
            expected = load_file(directory / "sgd.safetensors").items()
            max_difference = max(
                (actual[f"model.{key}"] - value).abs().max().item() for key, value in expected
            )
            passed &= max_difference <= WEIGHT_TOLERANCE
            line += f", weights by {max_difference:.1e}"
        print(line)
    return passed


def check_binary(binary: Path, images: Path) -> bool:
    with tempfile.TemporaryDirectory() as root:
        directories = [Path(root, name) for name in ["mlp", "cnn", "gpt"]]
        for directory in directories:
            directory.mkdir()
        mlp, cnn, gpt = directories
        data = read_idx_data(mlp, images, 64)
        write_case(mlp, Mlp(784, 10), {}, data)
        write_case(cnn, Cnn(28), {}, data)
        write_case(gpt, Gpt(64), {}, write_text_data(gpt, inspect.getsource(argparse), 64, 16))
        return all([compare_runs(binary, directory) for directory in directories])


def main() -> None:
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("write")
    check_parser = commands.add_parser("check")
    check_parser.add_argument("binary", type=Path)
    check_parser.add_argument("images", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.command == "write":
        write_fixtures()
    elif not check_binary(args.binary.resolve(), args.images.resolve()):
        sys.exit(f"tolerance exceeded: {LOSS_TOLERANCE} for losses, {WEIGHT_TOLERANCE} for weights")


if __name__ == "__main__":
    main()

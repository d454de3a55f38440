"""Benchmark the components outside the training step against Lightning and torchvision.

These are validation, prediction, data loading with augmentation, the stall during a large
checkpoint save, and startup. Requires the packages in requirements.txt and an otherwise idle host:
`PYTHONPATH=oracles python benchmarks/components.py`.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import lightning
import peer_worker
import torch
import torch_models
from peers import Process, build_fulmen_config, time_fulmen
from PIL import Image
from run import describe_cpu, print_table, run_command
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms
from workloads import AUGMENTED, WORKLOADS, write_text

# Each count takes about one second.
BATCH_COUNTS = {"mlp": 800, "cnn": 200, "gpt": 60}
CHECKPOINT_FLOATS = 125_000_000


class Task(lightning.LightningModule):
    """The Lightning equivalent of the built-in models' steps."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: tuple[Tensor, Tensor], _: int) -> Tensor:
        return torch_models.compute_loss(self.model(batch[0]), batch[1])

    def validation_step(self, batch: tuple[Tensor, Tensor], _: int) -> None:
        logits = self.model(batch[0])
        self.log("val_loss", torch_models.compute_loss(logits, batch[1]), prog_bar=True)
        self.log("val_acc", (logits.argmax(-1) == batch[1]).float().mean(), prog_bar=True)

    def predict_step(self, batch: tuple[Tensor, Tensor], _: int) -> Any:
        logits = self.model(batch[0])
        return (logits[:, -1] if logits.dim() == 3 else logits).softmax(-1).max(-1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def measure_ms(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return 1e3 * (time.perf_counter() - start)


def run_fulmen(binary: Path, *arguments: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        process = Process([str(binary), *arguments], Path(directory))
        if process.child.wait() != 0:
            raise process.build_exit_error()


def time_evaluation(binary: Path, stage: str, name: str, data: Path) -> tuple[float, float]:
    """Return fulmen's and Lightning's ms per batch. Subtracting a 1-batch run removes startup."""
    workload, batch_count = WORKLOADS[name], BATCH_COUNTS[name]
    limit = "limit_val_batches" if stage == "validate" else "limit_predict_batches"
    Path("config.json").write_text(build_fulmen_config(name, data))
    flags = [f"--run_dir={Path(name).absolute()}", "--data.val_fraction=0.9"]
    one_step = ["--trainer.max_steps=1", f"--config={Path.cwd()}/config.json"]
    run_fulmen(binary, "fit", *flags, *one_step)
    if stage == "predict":
        inputs = data / "train-images-idx3-ubyte.gz" if data.is_dir() else data
        flags += [f"--data.predict_path={inputs}", "--output=predictions.csv"]
    x, y = peer_worker.read_data(workload.data, data, workload.context)
    task = Task(peer_worker.build_model(workload, x, y))
    loader = DataLoader(TensorDataset(x, y), workload.batch_size)

    def time_fulmen_stage(batches: int) -> float:
        arguments = [stage, *flags, f"--trainer.{limit}={batches}"]
        return measure_ms(lambda: run_fulmen(binary, *arguments))

    def time_lightning_stage(batches: int) -> float:
        trainer = lightning.Trainer(accelerator="cpu", **{limit: batches})
        return measure_ms(lambda: getattr(trainer, stage)(task, loader))

    time_lightning_stage(1)
    fulmen_ms = time_fulmen_stage(batch_count + 1) - time_fulmen_stage(1)
    peer_ms = time_lightning_stage(batch_count + 1) - time_lightning_stage(1)
    return fulmen_ms / batch_count, peer_ms / batch_count


class AugmentedDataset(Dataset):  # type: ignore[type-arg]
    """Loads samples through PIL, like torchvision's `FashionMNIST`."""

    def __init__(self, directory: Path) -> None:
        self.images = torch_models.read_idx(directory / "train-images-idx3-ubyte.gz").numpy()
        steps = [transforms.RandomCrop(28, 2), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose([*steps, transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(Image.fromarray(self.images[index]))


def time_loading(binary: Path, data: Path) -> tuple[float, float]:
    """fulmen's time includes training a linear layer. torchvision uses its fastest worker count."""

    def time_torchvision(workers: int) -> float:
        batches = iter(DataLoader(AugmentedDataset(data), 64, shuffle=True, num_workers=workers))
        next(batches)
        return measure_ms(lambda: [next(batches) for _ in range(200)]) / 200

    fulmen_ms = time_fulmen(binary, AUGMENTED, data, 1)[0]
    return fulmen_ms, min(time_torchvision(workers) for workers in [0, torch.get_num_threads()])


def time_checkpoint_save() -> tuple[float, float]:
    bench = run_command(
        "cargo", "x", "bench", "--bench", "engine", "--", "large_save", capture=True
    )
    model = nn.Linear(1, 2)
    model.register_buffer("padding", torch.randn(CHECKPOINT_FLOATS))
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, enable_checkpointing=False)
    trainer.fit(Task(model), DataLoader(TensorDataset(torch.ones(1, 1), torch.ones(1).long())))
    peer_ms = measure_ms(lambda: trainer.save_checkpoint("large.ckpt"))
    Path("large.ckpt").unlink()
    return float(re.findall(r"([\d.]+) ms", bench)[-1]), peer_ms


def time_startup(binary: Path) -> tuple[float, float]:
    """Return the wall time of a complete 1-step `fulmen fit`, and of `import lightning`."""
    fulmen_ms = measure_ms(lambda: run_fulmen(binary, "fit", "--trainer.max_steps=1"))
    command = [sys.executable, "-c", "import lightning"]
    return fulmen_ms, measure_ms(lambda: subprocess.check_call(command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--binary", type=Path, default="target/release/fulmen", help="a release build of fulmen")
    add("--repeats", type=int, default=3, help="rounds to take the median of (default: 3)")
    add("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist", metavar="DIR")
    args = parser.parse_args()
    binary, images = args.binary.absolute(), args.fashion_mnist.absolute()
    rows = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_text(text := Path(directory, "text.txt"))
        benchmarks: dict[str, Callable[[], tuple[float, float]]] = {
            f"{stage} {name}": partial(
                time_evaluation, binary, stage, name, text if name == "gpt" else images
            )
            for stage in ["validate", "predict"]
            for name in BATCH_COUNTS
        }
        benchmarks["load with crop and flip"] = partial(time_loading, binary, images)
        benchmarks["save 500 MB"] = time_checkpoint_save
        benchmarks["start"] = partial(time_startup, binary)
        for name, benchmark in benchmarks.items():
            # Lightning writes its progress bar to stdout.
            with contextlib.redirect_stdout(sys.stderr):
                rounds = [benchmark() for _ in range(args.repeats)]
            fulmen_ms, peer_ms = (median(times) for times in zip(*rounds, strict=True))
            times = {"fulmen": f"{fulmen_ms:.3g}", "Baseline": f"{peer_ms:.4g}"}
            rows[name] = times | {"Speedup": f"{peer_ms / fulmen_ms:.2f}×"}
    print(f"Milliseconds (median of {args.repeats}), on {describe_cpu()}\n")
    print_table(rows)


if __name__ == "__main__":
    main()

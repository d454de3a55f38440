"""Time the fine-tuning of ResNet-18 on JPEG files, in fulmen and in Lightning.

Requires lightning, safetensors, torchvision and an otherwise idle host:
`python benchmarks/fine_tune.py target/release/fulmen`. It takes about two minutes.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torchvision
from peers import Process, read_last_logged_step
from PIL import Image
from run import describe_cpu
from safetensors.torch import load_file, save_file
from torch import Tensor
from torchvision.transforms import v2

CLASS_COUNT, IMAGE_COUNT, BATCH_SIZE, WORKER_COUNT, MIN_AREA = 10, 640, 32, 2, 0.35
WARM_UP_STEPS = 2


def write_inputs(directory: Path) -> None:
    """Write ImageNet-sized images, random weights (values do not affect timing) and a config."""
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 12, (375, 500, 1))
    for index in range(IMAGE_COUNT):
        patches = Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8))
        pixels = np.asarray(patches.resize((500, 375))) + noise
        path = directory / f"images/{index % CLASS_COUNT}/{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    save_file(torchvision.models.resnet18().state_dict(), directory / "resnet18.safetensors")
    data = {
        "path": "images",
        "batch_size": BATCH_SIZE,
        "num_workers": WORKER_COUNT,
        "val_fraction": 0,
    }
    data |= {"random_resized_crop": MIN_AREA, "augment": ["flip"]}
    config = {
        "trainer": {"accelerator": "cpu", "max_epochs": -1, "log_every_n_steps": 1},
        "model": {"class_path": "ResNet", "init_args": {"pretrained": "resnet18.safetensors"}},
        "data": {"class_path": "ImageFolder", "init_args": data},
        "optimizer": {"class_path": "AdamW"},
    }
    (directory / "config.json").write_text(json.dumps(config))


def train_lightning(run_dir: str) -> None:
    """Run the equivalent Lightning job, logging to metrics.csv in `run_dir`."""
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = torchvision.models.resnet18()
            self.model.load_state_dict(load_file("resnet18.safetensors"))
            self.model.fc = torch.nn.Linear(512, CLASS_COUNT)

        def training_step(self, batch: tuple[Tensor, Tensor], _: int) -> Tensor:
            loss = torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    crop = [v2.ToImage(), v2.RandomResizedCrop(224, (MIN_AREA, 1)), v2.RandomHorizontalFlip()]
    scale = [
        v2.ToDtype(torch.float32, True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    dataset = torchvision.datasets.ImageFolder("images", v2.Compose(crop + scale))
    loader = torch.utils.data.DataLoader(
        dataset, BATCH_SIZE, shuffle=True, num_workers=WORKER_COUNT
    )
    logger = lightning.pytorch.loggers.CSVLogger(run_dir, "", "", flush_logs_every_n_steps=1)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=-1, logger=logger, log_every_n_steps=1
    )
    trainer.fit(Task(), loader)


def time_steps(command: list[str], directory: Path, steps: int) -> float:
    """Return the milliseconds per step after warm-up, from metrics.csv in the run directory."""
    run_dir = tempfile.mkdtemp(dir=directory)
    process = Process([*command, run_dir], directory)
    samples: list[tuple[int, float]] = []
    try:
        while not samples or samples[-1][0] - samples[0][0] < steps:
            time.sleep(0.1)
            if process.child.poll() is not None:
                raise process.build_exit_error()
            sample = read_last_logged_step(Path(run_dir, "metrics.csv"))
            if sample and sample[0] >= WARM_UP_STEPS:
                samples.append(sample)
    finally:
        process.stop()
    return 1e3 * (samples[-1][1] - samples[0][1]) / (samples[-1][0] - samples[0][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of fulmen")
    parser.add_argument(
        "--repeats", type=int, default=3, help="rounds to take the median of (default: 3)"
    )
    parser.add_argument("--steps", type=int, default=4, help="timed steps per round (default: 4)")
    parser.add_argument("--as-lightning", metavar="RUN_DIR", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_lightning:
        return train_lightning(args.as_lightning)
    if min(args.repeats, args.steps) < 1:
        parser.error(f"--repeats ({args.repeats}) and --steps ({args.steps}) must be positive")
    binary = str(args.binary.absolute())
    commands = {
        "fulmen": [binary, "fit", "--config", "config.json", "--run_dir"],
        "Lightning": [sys.executable, __file__, binary, "--as-lightning"],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory))
        for _ in range(args.repeats):
            for name, command in commands.items():
                times[name].append(time_steps(command, Path(directory), args.steps))
                print(f"{name}: {times[name][-1]:.0f} ms", file=sys.stderr)
    fulmen_ms, peer_ms = map(median, times.values())
    print(f"Milliseconds per step of {BATCH_SIZE} images, on {describe_cpu()}")
    print(f"fulmen {fulmen_ms:.0f}, Lightning {peer_ms:.0f}: {peer_ms / fulmen_ms:.2f}×")


if __name__ == "__main__":
    main()

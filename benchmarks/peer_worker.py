"""Train one workload in one peer framework. `peers.Peer` launches this script.

After warm-up it prints "ready". Each line on stdin is a duration in seconds; the script trains for
that long and prints the milliseconds per step. Progress bars are written to stderr.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
import torch_models
from torch import Tensor, nn
from workloads import ALL_WORKLOADS, Workload

WARM_UP_SECONDS = 0.5
WARM_UP_STEPS = 5


class StepTimer:
    """Called after each step. Blocks on stdin between rounds, leaving the CPU to other peers."""

    def __init__(self, responses: TextIO) -> None:
        self.responses = responses
        self.is_warmed_up = False
        self.seconds = WARM_UP_SECONDS
        self.steps = -WARM_UP_STEPS
        self.start = float("inf")

    def __call__(self) -> None:
        self.steps += 1
        if self.steps == 0:
            self.start = time.perf_counter()
        elapsed = time.perf_counter() - self.start
        if elapsed < self.seconds:
            return
        print(
            1e3 * elapsed / self.steps if self.is_warmed_up else "ready",
            file=self.responses,
            flush=True,
        )
        request = sys.stdin.readline()
        if not request:
            sys.exit()
        self.is_warmed_up, self.seconds = True, float(request)
        self.steps, self.start = -WARM_UP_STEPS, float("inf")


def write_random_npz(path: Path) -> None:
    generator = np.random.default_rng(0)
    x = generator.standard_normal((60_000, 32), dtype=np.float32)
    np.savez(path, x_train=x, y_train=generator.integers(2, size=len(x)))


def read_data(kind: str, path: Path, context: int) -> tuple[Tensor, Tensor]:
    if kind == "Npz":
        arrays = np.load(path)
        return torch.from_numpy(arrays["x_train"]), torch.from_numpy(arrays["y_train"])
    if kind == "Idx":
        images = torch_models.read_idx(path / "train-images-idx3-ubyte.gz")
        labels = torch_models.read_idx(path / "train-labels-idx1-ubyte.gz")
        return images[:, None].float().div_(255), labels.long()
    tokens = torch.from_numpy(np.fromfile(path, np.uint8)).long()
    windows = tokens.unfold(0, context + 1, context)
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


def build_model(workload: Workload, x: Tensor, y: Tensor) -> nn.Module:
    if workload.model == "Mlp":
        return torch_models.Mlp(x[0].numel(), int(y.max()) + 1, **workload.model_args)
    if workload.model == "ResNet":
        import torchvision

        resnet = torchvision.models.resnet18(num_classes=int(y.max()) + 1)
        resnet.conv1 = nn.Conv2d(x.shape[1], 64, 7, stride=2, padding=3, bias=False)
        return resnet
    return getattr(torch_models, workload.model)(x.shape[-1], **workload.model_args)


def train_pytorch(
    model: nn.Module, x: Tensor, y: Tensor, batch_size: int, on_step_end: StepTimer, compiled: bool
) -> None:
    """An optimized PyTorch loop: no logging, batched indexing, fused Adam, channels-last."""
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def eager_loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return torch_models.compute_loss(model(inputs), targets)

    loss: Callable[[Tensor, Tensor], Tensor] = torch.compile(eager_loss) if compiled else eager_loss
    while True:
        # Drop the last partial batch, whose shape would trigger a recompilation.
        for indices in torch.randperm(len(x))[: len(x) // batch_size * batch_size].view(
            -1, batch_size
        ):
            loss(x.index_select(0, indices), y.index_select(0, indices)).backward()
            optimizer.step()
            optimizer.zero_grad()
            on_step_end()


def train_lightning(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    batch_size: int,
    on_step_end: Callable[[], None],
    device: str,
    rank_count: int = 1,
) -> None:
    """Train with the default `Trainer` options, following Lightning's tutorial."""
    # Identical to `lightning.pytorch`, and more often preinstalled on clusters.
    import pytorch_lightning as lightning

    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: tuple[Tensor, Tensor], _: int) -> Tensor:
            loss = torch_models.compute_loss(self.model(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            on_step_end()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

    samples = torch.utils.data.TensorDataset(x, y)
    loader = torch.utils.data.DataLoader(samples, batch_size=batch_size, shuffle=True)
    lightning.Trainer(accelerator=device, devices=rank_count, max_epochs=-1).fit(Task(), loader)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["lightning", "eager", "compiled"])
    parser.add_argument("workload", choices=list(ALL_WORKLOADS))
    parser.add_argument("data", type=Path, help="a missing .npz file is filled with random rows")
    parser.add_argument("device", choices=["cpu", "cuda"], help="Lightning's accelerator")
    args = parser.parse_args()
    # Lightning writes its progress bar to stdout, which is reserved for responses.
    on_step_end = StepTimer(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)
    workload = ALL_WORKLOADS[args.workload]
    if workload.data == "Npz" and not args.data.exists():
        write_random_npz(args.data)
    torch.manual_seed(1)
    x, y = read_data(workload.data, args.data, workload.context)
    model = build_model(workload, x, y)
    if args.peer == "lightning":
        train_lightning(model, x, y, workload.batch_size, on_step_end, args.device)
    else:
        train_pytorch(
            model, x, y, workload.batch_size, on_step_end, compiled=args.peer == "compiled"
        )


if __name__ == "__main__":
    main()

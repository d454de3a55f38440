"""Checks a fulmen binary on an NVIDIA GPU, and benchmarks it against Lightning.

It needs the binary, the `recurrent` example, benchmarks/, oracles/, a C compiler, and a Python with
torch and Lightning. It needs no network, cargo or dataset. The binaries load that Python's
libtorch. docs/devices.md has the results.
"""

import argparse
import csv
import gzip
import json
import os
import re
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from peers import Peer, time_fulmen
from workloads import GPT2_SIZED, WORKLOADS, write_text

Config = dict[str, Any]
STEPS = 40
TIMEOUT_SECONDS = 300
PREVIOUS_CHECKPOINT = "checkpoints/previous.safetensors"
MODELS = {"Mlp": "Idx", "Cnn": "Idx", "Gpt": "Text"}
DIVERGING_FLAGS = ["--optimizer", "SGD", "--optimizer.lr", "1e12"]
# Preloaded to count the calls of the CUDA runtime that block the host.
SYNC_COUNTER_SOURCE = r"""
#include <dlfcn.h>
#include <stdio.h>
#define COUNT(name) int name(void* argument) { \
    fputs("[sync]", stderr); \
    return ((int (*)(void*))dlsym(dlopen(RUNTIME, RTLD_LAZY), #name))(argument); }
COUNT(cudaStreamSynchronize) COUNT(cudaEventSynchronize) COUNT(cudaDeviceSynchronize)
"""


def write_images(directory: Path) -> None:
    """Write a dataset of Fashion-MNIST's shape, in which each class is a template plus noise."""
    generator = np.random.default_rng(0)
    labels = generator.integers(10, size=60_000, dtype=np.uint8)
    templates = generator.integers(56, size=(10, 28, 28), dtype=np.uint8)
    images = templates[labels] + generator.integers(200, size=(60_000, 28, 28), dtype=np.uint8)
    for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        compressed = gzip.compress(header + array.tobytes(), compresslevel=0)
        (directory / f"train-{name}-ubyte.gz").write_bytes(compressed)


class Checker:
    def __init__(self, binary: Path, recurrent_binary: Path, directory: Path) -> None:
        self.binary, self.recurrent_binary = binary, recurrent_binary
        self.directory, self.run_count = directory, 0
        self.data = {
            "Npz": directory / "rows.npz",
            "Idx": directory,
            "Text": directory / "text.txt",
        }

    def build_command(
        self, model: str, model_args: Config | None = None, **trainer: Any
    ) -> tuple[list[str], Path]:
        self.run_count += 1
        run, data = self.directory / f"run{self.run_count}", MODELS.get(model, "Idx")
        defaults = {"accelerator": "cuda", "max_steps": STEPS, "log_every_n_steps": 10}
        config: Config = {
            "seed_everything": 1,
            "trainer": defaults | {"limit_val_batches": 4, "val_check_interval": 20} | trainer,
            "model": {"class_path": model, "init_args": {"dropout": 0} | (model_args or {})},
            "data": {"class_path": data, "init_args": {"path": str(self.data[data])}},
        }
        path = run.with_suffix(".json")
        path.write_text(json.dumps(config))
        binary = self.binary if model in MODELS else self.recurrent_binary
        return [str(binary), "fit", "--config", str(path), "--run_dir", str(run)], run

    def fit(self, model: str, model_args: Config | None = None, **trainer: Any) -> Path:
        command, run = self.build_command(model, model_args, **trainer)
        run_command(command)
        return run

    def fit_expecting_error(self, model: str, flags: list[str], **trainer: Any) -> str:
        return run_command(self.build_command(model, **trainer)[0] + flags, expected_status=1)

    def check_parity(self) -> str:
        # By default cuDNN's convolutions round to TensorFloat-32, as they do in PyTorch.
        with mock.patch.dict(os.environ, NVIDIA_TF32_OVERRIDE="0"):
            errors = {
                model: compare_losses(self.fit(model), self.fit(model, accelerator="cpu"))
                for model in [*MODELS, "Recurrent"]
            }
        require(max(errors.values()) < 2e-3, f"the losses differ from the CPU's: {errors}")
        return f"largest differences from the CPU's losses: {format_errors(errors)}"

    def check_precisions(self) -> str:
        reference, errors = self.fit("Gpt"), {}
        for precision in ["64-true", "bf16-mixed", "16-mixed", "bf16-true"]:
            errors[precision] = compare_losses(reference, self.fit("Gpt", precision=precision))
        require(min(errors.values()) > 0 and max(errors.values()) < 0.1, f"{errors}")
        return f"largest differences from 32-true's losses: {format_errors(errors)}"

    def require_exact_resume(
        self, model: str, model_args: Config, signal_number: int, **trainer: Any
    ) -> None:
        trainer |= {"max_steps": 400, "save_every": "7 steps"}
        uninterrupted = self.fit(model, model_args, **trainer)
        command, run = self.build_command(model, model_args, **trainer)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child:
            while child.poll() is None and time.monotonic() < deadline:
                if (run / PREVIOUS_CHECKPOINT).exists():
                    break
                time.sleep(0.001)
            child.send_signal(signal_number)
        was_signalled = child.returncode in (-signal_number, 128 + signal_number)
        require(was_signalled, f"{model} with {trainer} exited with {child.returncode}")
        run_command(command)
        for name in ["metrics.csv", "checkpoints/last.safetensors"]:
            is_equal = (run / name).read_bytes() == (uninterrupted / name).read_bytes()
            require(is_equal, f"{name} differs after resuming {model} {model_args} with {trainer}")

    def check_resume(self) -> str:
        cases: list[tuple[str, int, Config]] = [
            ("Cnn", signal.SIGKILL, {"accumulate_grad_batches": 2, "gradient_clip_val": 1}),
            ("Gpt", signal.SIGTERM, {"precision": "16-mixed"}),
            ("Gpt", signal.SIGKILL, {"precision": "bf16-mixed", "cuda_graphs": True}),
        ]
        for model, signal_number, trainer in cases:
            self.require_exact_resume(model, {"dropout": 0.2}, signal_number, **trainer)
        return f"{len(cases)} killed runs with dropout resume to the uninterrupted runs' bytes"

    def fit_with_equal_weights(self, model: str, **trainer: Any) -> Path:
        plain = self.fit(model, {"dropout": 0.2})
        changed = self.fit(model, {"dropout": 0.2}, **trainer)
        is_equal = read_weights(plain) == read_weights(changed)
        require(is_equal, f"{trainer} changes the weights of {model}")
        return changed

    def check_graphs(self) -> str:
        for model in [*MODELS, "Recurrent"]:
            self.fit_with_equal_weights(model, cuda_graphs=True)
        return "captured steps are bit-identical to eager steps"

    def check_probes(self) -> str:
        probes = [
            {"function": "dead_units", "type": "ReLU"},
            {"function": "heat_map", "tag": "conv", "triggers": ["on_validation_start"]},
        ]
        run = self.fit_with_equal_weights("Cnn", probes=probes, profiler=True)
        image_count = len(list(run.rglob("*.png")))
        require(image_count > 0, "the `heat_map` probe wrote no image")
        return f"probes write {image_count} images and leave the weights bit-identical"

    def check_nccl(self) -> str:
        """An explicit strategy uses c10d even on one rank."""
        reference, errors = self.fit("Gpt"), {}
        with mock.patch.dict(os.environ, NCCL_DEBUG="INFO", NCCL_DEBUG_FILE="/dev/stderr"):
            for strategy in ["ddp", "zero2"]:
                command, run = self.build_command("Gpt", strategy=strategy)
                output = run_command(command)
                require("Destroy COMPLETE" in output, f"NCCL was not shut down: {output[-1500:]}")
                errors[strategy] = compare_losses(reference, run)
            output = self.fit_expecting_error("Mlp", DIVERGING_FLAGS, strategy="ddp")
            require("Abort COMPLETE" in output, f"NCCL was not aborted: {output[-1500:]}")
        require(max(errors.values()) < 1e-4, f"the losses differ from one process's: {errors}")
        return (
            "NCCL is shut down after a run and aborted after an error; "
            f"largest differences from a plain run's losses: {format_errors(errors)}"
        )

    def count_syncs(self, model: str, model_args: Config, steps: int) -> int:
        """Count the host-device syncs of a run that logs and validates only at its end."""
        library = self.directory / "sync_counter.so"
        if not library.exists():
            runtime = f"libcudart.so.{str(torch.version.cuda).split('.')[0]}"
            compiler = ["cc", "-shared", "-fPIC", f'-DRUNTIME="{runtime}"', "-o", str(library)]
            subprocess.run([*compiler, "-xc", "-"], input=SYNC_COUNTER_SOURCE.encode(), check=True)
        intervals = dict.fromkeys(["max_steps", "log_every_n_steps", "val_check_interval"], steps)
        command, _ = self.build_command(model, model_args, **intervals)
        with mock.patch.dict(os.environ, LD_PRELOAD=str(library)):
            return run_command(command).count("[sync]")

    def check_recurrent(self) -> str:
        cases: list[Config] = [
            {"cell": "lstm", "dropout": 0.2},
            {"cell": "gru", "dropout": 0.2, "truncate": True},
        ]
        for model_args in cases:
            short, long = (self.count_syncs("Recurrent", model_args, steps) for steps in (10, 40))
            require(0 < short == long, f"{model_args}: {short} syncs in 10 steps, {long} in 40")
            self.require_exact_resume("Recurrent", model_args, signal.SIGKILL)
        for precision in ["bf16-mixed", "16-mixed", "bf16-true"]:
            self.fit("Recurrent", cases[0], precision=precision)
        return "LSTM and GRU with dropout: no warning, no sync in a step, and a bit-exact resume"

    def check_errors(self) -> str:
        output = self.fit_expecting_error("Mlp", DIVERGING_FLAGS)
        require(" in step " in output and "learning rate" in output, output)
        flags = ["--model.channels=[8192]", "--model.hidden=1", "--data.batch_size=50000"]
        output = self.fit_expecting_error("Cnn", flags, val_check_interval=1.0)
        require("`batch_size`" in output, output)
        return "the divergence error names its step, and the out-of-memory error names `batch_size`"

    def check_speed(self) -> str:
        rows = ["ms per step: Lightning, fulmen, fulmen with cuda_graphs"]
        for name in [*WORKLOADS, GPT2_SIZED]:
            data = self.data[WORKLOADS.get(name, WORKLOADS["gpt"]).data]
            peer = Peer(Path(sys.executable), "lightning", name, data, self.directory, "cuda")
            try:
                peer.read_response()
                lightning = peer.time_steps(2)
            finally:
                peer.stop()
            options = [{"accelerator": "cuda", "cuda_graphs": on} for on in (False, True)]
            timings = [time_fulmen(self.binary, name, data, 2, each)[0] for each in options]
            ratios = ", ".join(f"{ms:.3g} ({lightning / ms:.2f}×)" for ms in timings)
            rows.append(f"  {name}: {lightning:.3g}, {ratios}")
        return "\n".join(rows)


class CheckError(Exception):
    pass


def require(condition: bool, message: str) -> None:
    if not condition:
        raise CheckError(message)


def run_command(command: list[str], expected_status: int = 0) -> str:
    """Return the standard error of `command`, which must contain no warning from libtorch."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    status = result.returncode
    require(status == expected_status, f"exit status {status}: {result.stderr[-1500:]}")
    warnings = re.findall(r"\[W\d.*", result.stderr)
    require(not warnings, f"libtorch printed warnings: {warnings}")
    return result.stderr


def read_losses(run: Path) -> list[float]:
    with (run / "metrics.csv").open() as file:
        cells = [
            cell for row in csv.DictReader(file) for name, cell in row.items() if "loss" in name
        ]
    return [float(cell) for cell in cells if cell]


def compare_losses(a: Path, b: Path) -> float:
    return float(np.abs(np.array(read_losses(a)) - np.array(read_losses(b))).max())


def read_weights(run: Path) -> dict[str, bytes]:
    from safetensors.numpy import load_file

    tensors = load_file(run / "checkpoints/final.safetensors")
    return {name: array.tobytes() for name, array in tensors.items() if name.startswith("model.")}


def format_errors(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.1e}" for name, value in values.items())


CHECKS: dict[str, Callable[[Checker], str]] = {
    "parity": Checker.check_parity,
    "precisions": Checker.check_precisions,
    "resume": Checker.check_resume,
    "graphs": Checker.check_graphs,
    "probes": Checker.check_probes,
    "nccl": Checker.check_nccl,
    "recurrent": Checker.check_recurrent,
    "errors": Checker.check_errors,
    "speed": Checker.check_speed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="built against this Python's version of torch")
    parser.add_argument("--checks", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    args = parser.parse_args()
    binary = args.binary.absolute()
    libraries = [str(Path(torch.__file__).parent / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    failure_count = 0
    with tempfile.TemporaryDirectory() as directory:
        write_images(Path(directory))
        write_text(Path(directory, "text.txt"))
        checker = Checker(binary, binary.parent / "examples/recurrent", Path(directory))
        for name in args.checks:
            try:
                print(f"ok {name}: {CHECKS[name](checker)}", flush=True)
            except CheckError as error:
                failure_count += 1
                print(f"FAILED {name}: {error}", flush=True)
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()

"""Benchmark fulmen against Lightning and against optimized PyTorch loops.

Builds fulmen, installs the peers with pip (about 5 GB, once) and prints a table. Run it on an
otherwise idle host; it takes about five minutes. docs/performance.md describes the method.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from peers import ROOT, Peer, time_fulmen
from workloads import ALL_WORKLOADS, SHAPES, WORKLOADS, write_text

PEERS = {"lightning": "Lightning", "eager": "PyTorch, eager", "compiled": "PyTorch, compiled"}
FASHION_MNIST_FILES = ["train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"]


@dataclass
class Result:
    """Median milliseconds per step and peak memory in MB, keyed by framework."""

    times: dict[str, float]
    memory: dict[str, float]


def print_progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run_command(*command: str | Path, capture: bool = False) -> str:
    output = subprocess.PIPE if capture else sys.stderr
    try:
        return subprocess.run(command, cwd=ROOT, stdout=output, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"`{' '.join(map(str, command[:4]))}` failed: {error}")


def build_fulmen() -> Path:
    options = ["--release", "--bin", "fulmen", "--message-format", "json-render-diagnostics"]
    lines = run_command("cargo", "x", "build", *options, capture=True).splitlines()
    return next(Path(path) for line in lines if (path := json.loads(line).get("executable")))


def install_peers() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    venv = cache / "fulmen/benchmark-peers"
    requirements = ROOT / "benchmarks/requirements.txt"
    # Written last, so that an interrupted installation is retried.
    marker_file = venv / "installed.txt"
    if not marker_file.exists() or marker_file.read_text() != requirements.read_text():
        print_progress(f"Installing the peers in {venv}")
        run_command(sys.executable, "-m", "venv", "--clear", venv)
        run_command(venv / "bin/python", "-m", "pip", "install", "--requirement", requirements)
        marker_file.write_text(requirements.read_text())
    return venv / "bin/python"


def measure_workload(name: str, args: argparse.Namespace, directory: Path) -> Result:
    sources = {
        "Npz": directory / "rows.npz",
        "Idx": args.fashion_mnist,
        "Text": directory / "text.txt",
    }
    data = sources[ALL_WORKLOADS[name].data]
    peers: dict[str, Peer] = {}
    times: dict[str, list[float]] = defaultdict(list)
    memory = {"fulmen": 0.0}
    try:
        for kind in args.peers:
            print_progress(f"{name}: starting {kind}")
            peers[kind] = Peer(args.python, kind, name, data, directory)
            peers[kind].read_response()
        for _ in range(args.repeats):
            time, peak = time_fulmen(args.binary, name, data, args.seconds)
            times["fulmen"].append(time)
            memory["fulmen"] = max(memory["fulmen"], peak)
            for kind, peer in peers.items():
                times[kind].append(peer.time_steps(args.seconds))
            print_progress(
                f"{name}: " + ", ".join(f"{kind} {ms[-1]:.3g} ms" for kind, ms in times.items())
            )
    finally:
        memory |= {kind: peer.stop() for kind, peer in peers.items()}
    return Result({kind: median(ms) for kind, ms in times.items()}, memory)


def describe_cpu() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", cpu_info)
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    simd_suffix = (
        " with AVX-512" if "avx512f" in cpu_info else " with AVX2" if "avx2" in cpu_info else ""
    )
    return f"{core_count} cores of {name[1] if name else platform.machine()}{simd_suffix}"


def format_row(result: Result) -> dict[str, str]:
    """Return one table row, keyed by column header."""
    ms = result.times
    row = {PEERS.get(kind, kind): f"{time:.3g}" for kind, time in ms.items()}
    baselines = {"Lightning": ["lightning"], "best PyTorch": ["eager", "compiled"]}
    for name, kinds in baselines.items():
        if times := [ms[kind] for kind in kinds if kind in ms]:
            row[f"Speedup over {name}"] = f"{min(times) / ms['fulmen']:.2f}×"
    for kind in ["fulmen", "lightning"] if "lightning" in ms else []:
        row[f"MB, {PEERS.get(kind, kind)}"] = f"{result.memory[kind]:.0f}"
    return row


def print_table(named_rows: dict[str, dict[str, str]]) -> None:
    rows = [["", *next(iter(named_rows.values()))]]
    rows += [[name, *row.values()] for name, row in named_rows.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")


def parse_arguments() -> argparse.Namespace:
    def parse_file_path(text: str) -> Path:
        # Not resolved, because a virtual environment's python is a symlink.
        if not os.path.isfile(text):
            raise argparse.ArgumentTypeError(f"file not found: {text}")
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=[*WORKLOADS, *SHAPES], default=list(WORKLOADS))
    shapes_help = "run the workloads with non-default sizes instead of --workloads"
    add("--shapes", dest="workloads", action="store_const", const=list(SHAPES), help=shapes_help)
    add("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    add("--repeats", type=int, default=3, help="rounds to take the median of (default: 3)")
    add("--seconds", type=float, default=3, help="duration of each measurement (default: 3)")
    add("--python", type=parse_file_path, help="Python with the peers (default: install them)")
    add("--binary", type=parse_file_path, help="fulmen binary (default: build it)")
    add("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist", metavar="DIR")
    args = parser.parse_args()
    if args.repeats < 1 or not args.seconds > 0:
        parser.error(f"--repeats ({args.repeats}) and --seconds ({args.seconds}) must be positive")
    args.fashion_mnist = args.fashion_mnist.absolute()
    needs_images = any(ALL_WORKLOADS[name].data == "Idx" for name in args.workloads)
    if needs_images and not all(
        (args.fashion_mnist / name).is_file() for name in FASHION_MNIST_FILES
    ):
        parser.error(
            f"{args.fashion_mnist} must contain {' and '.join(FASHION_MNIST_FILES)}. "
            "Install Debian's package dataset-fashion-mnist, or download the files from "
            "https://github.com/zalandoresearch/fashion-mnist and pass --fashion-mnist DIR."
        )
    return args


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"The benchmark requires Python 3.11 or later, got {platform.python_version()}.")
    args = parse_arguments()
    args.binary = args.binary or build_fulmen()
    args.python = args.python or install_peers()
    with tempfile.TemporaryDirectory() as directory:
        write_text(Path(directory, "text.txt"))
        rows = {
            name: format_row(measure_workload(name, args, Path(directory)))
            for name in args.workloads
        }
    print(f"Milliseconds per step (median of {args.repeats}), on {describe_cpu()}\n")
    print_table(rows)


if __name__ == "__main__":
    main()

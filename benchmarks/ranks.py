"""Benchmark 2-rank DDP against Lightning, and measure the peak memory of ZeRO on 4 ranks.

Requires the packages in requirements.txt and an otherwise idle Linux host.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from peers import Process, time_fulmen
from workloads import WORKLOADS, write_text

WARM_UP_STEPS = 10
RESULT_FILE = "milliseconds.txt"


def train_lightning_ddp(name: str, data: Path, seconds: float) -> None:
    """Entry point of each Lightning rank. Rank 0 writes the step time to RESULT_FILE and exits."""
    import peer_worker

    workload = WORKLOADS[name]
    x, y = peer_worker.read_data(workload.data, data, workload.context)
    timestamps: list[float] = []

    def on_step_end() -> None:
        timestamps.append(time.perf_counter())
        timed = timestamps[WARM_UP_STEPS:]
        if timed and timed[-1] - timed[0] >= seconds and os.environ["LOCAL_RANK"] == "0":
            Path(RESULT_FILE).write_text(str(1e3 * (timed[-1] - timed[0]) / (len(timed) - 1)))
            sys.exit()

    model = peer_worker.build_model(workload, x, y)
    peer_worker.train_lightning(model, x, y, workload.batch_size, on_step_end, "cpu", rank_count=2)


def time_lightning(name: str, data: Path, seconds: float) -> float:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, str(Path(__file__).resolve()), "--seconds", str(seconds)]
        process = Process([*command, "--as-lightning", name, str(data)], Path(directory))
        process.child.wait()
        if not Path(directory, RESULT_FILE).exists():
            raise process.build_exit_error()
        # The pseudoterminal closes when rank 1 has also exited.
        process.reader.join()
        return float(Path(directory, RESULT_FILE).read_text())


def measure_peak_memory(binary: Path, strategy: str) -> list[int]:
    """Return the peak MB of each of 4 ranks, for 34 million parameters (135 MB) with Adam."""
    options = ["--model.hidden=[2048,2048,2048,2048,2048,2048,2048,2048,2048]", "--optimizer=Adam"]
    options += ["--trainer.devices=4", f"--trainer.strategy={strategy}", "--trainer.max_steps=4"]
    options += ["--trainer.enable_checkpointing=false", "--trainer.accelerator=cpu"]
    peaks: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as directory:
        process = Process([str(binary), "fit", *options], Path(directory))
        while process.child.poll() is None:
            ps_command = ["ps", "-o", "pid=", "--ppid", str(process.child.pid)]
            children = subprocess.run(ps_command, capture_output=True, check=False).stdout.split()
            for pid in [process.child.pid, *map(int, children)]:
                try:
                    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
                except OSError:
                    continue
                if peak:
                    peaks[pid] = round(int(peak[1]) * 1024 / 1e6)
            time.sleep(0.1)
        if process.child.returncode != 0:
            raise process.build_exit_error()
    return list(peaks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--binary", type=Path, default="target/release/fulmen", help="a release build of fulmen")
    add("--parts", nargs="+", choices=["mlp", "gpt", "zero"], default=["mlp", "gpt", "zero"])
    add("--repeats", type=int, default=3, help="rounds to take the median of (default: 3)")
    add("--seconds", type=float, default=4, help="duration of each measurement (default: 4)")
    add("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist", metavar="DIR")
    add("--as-lightning", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_lightning:
        return train_lightning_ddp(args.as_lightning[0], Path(args.as_lightning[1]), args.seconds)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    binary = args.binary.absolute()
    with tempfile.TemporaryDirectory() as directory:
        sources = {"mlp": args.fashion_mnist.absolute(), "gpt": Path(directory, "text.txt")}
        write_text(sources["gpt"])
        for name in (part for part in args.parts if part in sources):
            rounds = [
                (
                    time_fulmen(binary, name, sources[name], args.seconds, {"devices": 2})[0],
                    time_lightning(name, sources[name], args.seconds),
                )
                for _ in range(args.repeats)
            ]
            fulmen_ms, peer_ms = (median(times) for times in zip(*rounds, strict=True))
            speedup = peer_ms / fulmen_ms
            print(f"{name}: fulmen {fulmen_ms:.3g} ms, Lightning {peer_ms:.3g} ms, {speedup:.2f}×")
    for strategy in ["ddp", "zero1", "zero2"] if "zero" in args.parts else []:
        print(f"{strategy}: peak MB of each rank {measure_peak_memory(binary, strategy)}")


if __name__ == "__main__":
    main()

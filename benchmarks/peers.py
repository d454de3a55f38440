"""Launch and time fulmen and the peer frameworks as subprocesses."""

from __future__ import annotations

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import tempfile
import termios
import threading
import time
from pathlib import Path
from typing import Any

from workloads import ALL_WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
POLL_SECONDS = 0.25


class Process:
    """A subprocess whose stderr is a pseudoterminal, so that it renders its progress bar."""

    def __init__(self, command: list[str], directory: Path, **options: Any) -> None:
        self.command = command
        self.last_output = b""
        master_fd, slave_fd = pty.openpty()
        termios.tcsetwinsize(slave_fd, (40, 120))
        environment = {**os.environ, "PYTHONPATH": str(ROOT / "oracles"), "TERM": "xterm"}
        options = {"stdin": subprocess.DEVNULL, "stdout": slave_fd, **options}
        self.child = subprocess.Popen(
            command, cwd=directory, env=environment, stderr=slave_fd, text=True, **options
        )
        os.close(slave_fd)
        self.reader = threading.Thread(target=self.drain_output, args=[master_fd], daemon=True)
        self.reader.start()

    def drain_output(self, master_fd: int) -> None:
        # On Linux, a read fails with EIO once the slave side is closed.
        with open(master_fd, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while output := file.read(1 << 16):
                self.last_output = (self.last_output + output)[-4000:]

    def build_exit_error(self) -> SystemExit:
        self.reader.join(timeout=5)
        output = self.last_output.decode(errors="replace")
        return SystemExit(f"{' '.join(self.command)} failed:\n{output}")

    def stop(self) -> float:
        """Kill the subprocess and return its peak resident memory in MB."""
        if self.child.returncode is not None:
            return 0
        os.kill(self.child.pid, signal.SIGKILL)
        _, self.child.returncode, usage = os.wait4(self.child.pid, 0)
        return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


class Peer(Process):
    """A peer_worker.py process. It persists across rounds to import and compile only once."""

    def __init__(
        self,
        python: Path,
        peer: str,
        workload: str,
        data_path: Path,
        directory: Path,
        device: str = "cpu",
    ) -> None:
        script = ROOT / "benchmarks/peer_worker.py"
        command = [str(python), str(script), peer, workload, str(data_path), device]
        super().__init__(command, directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def read_response(self) -> str:
        line = self.child.stdout.readline() if self.child.stdout else ""
        if not line:
            raise self.build_exit_error()
        return line

    def time_steps(self, seconds: float) -> float:
        print(seconds, file=self.child.stdin, flush=True)
        return float(self.read_response())


def read_last_logged_step(log_path: Path) -> tuple[int, float] | None:
    """Return the step in the last row of the metrics.csv at `log_path`, and the file's mtime."""
    try:
        log_stat = log_path.stat()
        with log_path.open("rb") as file:
            file.seek(max(0, log_stat.st_size - 200))
            rows = file.read().splitlines()
        if len(rows) < 2 or log_path.stat().st_size != log_stat.st_size:
            return None
        return int(rows[-1].split(b",")[1]), log_stat.st_mtime
    except FileNotFoundError:
        return None


def build_fulmen_config(
    workload_name: str, data_path: Path, trainer_options: dict[str, Any] | None = None
) -> str:
    workload = ALL_WORKLOADS[workload_name]
    data_args = {"path": str(data_path), "batch_size": workload.batch_size, "val_fraction": 0}
    data_args |= workload.data_args
    if workload.data == "Text":
        data_args["context"] = workload.context
    config = {
        "seed_everything": 1,
        "trainer": {"accelerator": "cpu", "max_epochs": -1} | (trainer_options or {}),
        "model": {"class_path": workload.model, "init_args": workload.model_args},
        "data": {"class_path": workload.data, "init_args": data_args},
    }
    return json.dumps(config)


def time_fulmen(
    binary: Path,
    workload_name: str,
    data_path: Path,
    seconds: float,
    trainer_options: dict[str, Any] | None = None,
) -> tuple[float, float]:
    """Return the milliseconds per step (from metrics.csv) and peak MB of a `fulmen fit`."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(
            build_fulmen_config(workload_name, data_path, trainer_options)
        )
        command = [str(binary), "fit", "--config", "config.json", "--run_dir", "run"]
        process = Process(command, Path(directory))
        samples: list[tuple[int, float]] = []
        try:
            while not samples or samples[-1][1] - samples[0][1] < seconds:
                time.sleep(POLL_SECONDS)
                if process.child.poll() is not None:
                    raise process.build_exit_error()
                if sample := read_last_logged_step(Path(directory, "run/metrics.csv")):
                    samples.append(sample)
        finally:
            peak_mb = process.stop()
    (first_step, start), (last_step, end) = samples[0], samples[-1]
    return 1e3 * (end - start) / (last_step - first_step), peak_mb

"""Runs fulmen under torchrun and mpirun, on two nodes of which one fails, and with slow DNS.

It needs root, iproute2, openmpi-bin and torch. Each node is a network namespace that the script
creates and removes, so nothing listens on a real interface. Each run is compared with one process
at the same global batch size, or bit for bit with an uninterrupted run.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

NODES = [f"fulmen-{os.getpid()}-{index}" for index in range(2)]
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
TIMEOUT_SECONDS = 600
BATCH_SIZE = 16
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
# A linear model, so that rounding differences do not grow.
FIT = ["fit", "--model.hidden=[]", "--optimizer=SGD", "--optimizer.lr=0.01", "--seed_everything=1"]
FIT += ["--trainer.max_epochs=-1", "--trainer.save_every=10 steps", "--trainer.accelerator=cpu"]
FIT += ["--trainer.log_every_n_steps=5"]
SILENT_NAME_SERVER = """
import signal, socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
print("listening", flush=True)
signal.pause()
"""


def run_ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def create_two_nodes() -> Iterator[None]:
    try:
        for name in NODES:
            run_ip("netns", "add", name)
        peer = ["peer", "veth0", "netns", NODES[1]]
        run_ip("link", "add", "veth0", "netns", NODES[0], "type", "veth", *peer)
        for name, address in zip(NODES, ADDRESSES, strict=True):
            run_ip("-n", name, "address", "add", f"{address}/24", "dev", "veth0")
            for link in ["lo", "veth0"]:
                run_ip("-n", name, "link", "set", link, "up")
        yield
    finally:
        for name in NODES:
            kill_processes(name)
            subprocess.run(["ip", "netns", "delete", name], check=False)


def list_processes(node: str) -> list[int]:
    result = subprocess.run(["ip", "netns", "pids", node], capture_output=True, check=False)
    return [int(pid) for pid in result.stdout.split()]


def kill_processes(node: str) -> None:
    for process in list_processes(node):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)


class Job:
    """A command that runs on one of the nodes."""

    def __init__(self, node: int, command: list[str], directory: Path, **variables: str) -> None:
        descriptor, name = tempfile.mkstemp(dir=directory)
        self.log = Path(name)
        self.process = subprocess.Popen(
            ["ip", "netns", "exec", NODES[node], *command],
            cwd=directory,
            env={**os.environ, **variables},
            stdout=descriptor,
            stderr=descriptor,
        )
        os.close(descriptor)

    def read_output(self) -> str:
        return self.log.read_text()

    def wait_for_exit(self, status: int = 0) -> str:
        if (actual := self.process.wait(TIMEOUT_SECONDS)) != status:
            sys.exit(f"{self.process.args!r} exited with {actual}:\n{self.read_output()}")
        return self.read_output()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{self.process.args!r} exited or timed out:\n{self.read_output()}")
            time.sleep(0.05)


class Checks:
    def __init__(self, binary: Path, directory: Path) -> None:
        self.binary, self.directory = binary, directory

    def build_fit_command(self, run: str, steps: int, batch_size: int = BATCH_SIZE) -> list[str]:
        limits = [f"--trainer.max_steps={steps}", f"--data.batch_size={batch_size}"]
        return [str(self.binary), *FIT, *limits, f"--run_dir={run}"]

    def read_step(self, run: str) -> int:
        log = self.directory / run / "metrics.csv"
        rows = log.read_text().splitlines()[1:-1] if log.exists() else []
        return int(rows[-1].split(",")[1]) if rows else 0

    def wait_for_more_steps(self, job: Job, run: str) -> None:
        target_step = self.read_step(run) + 25
        job.wait_until(lambda: self.read_step(run) >= target_step)

    def measure_distance(self, *runs: str) -> float:
        a, b = (load_file(self.directory / run / "checkpoints/last.safetensors") for run in runs)
        return max(np.abs(a[name] - b[name]).max() for name in a if name.startswith("model."))

    def compare_with_one_process(self, run: str, steps: int, ranks: int) -> None:
        Job(
            0, self.build_fit_command(f"{run}-single", steps, ranks * BATCH_SIZE), self.directory
        ).wait_for_exit()
        distance = self.measure_distance(run, f"{run}-single")
        print(f"{run}: {steps} steps, {distance:.1e} from one process")
        if not distance < 1e-5:
            sys.exit("The difference exceeds the tolerance of 1e-5.")

    def check_torchrun(self) -> None:
        launcher = [*TORCHRUN, "--nproc-per-node=3", "--master-addr=127.0.0.1"]
        Job(0, launcher + self.build_fit_command("torchrun", 100), self.directory).wait_for_exit()
        self.compare_with_one_process("torchrun", 100, 3)

    def check_mpirun(self) -> None:
        launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
        Job(0, launcher + self.build_fit_command("mpirun", 100), self.directory).wait_for_exit()
        self.compare_with_one_process("mpirun", 100, 2)

    def start_on_both_nodes(self, run: str, steps: int) -> list[Job]:
        """Start two ranks on each node. The second node has no access to the run directory."""
        command = [
            *self.build_fit_command(run, steps),
            "--trainer.devices=2",
            "--trainer.num_nodes=2",
        ]
        return [
            Job(node, command, directory, NODE_RANK=str(node), MASTER_ADDR=ADDRESSES[0])
            for node, directory in enumerate(
                [self.directory, Path(tempfile.mkdtemp(dir=self.directory))]
            )
        ]

    def check_nodes(self) -> None:
        for lost in [1, 0]:
            jobs = self.start_on_both_nodes("resumed", -1)
            self.wait_for_more_steps(jobs[0], "resumed")
            # The link goes down first, so that the other node receives no TCP reset.
            run_ip("-n", NODES[lost], "link", "set", "veth0", "down")
            kill_processes(NODES[lost])
            jobs[lost].process.wait()
            start = time.monotonic()
            message = jobs[1 - lost].wait_for_exit(status=1).splitlines()[-1]
            seconds, remaining = time.monotonic() - start, list_processes(NODES[1 - lost])
            print(f"node {lost} lost: the other exited after {seconds:.0f} s with `{message}`")
            if (
                seconds > 30
                or remaining
                or not message.startswith(f"error: rank {2 * lost} failed")
            ):
                sys.exit(f"Expected rank {2 * lost} within 30 s; remaining processes: {remaining}.")
            run_ip("-n", NODES[lost], "link", "set", "veth0", "up")
        steps = self.read_step("resumed") + 60
        for run in ["resumed", "uninterrupted"]:
            for job in self.start_on_both_nodes(run, steps):
                job.wait_for_exit()
        logs = {
            (self.directory / run / "metrics.csv").read_text()
            for run in ["resumed", "uninterrupted"]
        }
        if self.measure_distance("resumed", "uninterrupted") != 0 or len(logs) != 1:
            sys.exit("The resumed run differs from the uninterrupted one.")
        print(f"nodes: after {steps} steps, the weights and the log are the uninterrupted run's")

    def check_elastic(self) -> None:
        """Start with two ranks. A node with a third rank joins, and later fails."""

        def start_agent(node: int, ranks: int) -> Job:
            options = ["--nnodes=1:2", f"--nproc-per-node={ranks}", "--max-restarts=5"]
            options += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400"]
            options += [f"--rdzv-conf=is_host={1 - node},last_call_timeout=2"]
            options += [f"--local-addr={ADDRESSES[node]}"]
            command = TORCHRUN + options + self.build_fit_command("elastic", -1)
            # With a shared store, torchrun's own agents time out when one joins.
            return Job(node, command, self.directory, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")

        def wait_for_steps_after(message: str) -> None:
            first.wait_until(lambda: message in first.read_output())
            self.wait_for_more_steps(first, "elastic")

        first = start_agent(0, 2)
        wait_for_steps_after("")
        second = start_agent(1, 1)
        wait_for_steps_after("now divided by 3")
        kill_processes(NODES[1])
        second.process.wait()
        wait_for_steps_after("now divided by 2")
        kill_processes(NODES[0])
        first.process.wait()
        steps = self.read_step("elastic") + 60
        Job(0, self.build_fit_command("elastic", steps), self.directory).wait_for_exit()
        self.compare_with_one_process("elastic", steps, 2)

    def check_dns(self) -> None:
        """Two local ranks, with a name server that never answers."""
        resolver_config = self.directory / "resolv.conf"
        resolver_config.write_text("nameserver 127.0.0.1\noptions timeout:16 attempts:1\n")
        server = Job(0, [sys.executable, "-c", SILENT_NAME_SERVER], self.directory)
        server.wait_until(lambda: "listening" in server.read_output())
        # `ip netns exec` gives each command a private mount namespace.
        mount = [
            "sh",
            "-c",
            'mount --bind "$0" /etc/resolv.conf && exec "$@"',
            str(resolver_config),
        ]
        start = time.monotonic()
        command = [*mount, *self.build_fit_command("dns", 100), "--trainer.devices=2"]
        Job(0, command, self.directory).wait_for_exit()
        print(f"dns: finished after {time.monotonic() - start:.0f} s")
        server.process.kill()
        server.process.wait()
        self.compare_with_one_process("dns", 100, 2)


def main() -> None:
    names = ["torchrun", "mpirun", "nodes", "elastic", "dns"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the fulmen binary")
    parser.add_argument("--checks", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, create_two_nodes():
        checks = Checks(args.binary.absolute(), Path(directory))
        for name in args.checks:
            getattr(checks, f"check_{name}")()


if __name__ == "__main__":
    main()

"""Check that real TensorBoard and MLflow servers report the same values as metrics.csv.

A run is killed and resumed while both servers are running, and the MLflow server is restarted
during it. Requires `pip install tensorboard mlflow`. All traffic stays on loopback.

    python oracles/trackers.py target/release/fulmen
"""

import csv
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

TOKEN = "secret-token-must-not-be-stored"
CONFIG = """
trainer:
  max_epochs: 40
  log_every_n_steps: 5
  save_every: 250 steps
  enable_model_summary: false
  callbacks: [LearningRateMonitor, ThroughputMonitor]
  probes: [{function: histogram, path: head}, {function: heat_map, path: head}]
  logger:
    - TensorBoardLogger
    - {class_path: MLFlowLogger, experiment_name: oracle, flush_timeout: 5 min}
"""


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def get_json(port: int, path: str) -> Any:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}", timeout=60) as response:
        return json.load(response)


def wait_until(
    description: str, condition: Callable[[], object], poll_interval: float = 0.5
) -> None:
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        with suppress(OSError, KeyError):
            if condition():
                return print(f"ok: {description}", flush=True)
        time.sleep(poll_interval)
    raise TimeoutError(description)


def start_process(stack: ExitStack, log: str, *command: object) -> subprocess.Popen[bytes]:
    with open(log, "ab") as log_file:
        process = subprocess.Popen(
            map(str, command), stdout=log_file, stderr=log_file, process_group=0
        )  # type: ignore[call-overload]
    stack.callback(kill_process_group, process)
    return process


def kill_process_group(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_logged_series(name: str) -> list[tuple[int, float]]:
    with open("runs/one/metrics.csv") as file:
        return [
            (int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row.get(name)
        ]


def matches_log(actual: list[tuple[int, float]], name: str, tolerance: float) -> bool:
    expected = read_logged_series(name)
    return len(actual) == len(expected) > 0 and all(
        a[0] == b[0] and math.isclose(a[1], b[1], rel_tol=tolerance)
        for a, b in zip(actual, expected, strict=True)
    )


def check_tensorboard(port: int) -> None:
    def has_series(name: str) -> bool:
        points = get_json(port, f"data/plugin/scalars/scalars?run=one&tag={name}")
        return matches_log([(step, value) for _, step, value in points], name, 1e-6)

    wait_until(
        "TensorBoard has each step once", lambda: has_series("train_loss") and has_series("val_acc")
    )
    for plugin in ["histograms", "images"]:
        assert get_json(port, f"data/plugin/{plugin}/tags")["one"], plugin
    hparams = get_json(port, "data/plugin/hparams/experiment?request=%7B%7D")["hparamInfos"]
    assert {"model", "model.hidden", "data.batch_size"} <= {info["name"] for info in hparams}


def check_mlflow(port: int) -> None:
    import mlflow

    client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
    (run,) = client.search_runs([client.get_experiment_by_name("oracle").experiment_id])
    assert (run.info.status, run.data.params["model"]) == ("FINISHED", "Mlp")
    assert run.data.metrics["test_acc"] > 0.9
    for name in ["train_loss", "val_acc", "lr-Adam"]:
        history = client.get_metric_history(run.info.run_id, name)
        assert matches_log(sorted((point.step, point.value) for point in history), name, 0), name
    files = {file.path for file in client.list_artifacts(run.info.run_id)}
    assert {"config.yaml", "report.html"} < files, files
    run_files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in path.read_bytes() for path in [*run_files, Path("fit.log")])
    print("ok: MLflow has one finished run, with each step once")


def main(fulmen: Path, stack: ExitStack) -> None:
    mlflow_port, tensorboard_ports = (
        find_free_port(),
        {"true": find_free_port(), "false": find_free_port()},
    )
    os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{mlflow_port}"
    os.environ["MLFLOW_TRACKING_TOKEN"] = TOKEN
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    Path("config.yaml").write_text(CONFIG)
    Path("runs").mkdir()
    bin_directory = Path(sys.executable).parent

    def start_mlflow() -> subprocess.Popen[bytes]:
        options = (
            f"--host 127.0.0.1 --port {mlflow_port} --workers 1 --backend-store-uri sqlite:///db"
        )
        server = start_process(
            stack, "mlflow.log", bin_directory / "mlflow", "server", *options.split()
        )
        wait_until(
            "MLflow is up",
            lambda: get_json(mlflow_port, "api/2.0/mlflow/experiments/get?experiment_id=0"),
        )
        return server

    def start_fit() -> subprocess.Popen[bytes]:
        return start_process(
            stack, "fit.log", fulmen, "fit", "--config=config.yaml", "--run_dir=runs/one"
        )

    def wait_for_step(step: int) -> None:
        wait_until(
            f"step {step}", lambda: read_logged_series("train_loss")[-1:] >= [(step, 0)], 0.005
        )

    # TensorBoard has two readers, one in Rust and one in Python.
    for load_fast, port in tensorboard_ports.items():
        options = f"--logdir runs --host 127.0.0.1 --port {port} --reload_interval 1"
        options += f" --load_fast {load_fast}"
        start_process(stack, "tensorboard.log", bin_directory / "tensorboard", *options.split())
    server = start_mlflow()

    run = start_fit()
    wait_for_step(300)
    # Let both trackers read steps that the resume will roll back.
    run_record = Path("runs/one/mlflow/run.json")
    wait_until(
        "MLflow has the run", lambda: json.loads(run_record.read_text())["sent_bytes"], 0.005
    )
    run.send_signal(signal.SIGSTOP)
    for port in tensorboard_ports.values():
        path = "data/plugin/scalars/scalars?run=one&tag=train_loss"
        wait_until("TensorBoard has the run", lambda p=port, path=path: get_json(p, path))  # type: ignore[misc]
    kill_process_group(run)
    assert not Path("runs/one/checkpoints/final.safetensors").exists(), (
        "the fit finished before the kill"
    )

    run = start_fit()
    kill_process_group(server)
    wait_for_step(840)
    assert run.wait() == 0
    assert "MLflow at " in Path("fit.log").read_text(), "the outage was not reported"
    start_mlflow()
    assert start_fit().wait() == 0
    assert start_process(stack, "fit.log", fulmen, "test", "--run_dir=runs/one").wait() == 0

    for port in tensorboard_ports.values():
        check_tensorboard(port)
    check_mlflow(mlflow_port)


if __name__ == "__main__":
    program = Path(sys.argv[1]).resolve()
    with ExitStack() as cleanup:
        os.chdir(cleanup.enter_context(tempfile.TemporaryDirectory()))
        try:
            main(program, cleanup)
        finally:
            print(Path("fit.log").read_text())

"""Benchmark workloads: the built-in models, trained in fp32 with Adam on shuffled data."""

import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TEXT_BYTES = 2_000_000


@dataclass(frozen=True)
class Workload:
    """Class names and arguments are as in a fulmen config."""

    model: str
    data: str
    batch_size: int
    model_args: dict[str, Any] = field(default_factory=dict)
    context: int = 64
    data_args: dict[str, Any] = field(default_factory=dict)


WORKLOADS = {
    "tiny": Workload("Mlp", "Npz", 8, {"hidden": []}),
    "mlp": Workload("Mlp", "Idx", 64),
    "cnn": Workload("Cnn", "Idx", 64),
    "gpt": Workload("Gpt", "Text", 16),
}
# GPT-2's depth, width and context length. Too slow to time on a CPU.
GPT2_SIZED = "gpt2-sized"
# Widths and batch sizes from 0.25 to 4 times those of WORKLOADS, odd sizes, and batch norm.
SHAPES = {
    "mlp-narrow": Workload("Mlp", "Idx", 16, {"hidden": [64, 32]}),
    "mlp-wide": Workload("Mlp", "Idx", 16, {"hidden": [1024, 512]}),
    "mlp-large": Workload("Mlp", "Idx", 256, {"hidden": [1024, 512]}),
    "mlp-odd": Workload("Mlp", "Idx", 37, {"hidden": [301, 77]}),
    "cnn-narrow": Workload("Cnn", "Idx", 16, {"channels": [8, 16], "hidden": 32}),
    "cnn-wide": Workload("Cnn", "Idx", 16, {"channels": [128, 256], "hidden": 512}),
    "cnn-long": Workload("Cnn", "Idx", 256),
    "cnn-odd": Workload("Cnn", "Idx", 37, {"channels": [21, 45, 13], "hidden": 99}),
    "gpt-narrow": Workload("Gpt", "Text", 4, {"width": 32}),
    "gpt-wide": Workload("Gpt", "Text", 4, {"width": 512}),
    "gpt-long": Workload("Gpt", "Text", 16, context=256),
    "gpt-odd": Workload("Gpt", "Text", 7, {"width": 105, "heads": 3}, 53),
    "batch-norm": Workload("ResNet", "Idx", 64),
}
AUGMENTED = "augmented"
ALL_WORKLOADS = {
    **WORKLOADS,
    **SHAPES,
    AUGMENTED: Workload(
        "Mlp", "Idx", 64, {"hidden": []}, data_args={"augment": [{"random_crop": 2}, "flip"]}
    ),
    GPT2_SIZED: Workload("Gpt", "Text", 4, {"layers": 12, "width": 768, "heads": 12}, 1024),
}


def write_text(path: Path) -> None:
    """Write the first TEXT_BYTES of the Python standard library's sources to `path`."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    path.write_bytes(b"".join(source.read_bytes() for source in sources)[:TEXT_BYTES])

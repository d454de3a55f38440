"""Write PyTorch's reference weights after training with each `precision` setting.

Requires torch and safetensors: `python oracles/precision.py`.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

FIXTURES = Path(__file__).resolve().parent.parent / "crates/fulmen/tests/fixtures"
# Precision -> (weight dtype, autocast dtype).
PRECISIONS = {
    "32-true": (torch.float32, None),
    "64-true": (torch.float64, None),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "16-mixed": (torch.float32, torch.float16),
    "bf16-true": (torch.bfloat16, None),
}
SAMPLE_COUNT, BATCH_SIZE, ACCUMULATION_STEPS, MAX_GRAD_NORM = 64, 4, 2, 0.5


def train_model(weight_dtype: torch.dtype, autocast_dtype: torch.dtype | None) -> dict[str, Tensor]:
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(3, 8), nn.Tanh())
    net = nn.ModuleDict({"body": body, "head": nn.Linear(8, 3)}).to(weight_dtype)
    points = (torch.arange(3.0 * SAMPLE_COUNT) * 1.7).sin().view(-1, 3)
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    scaler = torch.amp.GradScaler("cpu", enabled=autocast_dtype == torch.float16)
    for batch_number, x in enumerate(points.split(BATCH_SIZE), start=1):
        with torch.autocast("cpu", autocast_dtype, enabled=autocast_dtype is not None):
            logits = net["head"](net["body"](x.to(weight_dtype)))
            loss = nn.functional.cross_entropy(logits, x.argmax(1))
        scaler.scale(loss / ACCUMULATION_STEPS).backward()
        if batch_number % ACCUMULATION_STEPS == 0:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), MAX_GRAD_NORM)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return dict(net.state_dict())


def main() -> None:
    tensors = {
        f"{precision}.{name}": value
        for precision, dtypes in PRECISIONS.items()
        for name, value in train_model(*dtypes).items()
    }
    save_file(tensors, FIXTURES / "precision.safetensors")


if __name__ == "__main__":
    main()

"""Write the values that PyTorch's forward and full backward hooks receive, for the probe tests.

Requires torch and safetensors: `python oracles/probe_fixtures.py`.
"""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

FIXTURE = Path(__file__).resolve().parent.parent / "crates/fulmen/tests/fixtures/hooks.safetensors"


class Gate(nn.Module):
    """Two inputs and two outputs, one of which is computed from the other."""

    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        gate = self.mix(a).sigmoid()
        return gate * b, gate


class BranchingModel(nn.Module):
    """`hidden` feeds two modules and a skip connection, so each gets part of its gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3, padding=1)
        self.relu = nn.ReLU()
        self.pool = nn.MaxPool2d(2)
        self.flatten = nn.Flatten()
        self.fc = nn.Linear(8, 4)
        self.norm = nn.LayerNorm(4)
        self.gate = Gate()
        self.head = nn.Linear(4, 3)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.fc(self.flatten(self.pool(self.relu(self.conv(x)))))
        gated, gate = self.gate(self.norm(hidden), hidden)
        return self.head(gated + hidden + gate * gate)


def main() -> None:
    torch.manual_seed(3)
    model = BranchingModel()
    x, y = torch.randn(5, 1, 4, 4), torch.randint(3, [5])
    tensors = {"x": x, "y": y} | {f"weights/{k}": v for k, v in model.state_dict().items()}

    def record_hook_values(prefix: str, _: nn.Module, inputs: object, outputs: object) -> None:
        for side, values in (("input", inputs), ("output", outputs)):
            for index, value in enumerate(values if isinstance(values, tuple) else (values,)):
                if isinstance(value, Tensor):
                    tensors[f"{prefix}/{side}{index}"] = value.detach().contiguous().clone()

    for path, module in model.named_modules():
        module.register_forward_hook(partial(record_hook_values, f"forward/{path}"))
        module.register_full_backward_hook(partial(record_hook_values, f"gradient/{path}"))
    nn.functional.cross_entropy(model(x), y).backward()
    FIXTURE.parent.mkdir(exist_ok=True)
    save_file(tensors, FIXTURE)


if __name__ == "__main__":
    main()

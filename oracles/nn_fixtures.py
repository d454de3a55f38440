"""Write PyTorch's reference values for the layers, optimizers and schedulers of fulmen-nn.

Requires torch and safetensors: `python oracles/nn_fixtures.py`.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import lr_scheduler

FIXTURES = Path(__file__).resolve().parent.parent / "crates/fulmen-nn/tests/fixtures"
SEED = 7


class CausalAttention(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.scaled_dot_product_attention(x[0], x[1], x[2], is_causal=True)


class CrossEntropy(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.cross_entropy(x, torch.tensor([2, 0, -100, 1]))


# Case name -> (layer factory, input shape).
LAYERS: dict[str, tuple[Callable[[], nn.Module], list[int]]] = {
    "linear": (lambda: nn.Linear(7, 5), [2, 3, 7]),
    "linear_no_bias": (lambda: nn.Linear(6, 4, bias=False), [3, 6]),
    "conv": (lambda: nn.Conv2d(3, 4, 3, padding=1), [2, 3, 5, 4]),
    "conv_strided": (lambda: nn.Conv2d(2, 3, (3, 2), (2, 1), (0, 1), 2, bias=False), [1, 2, 7, 5]),
    "conv_grouped": (lambda: nn.Conv2d(4, 6, 2, groups=2), [1, 4, 3, 3]),
    "max_pool": (lambda: nn.MaxPool2d(2), [2, 2, 5, 4]),
    "max_pool_padded": (lambda: nn.MaxPool2d(3, 2, 1), [1, 2, 5, 6]),
    "adaptive_avg_pool": (lambda: nn.AdaptiveAvgPool2d((2, 1)), [1, 2, 5, 3]),
    "relu": (nn.ReLU, [3, 4]),
    "leaky_relu": (lambda: nn.LeakyReLU(0.2), [3, 4]),
    "gelu": (nn.GELU, [3, 4]),
    "gelu_tanh": (lambda: nn.GELU("tanh"), [3, 4]),
    "sigmoid": (nn.Sigmoid, [3, 4]),
    "silu": (nn.SiLU, [3, 4]),
    "tanh": (nn.Tanh, [3, 4]),
    "dropout": (lambda: nn.Dropout(0.4), [4, 6]),
    "flatten": (nn.Flatten, [2, 2, 3]),
    "embedding": (lambda: nn.Embedding(6, 5), [2, 4]),
    "layer_norm": (lambda: nn.LayerNorm(6, eps=1e-2), [2, 2, 6]),
    "batch_norm_1d": (lambda: nn.BatchNorm1d(3), [5, 3]),
    "batch_norm_2d": (lambda: nn.BatchNorm2d(2, eps=1e-2, momentum=0.3), [3, 2, 2, 3]),
    "sequential": (lambda: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), [2, 3]),
    "causal_attention": (CausalAttention, [3, 1, 2, 4, 3]),
    "cross_entropy": (CrossEntropy, [4, 3]),
}


def build_layer_case(build: Callable[[], nn.Module], shape: list[int]) -> dict[str, Tensor]:
    torch.manual_seed(SEED)
    layer = build()
    case = {f"initial.{name}": value.clone() for name, value in layer.state_dict().items()}
    is_embedding = isinstance(layer, nn.Embedding)
    x = torch.randint(6, shape) if is_embedding else torch.randn(shape, requires_grad=True)
    torch.manual_seed(SEED)
    y = layer(x)
    grad_y = torch.randn(y.shape)
    y.backward(grad_y)
    case |= {"x": x, "y": y, "grad_y": grad_y, "y_eval": layer.eval()(x)}
    case |= {f"after.{name}": value for name, value in layer.state_dict().items()}
    leaves: list[tuple[str, Tensor]] = [("x", x), *layer.named_parameters()]
    return case | {f"grad.{name}": leaf.grad for name, leaf in leaves if leaf.grad is not None}


OPTIMIZERS: list[tuple[str, dict[str, Any]]] = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
    ("SGD", {"lr": 0.01, "momentum": 0.5, "weight_decay": 0.2, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": [0.8, 0.5], "eps": 1e-2, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"lr": 0.02, "weight_decay": 0.3, "maximize": True}),
    ("AdamW", {"lr": 0.1}),
    ("AdamW", {"lr": 0.1, "betas": [0.7, 0.6], "weight_decay": 0.4, "amsgrad": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 1e-2, "momentum": 0.5, "centered": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.3, "eps": 1e-2}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 1e-2, "weight_decay": 0.2, "maximize": True}),
]


def build_optimizer_case(name: str, options: dict[str, Any], clip: str | None) -> dict[str, Any]:
    """Run 10 steps. `added_later` is added at step 4; `intermittent` has gradients in odd steps."""
    kernel = torch.linspace(-1, 1, 24).view(2, 3, 2, 2).requires_grad_()
    intermittent = torch.linspace(0.5, 2, 19).requires_grad_()
    added_later = torch.linspace(-2, 1, 3).requires_grad_()
    params = [kernel, intermittent]
    optimizer = getattr(torch.optim, name)(params, foreach=False, **options)
    for step in range(10):
        if step == 4:
            optimizer.add_param_group({"params": [added_later], "lr": 0.03, "weight_decay": 0.5})
            params.append(added_later)
        for param in params:
            if param is not intermittent or step % 2 == 1:
                (param * (step + 1)).sin().mean().backward()
        if clip == "norm":
            nn.utils.clip_grad_norm_(params, 0.9)
        elif clip == "value":
            nn.utils.clip_grad_value_(params, 0.1)
        optimizer.step()
        optimizer.zero_grad()
    final = torch.cat([param.flatten() for param in params]).tolist()
    return {"name": name, "options": options, "clip": clip, "final": [round(x, 7) for x in final]}


METRICS = [5, 4, 4, 4.2, 3.9, math.nan, 4, 4, 3, 3.1, 3.2, 6, 6, 6.1, 7, 2, 2, 2, 2, 2, 2, 2, 2]
SCHEDULERS: list[tuple[str, dict[str, Any]]] = [
    ("StepLR", {"step_size": 5}),
    ("MultiStepLR", {"milestones": [7, 0, 3, 7], "gamma": 0.5}),
    ("ExponentialLR", {"gamma": 0.9}),
    ("LinearLR", {}),
    ("LinearLR", {"start_factor": 0.9, "end_factor": 0.0, "total_iters": 17}),
    ("CosineAnnealingLR", {"T_max": 23}),
    ("CosineAnnealingLR", {"T_max": 6, "eta_min": 0.01}),
    ("CosineAnnealingWarmRestarts", {"T_0": 5}),
    ("CosineAnnealingWarmRestarts", {"T_0": 3, "T_mult": 2, "eta_min": 0.01}),
    ("OneCycleLR", {"max_lr": 0.5, "total_steps": 23}),
    ("OneCycleLR", {"max_lr": [0.5, 0.2], "epochs": 4, "steps_per_epoch": 6, "three_phase": True}),
    ("OneCycleLR", {"max_lr": 1.0, "total_steps": 24, "anneal_strategy": "linear"}),
    ("OneCycleLR", {"max_lr": 1.0, "total_steps": 24, "pct_start": 0.5, "cycle_momentum": False}),
    ("OneCycleLR", {"max_lr": 1.0, "total_steps": 24, "div_factor": 5, "final_div_factor": 10}),
    (
        "OneCycleLR",
        {"max_lr": 1, "total_steps": 24, "base_momentum": [0, 0.5], "max_momentum": 0.7},
    ),
    ("ReduceLROnPlateau", {"patience": 1}),
    ("ReduceLROnPlateau", {"patience": 1, "mode": "max", "factor": 0.5, "cooldown": 2}),
    ("ReduceLROnPlateau", {"patience": 0, "threshold": 0.5, "threshold_mode": "abs", "eps": 1e-4}),
    ("ReduceLROnPlateau", {"patience": 2, "threshold": 0.3, "min_lr": [0.02, 0.001]}),
    ("LambdaLR", {}),
    ("SequentialLR", {}),
    ("WarmupCosineLR", {"warmup_steps": 4, "total_steps": 20}),
]


def build_scheduler(name: str, options: dict[str, Any], optimizer: torch.optim.Optimizer) -> Any:
    if name == "LambdaLR":
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 / math.sqrt(step + 2))
    if name == "SequentialLR":
        schedulers = [
            lr_scheduler.LinearLR(optimizer, 0.1, 1.0, 4),
            lr_scheduler.ExponentialLR(optimizer, 0.8),
            lr_scheduler.CosineAnnealingLR(optimizer, 12),
        ]
        return lr_scheduler.SequentialLR(optimizer, schedulers, [4, 9])
    if name == "WarmupCosineLR":  # Not in PyTorch; composed from its built-in schedulers.
        warmup, total = options["warmup_steps"], options["total_steps"]
        schedulers = [
            lr_scheduler.LinearLR(optimizer, 1 / warmup, 1.0, warmup - 1),
            lr_scheduler.CosineAnnealingLR(optimizer, total - warmup),
            lr_scheduler.LambdaLR(optimizer, lambda _: 0.0),
        ]
        return lr_scheduler.SequentialLR(optimizer, schedulers, [warmup, total])
    return getattr(lr_scheduler, name)(optimizer, **options)


def build_scheduler_case(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Record two parameter groups' learning rate and momentum, initially and after each step."""
    groups = [{"params": [torch.zeros(1, requires_grad=True)], "lr": lr} for lr in (0.1, 0.4)]
    optimizer = torch.optim.SGD(groups, momentum=0.5)
    scheduler = build_scheduler(name, options, optimizer)

    def read_hyperparameters() -> list[float]:
        groups = optimizer.param_groups
        return [float(f"{group[key]:.13g}") for group in groups for key in ("lr", "momentum")]

    rows = [read_hyperparameters()]
    for metric in METRICS:
        optimizer.step()
        scheduler.step(*([metric] if name == "ReduceLROnPlateau" else []))
        rows.append(read_hyperparameters())
    return {"name": name, "options": options, "rows": rows}


def write_jsonl(name: str, cases: list[dict[str, Any]]) -> None:
    lines = (json.dumps(case, separators=(",", ":")) + "\n" for case in cases)
    (FIXTURES / name).write_text("".join(lines))


def main() -> None:
    layers = {
        f"{name}/{key}": value.detach().contiguous().clone()
        for name, (build, shape) in LAYERS.items()
        for key, value in build_layer_case(build, shape).items()
    }
    save_file(layers, FIXTURES / "layers.safetensors")
    unclipped = [build_optimizer_case(name, options, None) for name, options in OPTIMIZERS]
    clipped = [build_optimizer_case("SGD", {"lr": 0.1}, clip) for clip in ("norm", "value")]
    write_jsonl("optimizers.jsonl", unclipped + clipped)
    write_jsonl("schedulers.jsonl", [build_scheduler_case(name, args) for name, args in SCHEDULERS])


if __name__ == "__main__":
    main()

"""Write PyTorch's reference weights for the GAN example, accumulating gradients over 2 batches.

Requires torch and safetensors: `python oracles/gan.py`.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

FIXTURE = Path(__file__).resolve().parent.parent / "crates/fulmen/tests/fixtures/gan.safetensors"
BATCH_COUNT, BATCH_SIZE, ACCUMULATION_STEPS = 12, 8, 2


def build_mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 16), nn.LeakyReLU(0.2), nn.Linear(16, outputs))


def main() -> None:
    torch.manual_seed(3)
    gan = nn.ModuleDict({"generator": build_mlp(4, 2), "discriminator": build_mlp(2, 1)})
    real, noise = (
        torch.randn(BATCH_COUNT * BATCH_SIZE, 2) + 1,
        torch.randn(BATCH_COUNT * BATCH_SIZE, 4),
    )
    tensors = {f"before.{name}": value.clone() for name, value in gan.state_dict().items()}
    optimizers = {
        name: torch.optim.Adam(network.parameters(), 5e-3, (0.5, 0.999))
        for name, network in gan.items()
    }

    def compute_adversarial_loss(samples: Tensor, label: float) -> Tensor:
        return nn.functional.softplus(gan["discriminator"](samples) * -label).mean()

    def optimize(name: str, loss: Tensor, should_step: bool) -> None:
        (loss / ACCUMULATION_STEPS).backward(inputs=list(gan[name].parameters()))
        if should_step:
            optimizers[name].step()
            optimizers[name].zero_grad()

    batches = zip(real.split(BATCH_SIZE), noise.split(BATCH_SIZE), strict=True)
    for batch_number, (real_batch, noise_batch) in enumerate(batches, start=1):
        fake = gan["generator"](noise_batch)
        should_step = batch_number % ACCUMULATION_STEPS == 0
        optimize(
            "discriminator",
            compute_adversarial_loss(real_batch, 1) + compute_adversarial_loss(fake.detach(), -1),
            should_step,
        )
        optimize("generator", compute_adversarial_loss(fake, 1), should_step)

    tensors |= {f"after.{name}": value for name, value in gan.state_dict().items()}
    save_file(tensors | {"real": real, "noise": noise}, FIXTURE)


if __name__ == "__main__":
    main()

"""Lightning equivalent of the `autoencoder` example. Argument: the Fashion-MNIST directory."""

import sys
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, random_split
from torchvision import datasets, transforms, utils


def build_mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, outputs))


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = build_mlp(784, 16), build_mlp(16, 784).append(nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.encoder(x.flatten(1))).view_as(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.mse_loss(self(batch[0]), batch[0])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


class SampleImages(lightning.Callback):
    def on_validation_batch_end(self, trainer: Any, task: Any, _: Any, batch: Any, i: int) -> None:
        if i == 0 and not trainer.sanity_checking:
            x = batch[0][:8]
            utils.save_image(torch.cat([x, task(x)]), f"samples-{trainer.global_step}.png")


lightning.seed_everything(1)
images = datasets.FashionMNIST(sys.argv[1], transform=transforms.ToTensor(), download=True)
train, val = random_split(images, [0.9, 0.1])
trainer = lightning.Trainer(max_epochs=2, callbacks=[SampleImages()])
trainer.fit(Autoencoder(), DataLoader(train, 64, shuffle=True), DataLoader(val, 64))
print(trainer.callback_metrics)

"""Lightning equivalent of the `fine_tune` example. Argument: an `ImageFolder` root directory."""

import sys
from functools import partial
from typing import Any

import lightning
import timm
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import Tensor, nn
from torch.utils.data import DataLoader, random_split
from torchvision import datasets


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
        self.fc = nn.Linear(512, classes)
        for name, module in self.backbone.named_modules():
            if isinstance(module, timm.models.resnet.BasicBlock):
                module.register_forward_hook(partial(self.log_sparsity, name))

    def log_sparsity(self, name: str, _module: Any, _inputs: Any, output: Tensor) -> None:
        if self.training and self.global_step % 4 == 0:
            self.log(f"sparsity/{name}", (output == 0).float().mean())

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.fc(self.backbone(batch[0])), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        logits = self.fc(self.backbone(batch[0]))
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(param for param in self.parameters() if param.requires_grad)


lightning.seed_everything(1)
images = datasets.ImageFolder(sys.argv[1], timm.data.create_transform(224))
train, val = random_split(images, [0.9, 0.1])
trainer = lightning.Trainer(max_epochs=3, log_every_n_steps=1, callbacks=[BackboneFinetuning(1)])
trainer.fit(Classifier(len(images.classes)), DataLoader(train, 8, shuffle=True), DataLoader(val, 8))
print(trainer.callback_metrics)

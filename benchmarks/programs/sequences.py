"""Lightning equivalent of the `sequences` example. Arguments: two or more text files.

Accumulated batches have equal weight, because Lightning cannot weight them by token count.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import lightning
import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader, random_split


class Lines(NamedTuple):
    tokens: Tensor
    lengths: Tensor
    targets: Tensor


def collate(samples: list[tuple[bytes, int]]) -> Lines:
    tokens = [torch.tensor(list(line)) for line, _ in samples]
    targets = [torch.full([len(line)], label) for line, label in samples]
    lengths = torch.tensor([len(line) for line in tokens])
    return Lines(rnn.pad_sequence(tokens, True), lengths, rnn.pad_sequence(targets, True, -100))


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, 32)
        self.gru = nn.GRU(32, 64, batch_first=True)
        self.head = nn.Linear(64, classes)

    def forward(self, lines: Lines) -> Tensor:
        x = self.embedding(lines.tokens)
        packed = rnn.pack_padded_sequence(x, lines.lengths.cpu(), True, enforce_sorted=False)
        return self.head(rnn.pad_packed_sequence(self.gru(packed)[0], True)[0]).transpose(1, 2)

    def training_step(self, lines: Lines) -> Tensor:
        loss = nn.functional.cross_entropy(self(lines), lines.targets)
        self.log("train_loss", loss, batch_size=int(lines.lengths.sum()))
        return loss

    def validation_step(self, lines: Lines) -> None:
        correct = (self(lines).argmax(1) == lines.targets)[lines.targets >= 0]
        self.log("val_acc", correct.float().mean(), batch_size=len(correct))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2)


lightning.seed_everything(1)
files = [Path(name).read_bytes().splitlines() for name in sys.argv[1:]]
corpus = [(line.strip(), i) for i, lines in enumerate(files) for line in lines if line.strip()]
train, val = random_split(corpus, [0.9, 0.1])
trainer = lightning.Trainer(max_epochs=3, accumulate_grad_batches=2)
loaders = DataLoader(train, 16, True, collate_fn=collate), DataLoader(val, 64, collate_fn=collate)
trainer.fit(Classifier(len(files)), *loaders)
print(trainer.callback_metrics)

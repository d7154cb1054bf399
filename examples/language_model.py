"""A character-level language model on lines of unequal length.

Each shard's loss is a mean over a different number of tokens, so the plain mean of the shards' losses is not the
batch's. The strategy reads each shard's count off the loss's graph, so the step needs nothing special.
"""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from digits import two_devices
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_dpx import DPXStrategy

LINES = [" ".join(map(str, range(start, start + count))) + "." for start in range(100) for count in range(1, 9)]
PADDING = 0


def encode(lines):
    return pad_sequence([torch.tensor(list(line.encode())) for line in lines], True, PADDING)


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.head = nn.Embedding(128, 32), nn.GRU(32, 96, batch_first=True), nn.Linear(96, 128)

    def training_step(self, batch, batch_idx):
        logits, targets = self.head(self.gru(self.embed(batch[:, :-1]))[0]), batch[:, 1:]
        loss = F.cross_entropy(logits.transpose(1, 2), targets, ignore_index=PADDING)
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    pl.seed_everything(0)
    options = {"max_epochs": 8, "accumulate_grad_batches": 2, "log_every_n_steps": 10}
    trainer = pl.Trainer(**two_devices(), strategy=DPXStrategy(), **options)
    trainer.fit(LanguageModel(), DataLoader(LINES, batch_size=8, shuffle=True, collate_fn=encode))
    trainer.print(f"loss per token: {trainer.callback_metrics['loss']:.3f}")

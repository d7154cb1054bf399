"""Lines of natural lengths leave one rank padding while the other waits.

The first run advises `lengths`, and the second follows that. Both make the same updates.
"""

import lightning.pytorch as pl
import torch
from digits import two_devices
from language_model import LanguageModel, encode
from torch.utils.data import DataLoader

from lightning_dpx import DPXStrategy

if __name__ == "__main__":
    pl.seed_everything(0)
    counts = torch.empty(2560).log_normal_(1.5, 0.9).clamp(1, 60).int().tolist()
    lines = [" ".join(map(str, range(start % 100, start % 100 + count))) + "." for start, count in enumerate(counts)]
    for options in ({}, {"lengths": list(map(len, lines)), "micro_batch": "auto"}):
        pl.seed_everything(0)
        trainer = pl.Trainer(**two_devices(), strategy=DPXStrategy(**options), max_epochs=1, log_every_n_steps=10)
        trainer.fit(LanguageModel(), DataLoader(lines, batch_size=32, shuffle=True, collate_fn=encode))
        trainer.print(f"loss per token: {trainer.callback_metrics['loss']:.3f}")

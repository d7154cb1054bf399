"""A second device does little for this language model. The verdict says why, and its remedy is tried and timed.

The model learns the paragraphs of Python's language reference, which come with the interpreter. All three runs make the
same updates, so they end with the same loss.
"""

import os
import re
from collections import Counter
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_dpx import DPXStrategy, PhaseMonitor

WORDS, LONGEST, WIDTH = 2000, 256, 96


def paragraphs():
    """Each as a tensor of word numbers. 0 is for padding, and 1 for a rare word."""
    texts = sorted({text for topic in topics.values() for text in topic.lower().split("\n\n")})
    split = [words for text in texts if len(words := re.findall(r"\w+|\S", text)[:LONGEST]) > 2]
    common = Counter(word for words in split for word in words).most_common(WORDS - 2)
    numbers = {word: number for number, (word, _) in enumerate(common, 2)}
    return [torch.tensor([numbers.get(word, 1) for word in words]) for words in split]


def padded(rows):
    return pad_sequence(rows, batch_first=True)


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.word, self.place = nn.Embedding(WORDS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, WORDS)

    def training_step(self, words, batch_idx):
        inputs, targets = words[:, :-1], words[:, 1:]
        length = inputs.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, self.device, self.dtype)
        hidden = self.layer(self.word(inputs) + self.place.weight[:length], mask, is_causal=True)
        loss = F.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten(), ignore_index=0)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def train(data, devices, **options):
    """One epoch. Returns the milliseconds of a step, and the last loss."""
    pl.seed_everything(0, verbose=False)
    trainer = pl.Trainer(
        accelerator="cuda" if torch.cuda.device_count() > 1 else "cpu",
        devices=devices,
        strategy=DPXStrategy(batch="global", **options),
        callbacks=[monitor := PhaseMonitor()],
        max_epochs=1,
        log_every_n_steps=10,
        enable_model_summary=False,
    )
    trainer.fit(LanguageModel(), DataLoader(data, batch_size=32, shuffle=True, collate_fn=padded))
    return monitor.report.step_ms, trainer.callback_metrics["loss"]


if __name__ == "__main__":
    data, runs = paragraphs(), {}
    # Lightning starts the second rank by running this script again, and that one has no part in the first run.
    if is_first := os.environ.get("LOCAL_RANK", "0") == "0":
        runs["One device"] = train(data, 1)
    runs["Two devices"] = train(data, 2)
    runs["Two, as advised"] = train(data, 2, lengths=[len(row) for row in data], micro_batch="auto")
    for name, (ms, loss) in runs.items() if is_first else ():
        print(f"{name:<17}{ms:6.0f} ms a step {runs['One device'][0] / ms:5.1f} times as fast    loss {loss:.3f}")

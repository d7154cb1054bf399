"""`lengths`, `micro_batch` and `balance` on two ranks, beside Lightning's DDP."""

import os
import pydoc_data.topics
import time
import timeit
from functools import partial

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from measuring import quietly, rounds, show, spread, step_ms
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from workloads import Classifier, conv_net, loader

from lightning_dpx import DPXStrategy
from lightning_dpx.data.planner import Tuning, plan_batch


class Encoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 128), nn.Linear(128, 256)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2))

    def training_step(self, tokens, batch_idx):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=tokens == 0)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten(), ignore_index=0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def timed(module, data, strategy, skip, **options):
    return lambda: quietly(lambda: step_ms(module(), data(), 2, skip, strategy=strategy(), **options), 2)


def sequences(lengths):
    return lambda: DataLoader(
        [torch.randint(1, 256, (n,)) for n in lengths], 16, True, collate_fn=partial(pad_sequence, batch_first=True)
    )


def uneven():
    lengths = np.random.default_rng(0).lognormal(np.log(25), 0.9, 32 * 70).clip(2, 256).astype(int).tolist()
    strategies = {
        "Lightning DDP": lambda: "ddp",
        "lengths": lambda: DPXStrategy(lengths=lengths),
        'lengths, micro_batch="auto"': lambda: DPXStrategy(lengths=lengths, micro_batch="auto"),
    }
    contenders = {name: timed(Encoder, sequences(lengths), strategy, 10) for name, strategy in strategies.items()}
    show("Two transformer layers, log-normal lengths (median 25, up to 256), global batch 32", rounds(contenders))


def even():
    lengths = [32] * 32 * 100
    strategies = {
        "Options off": DPXStrategy,
        "All three on": lambda: DPXStrategy(lengths=lengths, micro_batch="auto", balance=True),
    }
    contenders = {name: timed(Encoder, sequences(lengths), strategy, 10) for name, strategy in strategies.items()}
    show("The same on equal lengths and equal devices", rounds(contenders, factor=2))


class _Lopsided(Classifier):
    """Rank 1 sleeps twice as long as it has computed, forward and backward."""

    def training_step(self, batch, batch_idx):
        began = time.perf_counter()
        loss = super().training_step(batch, batch_idx)
        if self.global_rank:
            time.sleep(2 * (time.perf_counter() - began))
            loss.register_hook(lambda _: setattr(self, "began", time.perf_counter()))
        return loss

    def on_train_start(self):
        if self.global_rank:
            self.net[0].bias.register_hook(lambda _: time.sleep(2 * (time.perf_counter() - self.began)))


def lopsided():
    strategies = {"Lightning DDP": lambda: "ddp", "balance=True": lambda: DPXStrategy(balance=True)}
    module, data = (lambda: _Lopsided(conv_net(24))), (lambda: loader((3, 32, 32), 32, 60, 2))
    show(
        "Conv net, one device three times as slow",
        rounds({k: timed(module, data, v, 15) for k, v in strategies.items()}),
    )


def distilgpt2():
    """The text is the paragraphs of Python's language reference, which come with the interpreter."""
    import transformers
    from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

    class Finetuned(Encoder):
        def __init__(self):
            pl.LightningModule.__init__(self)
            self.net = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

        def training_step(self, batch, batch_idx):
            return self.net(**batch).loss

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = sorted({" ".join(p.split()) for text in pydoc_data.topics.topics.values() for p in text.split("\n\n")})
    rows = [
        tokenizer(paragraphs[k], truncation=True, max_length=256)
        for k in np.random.default_rng(0).permutation(len(paragraphs))
    ]
    rows = [row for row in rows if len(row["input_ids"]) > 1][: 32 * (4 + 8)]
    lengths = [len(row["input_ids"]) for row in rows]
    data = partial(DataLoader, rows, 16, collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False))

    def grouped():
        """After the steps that are not timed, so that all contenders are timed on the same samples."""
        rank = int(os.environ["LOCAL_RANK"])
        sampler = DistributedLengthGroupedSampler(16, None, 2, rank, lengths=lengths[128:])
        return data(sampler=[*range(rank, 32, 2), *(128 + index for index in sampler)])

    def stock():
        return data(sampler=range(96 + int(os.environ["LOCAL_RANK"]), len(rows), 2))

    contenders = {
        "Lightning DDP": timed(Finetuned, stock, lambda: "ddp", 1, use_distributed_sampler=False),
        "With a length-grouped sampler": timed(Finetuned, grouped, lambda: "ddp", 1, use_distributed_sampler=False),
        "lengths": timed(Finetuned, data, lambda: DPXStrategy(lengths=lengths), 4),
        'lengths, micro_batch="auto"': timed(
            Finetuned, data, lambda: DPXStrategy(lengths=lengths, micro_batch="auto"), 4
        ),
    }
    show(
        f"distilgpt2, paragraphs of median {np.median(lengths):.0f} tokens, global batch 32", rounds(contenders, most=1)
    )


def planner():
    lengths = np.random.default_rng(0).lognormal(np.log(25), 0.9, 4096).clip(2, 256).round()
    speeds = tuple(np.linspace(0.5, 1, 64))
    print("\nPlanning 4,096 samples for 64 ranks")
    for name, settings in {
        "lengths": {},
        "lengths, micro_batch=8": {"most": 8},
        "All three": {"tuning": Tuning(speeds, 50)},
    }.items():
        times = timeit.repeat(partial(plan_batch, [64] * 64, lengths, **settings), number=1, repeat=50)
        print(f"  {name:<34}{spread([1000 * seconds for seconds in times])} ms")


CASES = [uneven, even, lopsided, distilgpt2, planner]

"""The loaders of a random run."""

import random

import lightning.pytorch as pl
import torch
from harness import samples
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader


class Stream(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        worker = data.get_worker_info()
        return iter(self.items[worker.id :: worker.num_workers] if worker else self.items)


class ByEpoch(data.Sampler):
    epoch = 0

    def __init__(self, rows):
        self.rows = rows

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.rows

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.rows), self.rows))


def readable(items):
    kept = [item for item in items if item is not None]
    return data.default_collate(kept) if kept else None


class Data(pl.LightningDataModule):
    def __init__(self, features, on):
        super().__init__()
        self.features = features
        self.batch_size = features.global_batch or on.batch(features.per_device)

    def dataset(self, rows, seed):
        table, kind = samples(rows, seed), self.features.dataset
        if kind == "subset":
            return data.Subset(table, range(rows)[::-1])
        return Stream(list(table)) if kind == "stream" else table if kind == "tensors" else list(table)

    def loader(self, dataset, **options):
        kind = StatefulDataLoader if self.features.stateful else data.DataLoader
        return kind(dataset, self.batch_size, num_workers=self.features.workers, **options)

    def train_dataloader(self):
        f = self.features
        rows = f.rows + (self.trainer.current_epoch if f.reload_every else 0)
        dataset = self.dataset(rows, seed=0)
        if f.dataset == "damaged":
            shards_in_full_batches = rows // (f.per_device * f.devices) * f.devices
            lost = {shard for shard in range(shards_in_full_batches) if shard % 5 in (1, 2)}
            dataset = [None if row // f.per_device in lost else item for row, item in enumerate(dataset)]
            return self.loader(dataset, collate_fn=readable)
        order = {
            "plain": {},
            "shuffle": {"shuffle": True},
            "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
            "weighted": {"sampler": data.WeightedRandomSampler(torch.arange(1.0, rows + 1), rows + 3)},
            "by_epoch": {"sampler": ByEpoch(rows)},
        }
        return self.loader(dataset, drop_last=f.drop_last, **order[f.order])

    def val_dataloader(self):
        f = self.features
        return [self.loader(self.dataset(f.validation_rows + 3 * k, 2 + k)) for k in range(f.validation_loaders)]

    def test_dataloader(self):
        return self.loader(self.dataset(self.features.validation_rows + 1, 5))

    predict_dataloader = test_dataloader

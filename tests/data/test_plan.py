import random
from itertools import chain

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Subset, TensorDataset

from lightning_dpx.data.plan import Sharing, joint_sizes, proportional, shard_sizes
from lightning_dpx.data.tensor_dataset import with_fast_indexing


def test_shards_are_even_contiguous_and_never_needlessly_single():
    rng = random.Random(0)
    for _ in range(2000):
        replicas, full = rng.randint(1, 9), rng.randint(1, 40)
        samples = rng.randint(1, full)
        sizes = shard_sizes(samples, replicas, full)
        used = [size for size in sizes if size]
        assert len(sizes) == replicas and sum(sizes) == samples
        assert sizes == sorted(sizes, reverse=True) and used[0] - used[-1] <= 1
        if samples == full:
            assert len(used) == min(replicas, full)
        elif full > replicas and samples > 1:
            assert used[-1] > 1


def test_dealt_batches_are_one_devices_batches():
    rng = random.Random(1)
    for _ in range(500):
        order = rng.sample(range(100), rng.randint(0, 60))
        replicas, size, drop_last = rng.randint(1, 5), rng.randint(1, 7), rng.random() < 0.5
        sharing = Sharing(replicas, rng.choice([1, replicas]), size, drop_last)
        batches = BatchSampler(order, size, drop_last)
        dealt = [list(chain(*shards)) for shards in sharing.shard(batches)]
        assert dealt == list(BatchSampler(order, size * sharing.factor, drop_last))
        assert len(dealt) == sharing.steps(len(batches))


def test_several_loaders_are_cut_in_the_same_proportions():
    rng = random.Random(2)
    for _ in range(1000):
        replicas = rng.randint(1, 6)
        batches = [(rng.randint(1, full), full) for full in (rng.randint(1, 5) * replicas for _ in range(3))]
        sizes = joint_sizes(batches, replicas)
        assert [sum(shards) for shards in sizes] == [samples for samples, _ in batches]
        assert all(proportional(sizes[0], shards) for shards in sizes)


@pytest.mark.parametrize("indices", [[4, 1, 7, 7, 0], [-1, 2], range(1, 8, 2), torch.tensor([3, 1, 2])])
def test_the_quick_fetch_gives_the_same_batches(indices):
    images = torch.randn(9, 2, 3, 3).to(memory_format=torch.channels_last)
    dataset = Subset(Subset(TensorDataset(images, torch.arange(9)), list(range(8, -1, -1))), indices)
    loader = DataLoader(dataset, 2)
    assert with_fast_indexing(loader) is not loader
    torch.testing.assert_close(list(with_fast_indexing(loader)), list(loader), rtol=0, atol=0, check_stride=True)


def test_the_quick_fetch_leaves_subclasses_and_collators_alone():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + 1

    for loader in (DataLoader(Noisy(torch.ones(3))), DataLoader(TensorDataset(torch.ones(3)), collate_fn=list)):
        assert with_fast_indexing(loader) is loader

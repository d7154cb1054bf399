"""Whatever loader the user has, the replicas get one device's samples."""

import itertools
import random
import resource
from dataclasses import dataclass

import pytest
import torch
from harness import Net, both_modes, every_mode, fails, mlp, run, same_as_one_device, samples
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

pytestmark = pytest.mark.parity


class Listing(Net):
    def __init__(self, net=None):
        super().__init__(net)
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen += batch[2].tolist()
        return self.loss(batch)


class Stream(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        dataset, worker = samples(64), data.get_worker_info()
        numbers = self.numbers() if callable(self.numbers) else self.numbers
        return (dataset[number] for number in (numbers[worker.id :: worker.num_workers] if worker else numbers))


@dataclass
class Odd:
    names: list
    ragged: list
    time_major: torch.Tensor
    labels: torch.Tensor


@both_modes
def test_batches_that_could_not_be_cut(mode):
    def collate(items):
        x, y, numbers = default_collate(items)
        return Odd([f"#{n}" for n in numbers], [[0] * n for n in numbers], x.T, y)

    class Reading(Net):
        def training_step(self, batch, batch_idx):
            assert batch.names == [f"#{len(row)}" for row in batch.ragged]
            self.log("length", sum(map(len, batch.ragged)) / len(batch.names), on_step=False, on_epoch=True)
            return self.loss([batch.time_major.T, batch.labels])

        def on_train_end(self):
            assert self.trainer.strategy.__class__.__name__ != "DPXStrategy" or (
                self.trainer.callback_metrics["length"].item() == pytest.approx(14)
            )

    same_as_one_device(lambda on: on.fit(Reading(), on.loader(samples(), collate_fn=collate, shuffle=True)), mode, 3)


class Rotating(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([(number + 7 * self.epoch) % 29 for number in random.sample(range(29), 29)])

    def __len__(self):
        return 29


class Subclass(DataLoader):
    def __init__(self, size, shift):
        super().__init__(samples(), size, shuffle=True)
        self._shift = shift

    def __iter__(self):
        for x, *rest in super().__iter__():
            yield [x + self._shift, *rest]


LOADERS = {
    "weighted": lambda on: on.loader(samples(), sampler=data.WeightedRandomSampler(torch.arange(29.0), 21)),
    "custom sampler": lambda on: on.loader(samples(), sampler=Rotating()),
    "generator": lambda on: on.loader(samples(), shuffle=True, generator=torch.Generator().manual_seed(5)),
    "replacement": lambda on: on.loader(samples(), sampler=data.RandomSampler(samples(), True, 50)),
    "workers": lambda on: on.loader(samples(), shuffle=True, num_workers=2),
    "persistent workers": lambda on: on.loader(samples(), shuffle=True, num_workers=1, persistent_workers=True),
    "workers and sampler": lambda on: on.loader(samples(), sampler=data.SubsetRandomSampler(range(20)), num_workers=1),
    "subclass": lambda on: Subclass(on.batch(4), 1.0),
    "list of samples": lambda on: on.loader(list(samples()), shuffle=True, drop_last=True),
    "batch sampler as sampler": lambda on: DataLoader(
        samples(), None, sampler=BatchSampler(data.RandomSampler(samples()), on.batch(4), False)
    ),
    "ready-made batches": lambda on: DataLoader(list(on.loader(samples())), None),
    "composed batches": lambda on: DataLoader(
        samples(),
        batch_sampler=[[9, 3, 2, 1, 4, 0, 5], [6, 7, 8]] if on.alone else [[9], [3, 2, 1, 4], [0, 5], [6, 7, 8]],
    ),
}


@every_mode
@pytest.mark.parametrize("kind", LOADERS)
def test_loader(mode, kind):
    same_as_one_device(lambda on: on.fit(Net(), LOADERS[kind](on), max_epochs=3), mode, 3)


@every_mode
@pytest.mark.parametrize("kind", ["generator", "custom sampler", "workers"])
def test_an_epoch_that_is_cut_short(mode, kind):
    same_as_one_device(lambda on: on.fit(Net(), LOADERS[kind](on), max_epochs=3, limit_train_batches=2), mode)


@pytest.mark.parametrize("kind", ["shuffle", "custom sampler"])
def test_ranks_share_one_order_without_a_seed(kind):
    def job(on):
        torch.seed()
        random.seed()
        loader = on.loader(samples(), shuffle=True) if kind == "shuffle" else LOADERS[kind](on)
        on.fit(module := Listing(), loader, max_epochs=3)
        return module.seen

    assert sorted(itertools.chain(*run(job, "ddp", 3))) == sorted(list(range(29)) * 3)


@every_mode
@pytest.mark.parametrize("how", ["max_size_cycle", "min_size", "max_size"])
def test_several_training_loaders(mode, how):
    class Two(Net):
        def training_step(self, batch, batch_idx):
            return sum(self.loss(part) for part in batch.values() if part is not None)

    def job(on):
        loaders = {"long": on.loader(samples(43), shuffle=True), "short": on.loader(samples(11, seed=3), 2)}
        combined = CombinedLoader(loaders, how)
        on.fit(Two(), combined)
        assert on.plain or combined.flattened == list(loaders.values())
        return on.fit(Two(), combined)

    same_as_one_device(job, mode)


@every_mode
def test_the_users_loader_is_left_alone_and_the_trainer_shows_a_plain_one(mode):
    def job(on):
        loader, trainer = on.loader(samples(), shuffle=True), on.trainer()
        before = dict(vars(loader))
        trainer.fit(module := Net(), loader)
        trainer.fit_loop.max_epochs = 4
        trainer.fit(module, loader)
        assert vars(loader) == before and trainer.train_dataloader.dataset is loader.dataset
        assert trainer.train_dataloader.batch_sampler.batch_size == 4 * on.devices
        sizes = [len(batch[0]) for batch in trainer.train_dataloader]
        return module.state_dict(), trainer.global_step, len(trainer.train_dataloader), sizes

    same_as_one_device(job, mode)


@pytest.mark.parametrize("how", ["DistributedSampler", "flag"])
def test_data_that_the_user_has_sharded_is_respected(how):
    def job(on):
        class Sharding(Listing):
            def train_dataloader(self):
                if how == "flag":
                    return on.loader(data.Subset(samples(), [range(9), range(9, 29)][self.global_rank]))
                return on.loader(samples(), sampler=data.DistributedSampler(samples(), shuffle=False))

        on.trainer(max_epochs=1, use_distributed_sampler=how != "flag").fit(module := Sharding())
        return module.seen

    expected = [[*range(9)], [*range(9, 29)]] if how == "flag" else [[*range(0, 29, 2)], [*range(1, 29, 2), 0]]
    assert run(job, "ddp") == expected


def test_splits_that_differ_between_ranks_raise():
    def job(on):
        torch.seed()
        on.fit(Net(), on.loader(data.random_split(samples(), [20, 9])[0]))

    fails(job, "ddp", "seed_everything", "use_distributed_sampler=False")


@every_mode
@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"num_workers": 2}])
def test_a_stream_is_dealt_out(mode, options):
    def job(on):
        stream = Stream(lambda: random.sample(range(25), 25) if not options else list(range(25)))
        return on.fit(Net(), on.loader(stream, **options), dpx={"split_iterable": True})

    same_as_one_device(job, mode, 3)


@every_mode
def test_an_iterable_of_batches_is_dealt_out(mode):
    def job(on):
        class Batches:
            def __iter__(self):
                return iter(list(on.loader(samples())))

        return on.fit(Net(), Batches(), dpx={"split_iterable": True})

    same_as_one_device(job, mode, 3)


@pytest.mark.parametrize("lengths", [(12, 19), (19, 12), (0, 7)])
def test_streams_of_unequal_length_are_all_trained_on(lengths):
    parts = [list(range(lengths[0])), list(range(lengths[0], sum(lengths)))]
    steps = [parts[0][k : k + 4] + parts[1][k : k + 4] for k in range(0, max(lengths), 4)]

    def job(on):
        loader = on.loader(Stream(lambda: parts[torch.distributed.get_rank()]))
        return on.fit(Net(), DataLoader(samples(64), batch_sampler=steps) if on.plain else loader)

    same_as_one_device(job, "ddp", 2)


def test_filler_on_rank_zero_does_not_reach_running_statistics():
    def job(on):
        loader = on.loader(Stream(lambda: [range(12), range(12, 32)][torch.distributed.get_rank()]))
        return on.fit(Net(mlp(nn.BatchNorm1d(8))), loader, max_epochs=1)["net.1.num_batches_tracked"].item()

    assert run(job, "ddp") == [3, 5]


def test_validation_streams_of_unequal_length():
    class Validating(Net):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch))

    def job(on):
        numbers = range(31) if on.plain else lambda: [range(5), range(5, 31)][torch.distributed.get_rank()]
        return on.trainer().validate(Validating(), on.loader(Stream(numbers)))

    same_as_one_device(job, "ddp", 2)


@pytest.mark.parametrize("count", [5, 40])
def test_ranks_that_read_the_same_stream_raise_unless_told_that_it_is_meant(count):
    fails(lambda on: on.fit(Net(), on.loader(Stream(range(count)))), "ddp", "split_iterable=True")
    run(lambda on: on.fit(Net(), on.loader(Stream(range(count))), dpx={"split_iterable": False}), "ddp")


@every_mode
@pytest.mark.parametrize("endless", [False, True])
def test_a_huge_or_endless_sampler_is_never_listed(mode, endless):
    class Huge(data.Dataset):
        def __len__(self):
            return 100_000_000

        def __getitem__(self, index):
            return samples()[index % 29]

    class Endless(data.Sampler):
        def __iter__(self):
            return itertools.count()

    def job(on):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        weights = on.fit(Net(), on.loader(Huge(), sampler=Endless() if endless else None), max_steps=5)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000
        return weights

    same_as_one_device(job, mode)


def test_random_augmentations_differ_between_ranks():
    class Augmented(data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            return *samples()[index][:2], torch.rand(()) + random.random()

    def job(on):
        module = Listing()
        for workers in (0, 1):
            on.fit(module, on.loader(Augmented(), num_workers=workers))
        return module.seen

    assert len(set(itertools.chain(*run(job, "ddp")))) == 64


@both_modes
def test_what_cannot_be_shared_is_refused(mode):
    def fit(loader):
        return lambda on: on.fit(Net(), loader, dpx={"batch": "global"})

    fails(fit(DataLoader(samples(), 2)), mode, "batch_size=2", "3 devices", 'batch="per_device"', devices=3)
    fails(fit(DataLoader(list(DataLoader(samples(), 4)), None)), mode, "ready-made", 'batch="per_device"')

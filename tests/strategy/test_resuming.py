"""A resumed run matches the uninterrupted one, and the user's edits reach the loader that fetches."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import Net, both_modes, every_mode, fails, mlp, run, same_as_one_device, samples
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

pytestmark = pytest.mark.parity

ROWS = 45


class Validated(Net):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch))


class Counter:
    """A state that is one number."""

    done = start = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]

    def rest_of(self, items):
        start, self.start = self.start, 0
        for self.done, item in itertools.islice(enumerate(items, 1), start, None):
            yield item


class Stream(Counter, IterableDataset):
    def __init__(self, numbers=range(ROWS)):
        self.numbers = numbers

    def __iter__(self):
        numbers, worker = self.numbers() if callable(self.numbers) else self.numbers, data.get_worker_info()
        numbers = numbers[worker.id :: worker.num_workers] if worker else numbers
        return self.rest_of(samples(ROWS)[number] for number in numbers)


class Backwards(Counter, data.Sampler):
    def __len__(self):
        return ROWS

    def __iter__(self):
        return self.rest_of(reversed(range(ROWS)))


class Skipping(Counter, DataLoader):
    """Resumes by dropping the batches that it had yielded."""

    def __iter__(self):
        yield from self.rest_of(super().__iter__())


class Offset(DataLoader):
    """Resumes by starting its sampler after the samples that it had yielded."""

    class Order(data.Sampler):
        start = 0

        def __len__(self):
            return ROWS

        def __iter__(self):
            start, self.start = self.start, 0
            return iter(range(start, ROWS))

    def __init__(self, size):
        super().__init__(samples(ROWS), size, sampler=self.Order())

    def __iter__(self):
        self.seen = self.sampler.start
        for batch in super().__iter__():
            self.seen += len(batch[0])
            yield batch

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.sampler.start = state["seen"]


class Asking(DataLoader):
    """Keeps its state in its sampler."""

    def state_dict(self):
        return self.sampler.state_dict()

    def load_state_dict(self, state):
        self.sampler.load_state_dict(state)


PORTABLE = {
    "shuffled": lambda size: StatefulDataLoader(samples(ROWS), size, shuffle=True),
    "workers": lambda size: StatefulDataLoader(samples(ROWS), size, shuffle=True, num_workers=2),
    "torch's sampler": lambda size: StatefulDataLoader(samples(ROWS), size, sampler=data.RandomSampler(range(ROWS))),
    "own sampler": lambda size: StatefulDataLoader(samples(ROWS), size, sampler=Backwards()),
    "asking": lambda size: Asking(samples(ROWS), size, sampler=Backwards()),
    "stream": lambda size: StatefulDataLoader(Stream(), size),
    "stream with workers": lambda size: StatefulDataLoader(Stream(), size, num_workers=2),
}
LOADERS = PORTABLE | {
    "skipping": lambda size: Skipping(samples(ROWS), size, shuffle=True),
    "skipping with workers": lambda size: Skipping(samples(ROWS), size, num_workers=1),
    "offset": Offset,
    "two": lambda size: [PORTABLE["shuffled"](size), StatefulDataLoader(samples(16), size, shuffle=True)],
}


def training(make, resume=None, dropout=0.0, batch="per_device", saving=None, **options):
    """Three epochs of six steps, with a checkpoint after every step and a validation after every third."""

    class Summing(Validated):
        def training_step(self, batch, batch_idx):
            return sum(map(self.loss, batch)) if isinstance(batch[0], list) else self.loss(batch)

    def job(on):
        when = saving or {"every_n_train_steps": 1}
        saver = ModelCheckpoint("resumed" if resume else ".", "{step}", save_top_k=-1, **when)
        settings = {"max_epochs": 3, "val_check_interval": 3, "deterministic": True, "callbacks": [saver], **options}
        trainer, module = on.trainer({"batch": batch, "split_iterable": True}, **settings), Summing()
        module.net = mlp(nn.Dropout(dropout))
        torch.manual_seed(resume or 0)
        checks = [on.loader(samples(5), shuffle=True), on.loader(samples(9))]
        loader = make(8 if batch == "global" else on.batch(4))
        trainer.fit(module, loader, checks, ckpt_path=resume and f"step={resume}.ckpt")
        return module.state_dict(), trainer.global_step

    return job


def assert_resumes(mode, steps, *args, **kwargs):
    whole = run(training(*args, **kwargs), mode)
    for step in steps:
        resumed = run(training(*args, resume=step, **kwargs), mode)
        torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-12, msg=lambda text: f"From {step}: {text}")  # noqa: B023


@every_mode
@pytest.mark.parametrize("kind", LOADERS)
def test_inside_an_epoch(mode, kind):
    assert_resumes(mode, [1, 9, 11], LOADERS[kind], dropout=0.3)


@every_mode
@pytest.mark.parametrize("kind", ["shuffled", "own sampler", "stream", "skipping"])
def test_a_loader_with_a_state_at_an_epochs_end(mode, kind):
    assert_resumes(mode, [12], LOADERS[kind], dropout=0.3, saving={"save_on_train_epoch_end": True})


@every_mode
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_step_checkpoint_on_an_epochs_last_batch(mode, workers):
    assert_resumes(mode, [6, 12], lambda size: DataLoader(samples(ROWS), size, shuffle=True, **workers), dropout=0.3)


@pytest.mark.parametrize("kind", PORTABLE)
@pytest.mark.parametrize(("before", "after"), [("ddp", ["single", "dp"]), ("dp", ["ddp"]), ("single", ["ddp"])])
def test_on_another_device_count_with_a_global_batch(kind, before, after):
    whole = run(training(PORTABLE[kind], batch="global"), before)[0]
    for mode in after:
        resumed = run(training(PORTABLE[kind], 8, batch="global"), mode, 3)[0]
        torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-9)


def test_a_state_that_counts_batches_moves_between_process_counts_and_is_refused_between_thread_counts():
    whole = run(training(LOADERS["skipping"], batch="global"), "ddp")[0]
    for mode in ("ddp", "single"):
        resumed = run(training(LOADERS["skipping"], 8, batch="global"), mode, 3)[0]
        torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-9)
    fails(training(LOADERS["skipping"], 8, batch="global"), "dp", "`Skipping`", "same mode and number of devices")


@pytest.mark.parametrize("step", [2, 6])
def test_each_rank_resumes_its_own_stream(step):
    def job(resume):
        def train(on):
            stream = Stream(lambda: [range(13), range(13, ROWS)][dist.get_rank()])
            saver = ModelCheckpoint("resumed" if resume else ".", "{step}", save_top_k=-1, every_n_train_steps=1)
            on.trainer(callbacks=[saver]).fit(module := Net(), StatefulDataLoader(stream, 4), ckpt_path=resume)
            return module.state_dict()

        return train

    whole = run(job(None), "ddp")
    torch.testing.assert_close(run(job(f"step={step}.ckpt"), "ddp"), whole, rtol=0, atol=1e-12)
    fails(job(f"step={step}.ckpt"), "ddp", "same mode and number of devices", devices=3)


@every_mode
def test_a_checkpoint_saved_after_fit_has_stopped_inside_an_epoch(mode):
    def job(on):
        module, first = Net(), on.trainer(max_steps=-1 if on.plain else 3)
        first.fit(module, StatefulDataLoader(samples(ROWS), on.batch(4), shuffle=True))
        if not on.plain:
            first.save_checkpoint("stopped.ckpt")
            loader = StatefulDataLoader(samples(ROWS), on.batch(4), shuffle=True)
            on.trainer(max_epochs=3, max_steps=6).fit(module := Net(), loader, ckpt_path="stopped.ckpt")
        return module.state_dict()

    same_as_one_device(job, mode, 2, oracle=lambda on: on.fit(Net(), PORTABLE["shuffled"](8), max_steps=6))


@every_mode
def test_a_stream_that_is_read_once_loses_no_batch(mode):
    class Queue(IterableDataset):
        rows = iter(samples(48))

        def __iter__(self):
            return itertools.islice(self.rows, 16)

    def job(on):
        loader, first = on.loader(Queue()), on.trainer({"split_iterable": True}, max_epochs=1)
        first.fit(Net().double(), loader)
        first.save_checkpoint(f"{on.mode}.ckpt")
        on.trainer({"split_iterable": True}).fit(module := Net().double(), loader, ckpt_path=f"{on.mode}.ckpt")
        return module.state_dict()

    same_as_one_device(job, mode)


@both_modes
def test_checkpoints_of_the_first_release_resume(mode):
    """They hold the weights after steps 2 and 6 of this very job, run in DDP on two devices."""

    def job(resume):
        def train(on):
            module, loader = Net(), StatefulDataLoader(samples(ROWS), on.batch(4), shuffle=True)
            on.trainer(max_epochs=1 + (resume != 2)).fit(
                module, loader, ckpt_path=resume and Path(__file__).parent / f"format-1-step-{resume}.ckpt"
            )
            return module.state_dict(), module.global_step

        return train

    same_as_one_device(job(2), mode, 2, oracle=lambda on: (on.fit(Net(), PORTABLE["shuffled"](8), max_epochs=1), 6))
    same_as_one_device(job(6), mode, 2, oracle=job(None))


def tripled(items):
    x, *rest = default_collate(items)
    return [3 * x, *rest]


EDITS = {
    "collate_fn": lambda shown, own: setattr(shown, "collate_fn", tripled),
    "the user's collate_fn": lambda shown, own: setattr(own, "collate_fn", tripled),
    "batch size": lambda shown, own: setattr(shown.batch_sampler, "batch_size", 16),
    "the user's batch size": lambda shown, own: setattr(own.batch_sampler, "batch_size", 2 * own.batch_size),
    "an attribute of a subclass": lambda shown, own: setattr(shown, "shift", 2.0),
}


@every_mode
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_hook_edits_the_loader(mode, edit, stream):
    class Shifting(DataLoader):
        shift = 0.0

        def __iter__(self):
            return ([x + self.shift, *rest] for x, *rest in super().__iter__())

    def job(on):
        kind = Shifting if "subclass" in edit else DataLoader
        loader = kind(Stream(range(32)) if stream else samples(32), on.batch(4))

        class Editing(Net):
            def on_train_epoch_end(self):
                EDITS[edit](self.trainer.train_dataloader, loader)

        return on.fit(Editing(), loader, dpx={"split_iterable": True}, max_epochs=3)

    same_as_one_device(job, mode)


def test_workers_that_seed_themselves_from_their_info_differ_between_ranks():
    class Seeded(data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            assert data.get_worker_info().seed == torch.initial_seed()
            return *samples()[index][:2], data.get_worker_info().seed

    class Listing(Net):
        seeds = set()

        def on_train_batch_start(self, batch, batch_idx):
            self.seeds.update(batch[2].tolist())

    first, second = run(lambda on: on.fit(Listing(), on.loader(Seeded(), num_workers=2)) and Listing.seeds, "ddp")
    assert len(first | second) == 8

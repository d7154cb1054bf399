"""Every rank goes through every batch's protocol, and no clock decides a result."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from harness import Manual, Net, both_modes, every_mode, fails, mlp, run, same_as_one_device, samples
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import nn
from torch.utils.data import IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_dpx import PhaseMonitor, gather


class Validated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return batch[2]


@every_mode
@pytest.mark.parametrize("accumulate", [1, 2])
def test_batchnorm_and_gather_after_a_validation_batch_that_a_rank_sat_out(mode, accumulate):
    class Gathering(Validated):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + gather(self.net(batch[0])).logsumexp(0).mean()

    def job(on):
        loaders = on.loader(samples(32)), on.loader(samples(9))
        module = Gathering(mlp(nn.BatchNorm1d(8)))
        return on.fit(module, *loaders, sync_batchnorm=not on.plain, accumulate_grad_batches=accumulate)

    same_as_one_device(job, mode)


def readable(items):
    """Drops whole shards of two: the very first, a middle one, a last one, and all three of a batch."""
    kept = [item for item in items if int(item[2]) // 2 not in (0, 4, 8, 9, 10, 11)]
    return default_collate(kept) if kept else None


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples(30))


@every_mode
@pytest.mark.parametrize("kind", ["plain", "accumulating", "manual", "batchnorm", "workers", "stream"])
def test_a_shard_that_collate_turns_into_none_has_no_weight(mode, kind):
    def job(on):
        data = Stream() if kind == "stream" else samples(30)
        loader = on.loader(data, 2, collate_fn=readable, num_workers=int(kind == "workers"))
        module = Manual() if kind == "manual" else Net(mlp(nn.BatchNorm1d(8)) if kind == "batchnorm" else None)
        options = {"accumulate_grad_batches": 1 + (kind == "accumulating"), "sync_batchnorm": not on.plain}
        trainer = on.trainer({"split_iterable": True}, **options)
        trainer.fit(module, loader)
        return module.state_dict(), trainer.global_step

    same_as_one_device(job, mode, 3)


@every_mode
@pytest.mark.parametrize("gathers", [False, True])
def test_such_a_shard_in_evaluation_and_prediction(mode, gathers):
    class Tolerant(Validated):
        def validation_step(self, batch, batch_idx):
            if batch is not None:
                self.log("spread", gather(batch[2].double()).std() if gathers else 0.0)
                super().validation_step(batch, batch_idx)

        def predict_step(self, batch, batch_idx):
            return torch.zeros(0, dtype=torch.int64) if batch is None else batch[2]

    def job(on):
        trainer, module, loader = on.trainer(), Tolerant(), on.loader(samples(30), 2, collate_fn=readable)
        rows = trainer.predict(module, loader)
        return trainer.validate(module, loader), trainer.strategy.broadcast(rows and torch.cat(rows))

    same_as_one_device(job, mode, 3)


def catching(failing_ranks):
    class Catching(Net):
        def training_step(self, batch, batch_idx):
            def fail(gradient):
                raise torch.OutOfMemoryError("planted")

            hidden = self.net[:2](batch[0])
            if batch_idx == 2 and self.global_rank in failing_ranks:
                hidden.register_hook(fail)
            return nn.functional.cross_entropy(self.net[2](hidden), batch[1])

        def backward(self, loss, *args, **kwargs):
            try:
                loss.backward()
            except torch.OutOfMemoryError:
                self.zero_grad()

    return Catching()


@both_modes
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_error_caught_inside_backward_on_one_rank_is_named(mode, rank, accumulate):
    def job(on):
        on.fit(catching({rank}), dpx={"bucket_cap_mb": 1e-4}, accumulate_grad_batches=accumulate)

    fails(job, mode, f"rank {rank} is at the end of a step that caught `OutOfMemoryError`")


@every_mode
def test_an_error_that_every_rank_catches_skips_the_batch(mode):
    same_as_one_device(lambda on: on.fit(catching({0, 1}), on.loader(samples(32))), mode)


LONE_CALLS = {
    "`SumMetric.compute`": lambda module: module.total.compute(),
    "`gather`": lambda module: gather(torch.ones(2)),
    "`barrier`": lambda module: module.trainer.save_checkpoint("alone.ckpt"),
    "`broadcast`": lambda module: module.trainer.log_dir,
    "`torch.distributed.all_reduce`": lambda module: dist.all_reduce(torch.ones(3)),
    "`torch.distributed.barrier`": lambda module: dist.barrier(),
}


@pytest.mark.parametrize("call", LONE_CALLS)
@pytest.mark.parametrize(("hook", "rank"), [("on_train_batch_start", 0), ("on_train_epoch_end", 2)])
def test_a_collective_call_on_one_rank_alone_says_who_was_doing_what(call, hook, rank):
    def lone(trainer, module, *args):
        if trainer.global_rank == rank and trainer.global_step >= 2:
            LONE_CALLS[call](module)

    def job(on):
        module = Net()
        module.total = torchmetrics.SumMetric()
        on.fit(module, callbacks=[LambdaCallback(**{hook: lone})])

    # A third rank may or may not have come to that call when the first two are found to differ.
    fails(job, "ddp", f"rank {rank} is at {call}", "; rank", devices=3)


def test_a_slow_rank_is_not_taken_for_one_that_has_diverged():
    class Slow(Net):
        def on_train_batch_start(self, batch, batch_idx):
            time.sleep(0.7 * (batch_idx == self.global_rank))
            if dist.is_initialized():
                dist.all_reduce(torch.ones(1))
            time.sleep(0.7 * (batch_idx == 2 + self.global_rank))

    same_as_one_device(lambda on: on.fit(Slow(), max_epochs=1), "ddp")


@both_modes
def test_early_stopping_with_a_logger_that_is_once_slow(mode):
    class Slow(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if "train" in metrics and Flat.epoch == 2 and dist.is_initialized():
                time.sleep(3 * (dist.get_rank() == 0))

    class Flat(Net):
        def training_step(self, batch, batch_idx):
            Flat.epoch = self.current_epoch
            self.log("train", loss := self.loss(batch), on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("flat", 1.0)

    def job(on):
        trainer = on.trainer(max_epochs=9, logger=Slow("logs"), callbacks=[EarlyStopping("flat", patience=2)])
        trainer.fit(module := Flat(), on.loader(samples()), on.loader(samples(8)))
        return module.state_dict(), trainer.global_step, trainer.current_epoch

    same_as_one_device(job, mode)


@pytest.mark.parametrize("mode", ["ddp", "torch"])
@pytest.mark.parametrize("ahead", [0, 1])
def test_validation_by_the_clock_happens_on_all_ranks_when_one_ranks_clock_says_so(mode, ahead):
    class Timed(Validated):
        steps = []

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx in (2, 5) and self.global_rank == ahead:
                self.trainer._last_val_time -= 7200

        def on_validation_start(self):
            self.steps.append(self.global_step)

    def job(on):
        loaders = on.loader(samples(64)), on.loader(samples(8))
        on.fit(Timed(), *loaders, max_epochs=1, val_check_interval=timedelta(hours=1))
        return Timed.steps

    assert run(job, mode) == [[0, 3, 6]] * 2


class Slurm(SLURMEnvironment):
    """The harness has started the processes, and their environment says where they are."""

    main_address = "127.0.0.1"
    main_port = property(lambda self: int(os.environ["MASTER_PORT"]))


def under_slurm(on):
    Path("bin").mkdir(exist_ok=True)
    script = Path(f"bin/scontrol{os.getpid()}")
    script.write_text('#!/bin/sh\necho "$@" >> requeued\n')
    script.chmod(0o755)
    script.replace("bin/scontrol")
    rank, size = os.environ.get("LOCAL_RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    os.environ.update(SLURM_JOB_ID="77", SLURM_NTASKS=size, SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0")
    os.environ.update(
        SLURM_JOB_NAME="job", SLURM_NTASKS_PER_NODE=size, PATH=f"{Path('bin').resolve()}:{os.environ['PATH']}"
    )
    return Slurm()


@every_mode
@pytest.mark.parametrize(("struck", "saved"), [(0, 1), (1, 1), (2, 2), (5, 3)])
def test_slurms_requeue_signal_saves_between_two_steps_and_the_job_resumes(mode, struck, saved):
    class Signalled(Validated):
        def training_step(self, batch, batch_idx):
            last = self.global_rank == self.trainer.world_size - 1
            if last and (self.current_epoch, batch_idx) == (0, struck) and not Path("requeued").exists():
                os.kill(os.getpid(), signal.SIGUSR1)
            return self.loss(batch)

    def job(on):
        loaders = StatefulDataLoader(samples(48), on.batch(4), shuffle=True), on.loader(samples(9))
        return on.fit(Signalled(), *loaders, plugins=[under_slurm(on)], accumulate_grad_batches=2)

    whole = run(job, mode)
    assert Path("requeued").read_text() == "requeue 77\n"
    assert torch.load("hpc_ckpt_1.ckpt")["global_step"] == saved
    torch.testing.assert_close(run(job, mode), whole, rtol=0, atol=1e-12)


@every_mode
def test_sigterm_ends_prediction(mode):
    class Struck(Validated):
        def predict_step(self, batch, batch_idx):
            if 21 in batch[2]:
                os.kill(os.getpid(), signal.SIGTERM)

    def job(on):
        with pytest.raises(SystemExit):
            (trainer := on.trainer()).predict(Struck(), on.loader(samples(800)))
        return trainer.predict_loop.batch_progress.current.completed

    assert run(job, mode) == ([17, 17] if mode == "ddp" else [3])


@every_mode
def test_an_epoch_with_no_batch(mode):
    class Short(IterableDataset):
        def __iter__(self):
            return iter(samples(5))

    def job(on):
        loaders = on.loader(Short(), drop_last=True), on.loader(samples(1))
        return on.fit(Validated(), *loaders, dpx={"split_iterable": True})

    same_as_one_device(job, mode)


def test_the_monitor_beside_lightnings_ddp_with_validation_that_logs():
    def job(on):
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=[PhaseMonitor()])
        trainer.fit(Validated().double(), on.loader(samples()), on.loader(samples(8)))
        return "loss" in trainer.callback_metrics

    assert run(job, "ddp") == [True, True]


@every_mode
@pytest.mark.parametrize("workers", [0, 1])
def test_a_rank_without_samples_when_rank_zero_hands_out_the_indices(mode, workers):
    def job(on):
        loader = on.loader(samples(), sampler=list(range(9)), num_workers=workers)
        return on.trainer().validate(Validated(), loader)

    same_as_one_device(job, mode)


@every_mode
def test_pruning_after_a_validation_that_a_rank_sat_out(mode):
    def job(on):
        pruning = pl.callbacks.ModelPruning("l1_unstructured", amount=0.3)
        return on.fit(Validated().double(), on.loader(samples()), on.loader(samples(1)), callbacks=[pruning])

    same_as_one_device(job, mode)

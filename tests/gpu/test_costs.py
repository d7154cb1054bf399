"""What a plain step costs, as counts on the simulator, beside Lightning's DDP where that has the same cost."""

import gc
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from gpu.shapes import Shaped, bert_base, resnet50
from harness import Manual, Net, both_modes, every_mode, mlp, run, samples
from lightning.pytorch.strategies import DDPStrategy
from loss_catalog import BY_DIVISOR
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_dpx import loss_weight

pytestmark = pytest.mark.simulator
SHRINK = 256


def in_order(configure_ddp):
    """Lightning builds its wrapper on a side stream that nothing waits for, which is a race."""
    return lambda: (torch.cuda.synchronize(), configure_ddp(), torch.cuda.synchronize())


def in_a_step(on, module, stock=None, dpx=None, step=6, **options):
    """The counts of one training batch, from the end of its transfer. Weights are compared after batches 4 and 8.

    With options for `stock`, under Lightning's DDP.
    """
    from simulator import log
    from simulator.runtime import state

    def counts():
        return log.counts + Counter(hooks=RemovableHandle.next_id, record_stream=state.record_stream_calls)

    class Counting(pl.Callback):
        def on_train_batch_start(self, trainer, *args):
            self.before = counts()

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.counted = counts() - self.before

    options = {"max_epochs": 1, "limit_train_batches": step, "callbacks": [counting := Counting()], **options}
    options = {"precision": "32-true", "enable_progress_bar": False, **options}  # the bar reads what it shows
    if stock is None:
        trainer = on.trainer(dpx, **options)
    else:
        trainer = pl.Trainer(accelerator="cuda", devices=on.devices, strategy=DDPStrategy(**stock), **options)
        trainer.strategy.configure_ddp = in_order(trainer.strategy.configure_ddp)
    data = samples(40 * on.devices)
    data.tensors = (data.tensors[0].float(), *data.tensors[1:])
    trainer.fit(module, on.loader(data))
    return counting.counted


@pytest.mark.parametrize("shapes", [resnet50, bert_base])
def test_buckets_events_and_hooks(shapes):
    """A model and its buckets are shrunk alike. Stock's small first bucket is not, since it is a constant."""

    def counts(stock, cap_mb):
        options = {"bucket_cap_mb": cap_mb / SHRINK}
        return run(lambda on: in_a_step(on, Shaped(shapes(), SHRINK), options if stock else None, options), "ddp")[0]

    stock, ours, smaller = counts(True, 25), counts(False, 25), counts(False, 10)
    assert ours["nccl all_reduce"] == stock["nccl all_reduce"] + 1  # for the global loss
    assert ours["nccl broadcast"] == 0  # where Lightning sends SIGTERM before each batch
    assert smaller["nccl all_reduce"] > 1.5 * ours["nccl all_reduce"]
    assert ours["sync"] == ours["hooks"] == ours["record_stream"] == 0
    assert ours["timing event"] < 60


@pytest.mark.parametrize("shapes", [resnet50, bert_base])
def test_at_full_size_there_are_no_more_all_reduces_than_stocks(shapes):
    from lightning_dpx.autograd.buckets import _plan_for_nccl

    parameters = [torch.empty(shape, device="meta") for shape in reversed(shapes())]
    stock, _ = torch.distributed._compute_bucket_assignment_by_size(parameters, [1 << 20, 25 << 20])
    assert len(_plan_for_nccl(parameters, range(len(parameters)), 25 << 20)) + 1 <= len(stock)


class Weighted(Net):
    def loss(self, batch):
        loss_weight((batch[1] != 0).sum())
        return F.cross_entropy(self.net(batch[0]), batch[1], ignore_index=0)


class WeightedManual(Weighted, Manual):
    pass


class Masked(Net):
    def loss(self, batch):
        self.log("loss", loss := BY_DIVISOR["clamped count"](self.net(batch[0]), batch[1], None, None), on_epoch=True)
        return loss


class TwoMeans(Masked):
    def loss(self, batch):
        return super().loss(batch) + 0.5 * Net.loss(self, batch, ignore_index=0)


class LoggingOnHost(Net):
    def training_step(self, batch, batch_idx):
        self.log("on_host", torch.tensor(1.0 + self.global_rank))
        self.log("on_device", loss := self.loss(batch))
        return loss


class Recurrent(Net):
    def __init__(self):
        super().__init__(nn.RNN(5, 3, 2, dropout=0.5))

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0][None])[0][0], batch[1])


@every_mode
@pytest.mark.parametrize(
    ("module", "options"),
    [
        (Net, {}),
        (TwoMeans, {}),
        (Masked, {}),
        (Masked, {"accumulate_grad_batches": 2}),
        (Weighted, {}),
        (Weighted, {"accumulate_grad_batches": 2}),
        (WeightedManual, {}),
        (Masked, {"dpx": {"micro_batch": 3, "balance": True}}),
        (Weighted, {"dpx": {"micro_batch": "auto"}}),
        (LoggingOnHost, {}),
        (Recurrent, {}),
        (lambda: Net(mlp(nn.BatchNorm1d(8))), {"sync_batchnorm": True}),
    ],
)
def test_the_host_never_waits(mode, module, options):
    def job(on):
        from simulator import log

        counts = in_a_step(on, module(), **options)
        on_own_nodes = isinstance(module(), Masked)  # which keeps 0/0 out of the gradients
        assert counts["sync"] == 0 and counts["hooks"] <= 8 * on_own_nodes, log.lines["sync"]

    run(job, mode)


@both_modes
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_synchronized_batchnorm_saves_no_more_than_native(mode, precision):
    class Saving(Net):
        def loss(self, batch):
            saved = {}

            def pack(tensor):
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
                return tensor

            x = self.net[0](torch.ones(4, 3, 16, 16, device=self.device))
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                y = self.net[1](x)
            self.saved_bytes = sum(saved.values())
            return y.mean()

    def saved_bytes(synchronized):
        def job(on):
            module = Saving(nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)))
            on.fit(module, sync_batchnorm=synchronized, precision=precision, max_steps=1)
            return module.saved_bytes

        return run(job, mode)[0]

    assert saved_bytes(True) < 1.1 * saved_bytes(False)


def test_a_dp_replica_holds_weights_gradients_and_one_piece_and_nothing_afterwards():
    shapes = [(1 << 16,)] * 64 + [(1 << 22,)]
    weight_bytes = 4 * sum(size for (size,) in shapes)

    def job(on):
        gc.disable()
        trainer = on.trainer(precision="32-true", max_steps=3, enable_checkpointing=False)
        trainer.fit(Shaped(shapes), on.loader(samples()))
        return torch.cuda.max_memory_allocated(1), torch.cuda.memory_allocated(1)

    ((peak, left),) = run(job, "dp")
    assert 2 * weight_bytes < peak < 2 * weight_bytes + (2.1 * 2**20) and left == 0


@pytest.mark.parametrize("stage", ["validate", "predict"])
@pytest.mark.parametrize(("reads", "copied"), [(None, 0), ("nothing", 0), ("outputs", 3), ("batch", 7), ("start", 7)])
def test_dp_copies_evaluation_batches_to_the_first_gpu_only_for_a_hook_that_reads_them(stage, reads, copied):
    def check(module, tensor):
        assert tensor.device == module.device

    hook = {
        None: None,
        "nothing": lambda trainer, module, outputs, batch, *args: trainer.global_step,
        "outputs": lambda trainer, module, outputs, batch, *args: check(module, outputs),
        "batch": lambda trainer, module, outputs, batch, *args: check(module, batch[0]),
        "start": lambda trainer, module, batch, *args: check(module, batch[0]),
    }[reads]

    class Evaluating(Net):
        def validation_step(self, batch, batch_idx):
            return self.net(batch[0])

        predict_step = validation_step

    def job(on):
        from simulator import log

        callback, name = pl.Callback(), stage.replace("validate", "validation")
        if hook:
            setattr(callback, f"on_{name}_batch_{'start' if reads == 'start' else 'end'}", hook)
        getattr(on.trainer(callbacks=[callback]), stage)(Evaluating(), on.loader(samples(16)))
        return log.counts["bytes from 1 to 0"]

    assert run(job, "dp") == [8 * 8 * copied]  # 8 rows, of that many numbers of 8 bytes


@every_mode
def test_a_batch_that_is_eight_times_too_large_for_the_gpu_trains(mode):
    class Wide(Net):
        def __init__(self):
            super().__init__(nn.Sequential(nn.Linear(5, 4096), *(nn.Tanh() for _ in range(4)), nn.Linear(4096, 3)))

    def job(on, **dpx):
        from simulator.runtime import state

        loader, room = on.loader(samples(600), 256), 5 << 20
        if dpx:
            for index in range(torch.cuda.device_count()):
                state.limit_bytes[index] = room
        weights = on.fit(Wide(), loader, dpx=dpx, max_epochs=1)
        assert dpx or torch.cuda.max_memory_allocated() > 8 * room * 2
        return weights

    (expected,) = run(job, "plain")
    for result in run(lambda on: job(on, micro_batch="auto"), mode):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-9)

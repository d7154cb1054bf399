"""Calls that span the replicas: `gather`, `all_gather`, `reduce`, and synchronized BatchNorm."""

import pytest
import torch
import torch.nn.functional as F
from harness import Net, both_modes, every_mode, fails, mlp, run, same_as_one_device, samples, two_and_three
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_dpx import gather, loss_weight

pytestmark = pytest.mark.parity


def contrast(rows):
    return torch.logsumexp(rows @ rows.T, 1).mean()


@every_mode
@pytest.mark.parametrize("count", [25, 29, 31])
def test_gather_is_differentiable_on_unequal_shards(mode, count):
    class Contrastive(Net):
        def training_step(self, batch, batch_idx):
            numbers = gather(batch[2])
            assert numbers.tolist() == list(range(numbers[0], min(numbers[0] + 12, count)))
            own = self.net(batch[0])
            return contrast(gather(own)) + torch.logsumexp(own @ gather(own).T, 1).mean()

    same_as_one_device(lambda on: on.fit(Contrastive(), on.loader(samples(count))), mode, 3)


class AllGathering(Net):
    def training_step(self, batch, batch_idx):
        return contrast(self.all_gather(self.net(batch[0]), sync_grads=True).reshape(-1, 3))


@pytest.mark.parametrize("mode", ["single", "dp", "ddp", "torch"])
def test_all_gather_with_gradients(mode):
    same_as_one_device(lambda on: on.fit(AllGathering(), on.loader(samples(), drop_last=True)), mode, 3)


@both_modes
def test_all_gather_on_unequal_shards_raises_everywhere(mode):
    fails(lambda on: on.fit(AllGathering()), mode, "drop_last=True", "lightning_dpx.gather")


@both_modes
def test_the_strategys_collectives_span_the_replicas_in_a_step(mode):
    class Asking(Net):
        def training_step(self, batch, batch_idx):
            strategy, rank = self.trainer.strategy, torch.tensor(self.global_rank)
            strategy.barrier()
            assert self.trainer.world_size == strategy.num_replicas == 3
            assert self.all_gather(rank).tolist() == [0, 1, 2]
            assert [strategy.reduce(rank * rank, reduce_op=op).item() for op in ("sum", "max", "min")] == [5, 4, 0]
            assert strategy.reduce(rank * rank).item() == pytest.approx(5 / 3)
            assert strategy.broadcast(f"from {rank}", src=2) == "from 2"
            assert strategy.reduce_boolean_decision(rank == 1, all=False)
            assert not strategy.reduce_boolean_decision(rank == 1)
            assert gather(rank == 1).tolist() == [False, True, False]
            return self.loss(batch)

    same_as_one_device(lambda on: on.fit(Net() if on.plain else Asking(), on.loader(samples(24))), mode, 3)


@every_mode
def test_a_gathered_value_that_only_one_replica_uses(mode):
    class Lopsided(Net):
        def training_step(self, batch, batch_idx):
            rows = gather(self.net(batch[0]))
            extra = contrast(rows) * len(rows) / len(batch[0]) if self.global_rank == 0 else 0
            return self.loss(batch) + extra

    same_as_one_device(lambda on: on.fit(Lopsided()), mode)


@pytest.mark.parametrize("mode", ["single", "dp", "ddp", "torch"])
@two_and_three
def test_synchronized_batchnorm_on_unequal_shards(mode, devices):
    def job(on):
        layers = nn.BatchNorm1d(8), nn.Unflatten(1, (2, 2, 2)), nn.BatchNorm2d(2, momentum=None), nn.Flatten()
        return on.fit(Net(mlp(*layers)), sync_batchnorm=not on.plain)

    same_as_one_device(job, mode, devices)


@every_mode
def test_a_sync_batchnorm_layer_of_the_users_own(mode):
    same_as_one_device(lambda on: on.fit(Net(mlp(nn.BatchNorm1d(8) if on.plain else nn.SyncBatchNorm(8)))), mode, 3)


@every_mode
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("leave_out", ["zero tokens", "none"])
def test_batchnorm_gradients_flow_through_a_shard_that_has_no_loss(mode, checkpointed, leave_out):
    class Masked(Net):
        def training_step(self, batch, batch_idx):
            logits = checkpoint(self.net, batch[0], use_reentrant=False) if checkpointed else self.net(batch[0])
            mask = batch[2] // 4 % 3 != 1
            if leave_out == "zero tokens":
                loss_weight(mask.sum())
            elif not mask.any():
                return None
            return (F.cross_entropy(logits, batch[1], reduction="none") * mask).sum() / mask.sum()

    def job(on):
        return on.fit(Masked(mlp(nn.BatchNorm1d(8))), on.loader(samples(32)), sync_batchnorm=not on.plain)

    same_as_one_device(job, mode)


@both_modes
def test_skipping_a_synchronized_forward_pass_raises(mode):
    class Early(Net):
        def training_step(self, batch, batch_idx):
            return None if self.global_rank and batch_idx == 2 else self.loss(batch)

    fails(lambda on: on.fit(Early(mlp(nn.BatchNorm1d(8))), sync_batchnorm=True), mode, "different branches")


@both_modes
def test_a_short_batch_leaves_no_replica_a_single_sample(mode):
    class Counting(Net):
        def on_fit_start(self):
            self.sizes = []

        def training_step(self, batch, batch_idx):
            self.sizes.append(len(batch[0]))
            return self.loss(batch)

    def job(on):
        module = Counting(mlp(nn.BatchNorm1d(8)))
        on.fit(module, on.loader(samples(15)), max_epochs=1)
        return module.sizes, module.net[1].num_batches_tracked.item()

    expected = {"dp": [([4, 4, 4, 3], 2)], "ddp": [([4, 3], 2), ([4], 1), ([4], 1)]}
    assert run(job, mode, 3) == expected[mode]

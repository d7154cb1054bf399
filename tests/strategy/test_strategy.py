"""Options, the choice of mode, and checkpoints."""

import logging

import lightning.pytorch as pl
import pytest
import torch
from harness import Net, On, both_modes, every_mode, fails, mlp, python, run, same_as_one_device, samples
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos import BoringModel
from torch import nn
from torch.utils.data import DataLoader

from lightning_dpx import DPXStrategy, PhaseMonitor


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "DDP"}, 'mode="DDP".*mode="ddp"'),
        ({"batch": 32}, 'batch=32.*batch="global"'),
        ({"loss_reduction": "none"}, 'loss_reduction="sum"'),
        ({"second_order": 1}, "second_order=1.*second_order=True"),
        ({"compression": "fp16"}, 'compression="bf16"'),
        ({"split_iterable": "yes"}, "split_iterable=True"),
        ({"reducer": None}, 'reducer="dpx"'),
        ({"profile": "no"}, "profile=False"),
        ({"bucket_cap_mb": 0}, "positive"),
        ({"ddp_comm_hook": print}, 'ddp_comm_hook.*reducer="torch"'),
        ({"mode": "dp", "reducer": "torch"}, "Drop one"),
        ({"mode": "dp", "compression": "bf16"}, "Drop one"),
        ({"second_order": True, "compression": "powersgd"}, "Drop one"),
        ({"second_order": True, "reducer": "torch"}, "Drop one"),
        ({"compression": "bf16", "reducer": "torch"}, "ddp_comm_hook"),
        ({"modes": "dp"}, "no option `modes`.*mode, batch"),
    ],
)
def test_a_bad_option_names_the_fix(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DPXStrategy(**options)


def test_options_that_our_reducer_makes_needless_are_accepted():
    options = {"find_unused_parameters": True, "static_graph": True, "gradient_as_bucket_view": True}
    same_as_one_device(lambda on: on.fit(Net(), dpx=options), "ddp")


@pytest.mark.parametrize(
    ("asked", "devices", "nodes", "expected"),
    [
        ("auto", 1, 1, "single"),
        ("ddp", 1, 1, "single"),
        ("auto", 2, 1, "ddp"),
        ("auto", 1, 3, "ddp"),
        ("dp", 3, 1, "dp"),
    ],
)
def test_the_mode_and_the_replica_count(asked, devices, nodes, expected):
    strategy = pl.Trainer(accelerator="cpu", devices=devices, num_nodes=nodes, strategy=DPXStrategy(asked)).strategy
    assert (strategy.mode, strategy.num_replicas) == (expected, devices * nodes)
    assert (strategy.launcher is None) == (expected != "ddp")


def test_dp_on_several_nodes_or_under_a_launcher_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r'num_nodes=2.*mode="ddp"'):
        pl.Trainer(accelerator="cpu", devices=2, num_nodes=2, strategy=DPXStrategy("dp"))
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "4", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=r'4 processes.*mode="ddp"'):
        pl.Trainer(accelerator="cpu", devices=2, strategy=DPXStrategy("dp"))


def test_one_line_gives_the_mode_and_the_batches(caplog):
    def job(on):
        logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
        on.fit(Net(), DataLoader(samples(), 8), dpx={"batch": "global"})
        return [message for message in caplog.messages if "DPX" in message]

    line = 'DPX: DDP on 3 CPU devices (you set mode="ddp"); batch 2 or 3 per device, 8 global.'
    assert run(job, "ddp", 3) == [[line], [], []]


@pytest.mark.parametrize(("profile", "own", "expected"), [(True, 0, 1), (True, 1, 1), (False, 0, 0)])
def test_profile_adds_one_monitor(profile, own, expected):
    def job(on):
        trainer = on.trainer({"profile": profile}, callbacks=[PhaseMonitor()] * own)
        for _ in range(2):
            trainer.fit(Net(), on.loader(samples()))
        return sum(isinstance(callback, PhaseMonitor) for callback in trainer.callbacks)

    assert run(job, "dp") == [expected]


@both_modes
def test_a_run_leaves_torch_and_the_module_as_they_were(mode):
    def job(on):
        def state():
            return torch.autograd._engine_run_backward, nn.functional.batch_norm, torch.get_rng_state, set(vars(module))

        module = Net(mlp(nn.BatchNorm1d(8)))
        On("plain", 2).fit(module)
        before = state()
        on.fit(module, sync_batchnorm=True)
        return state() == before

    assert all(run(job, mode))


@both_modes
def test_a_checkpoint_resumes_in_plain_lightning_without_this_package(mode, tmp_path):
    def job(on):
        on.trainer(enable_checkpointing=True, max_epochs=1, precision=32).fit(BoringModel())

    run(job, mode)
    script = """
import sys, glob, warnings, torch, lightning.pytorch as pl
from lightning.pytorch.demos import BoringModel
sys.modules["lightning_dpx"] = None
warnings.filterwarnings("error", "Be aware")
(path,) = glob.glob("lightning_logs/*/checkpoints/*.ckpt")
torch.load(path, weights_only=True)
trainer = pl.Trainer(max_epochs=2, enable_progress_bar=False, enable_model_summary=False)
trainer.fit(BoringModel(), ckpt_path=path)
print(trainer.global_step)
"""
    result = python("-c", script)
    assert result.stdout.split() == ["96"], result.stderr


class Validated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))


def resumable(on, epochs, resume=None, dropout=0.0, saving=None, generator=False, **dpx):
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1, enable_version_counter=False, **(saving or {}))
    trainer = on.trainer(dpx, max_epochs=epochs, callbacks=[saver], enable_checkpointing=True, deterministic=True)
    generator = torch.Generator().manual_seed(3) if generator else None
    loader = DataLoader(samples(), 12 if dpx.get("batch") else 4, shuffle=True, generator=generator)
    trainer.fit(module := Validated(mlp(nn.Dropout(dropout))), loader, on.loader(samples(5)), ckpt_path=resume)
    return module.state_dict()


@every_mode
@pytest.mark.parametrize("options", [{}, {"saving": {"save_on_train_epoch_end": False}}, {"generator": True}])
def test_resuming_matches_the_uninterrupted_run(mode, options):
    whole = run(lambda on: resumable(on, 4, dropout=0.3, **options), mode)
    resumed = run(lambda on: resumable(on, 4, "epoch=1.ckpt", dropout=0.3, **options), mode)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "devices"), [("ddp", 3), ("dp", 3), ("single", 1)])
def test_resuming_on_another_device_count_with_a_global_batch(mode, devices):
    whole = run(lambda on: resumable(on, 4, batch="global"), "ddp")
    resumed = run(lambda on: resumable(on, 4, "epoch=1.ckpt", batch="global"), mode, devices)
    torch.testing.assert_close(resumed[0], whole[0], rtol=0, atol=1e-9)


def test_a_resume_that_changes_the_global_batch_says_so():
    def job(on):
        with pytest.warns(UserWarning, match=r'global batch of 8, .* is 12.*batch="global".*batch_size=8'):
            resumable(on, 2, "epoch=0.ckpt")

    run(lambda on: resumable(on, 1), "dp", 2)
    run(job, "dp", 3)


@both_modes
def test_what_cannot_be_replicated_is_refused(mode):
    class Iterating(Net):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    fails(lambda on: on.fit(Iterating()), mode, "dataloader_iter", "take `batch`")
    fails(lambda on: on.fit(Net(nn.LazyLinear(3))), mode, "Lazy modules", "`setup`")


def test_the_fork_start_method():
    script = """
import torch, lightning.pytorch as pl
from harness import Net, On
pl.seed_everything(0)
torch.save(On("ddp", 2).fit(Net(), dpx={"start_method": "fork", "profile": True}), "weights.pt")
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    (expected,) = run(lambda on: on.fit(Net()), "plain")
    torch.testing.assert_close(torch.load("weights.pt"), expected, check_dtype=False, rtol=0, atol=1e-6)


def test_the_package_and_its_command_load_no_torch():
    code = "import sys, lightning_dpx.cli, lightning_dpx.dashboard.plugin; print('torch' in sys.modules)"
    assert python("-c", code).stdout.strip() == "False"


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
@pytest.mark.parametrize("ranks", [{0, 1}, {1}])
def test_should_stop_on_all_ranks_stops_at_once_and_on_one_within_a_step(hook, ranks):
    def stop(trainer, *args):
        trainer.should_stop |= trainer.global_step == 4 and trainer.global_rank in ranks

    def job(on):
        trainer = on.trainer(max_epochs=5, callbacks=[pl.callbacks.LambdaCallback(**{hook: stop})])
        trainer.fit(Validated(), on.loader(samples(45 if "batch" in hook else 29)), on.loader(samples(5)))
        return trainer.global_step

    assert run(job, "ddp") == [5 if len(ranks) == 1 and hook != "on_validation_end" else 4] * 2

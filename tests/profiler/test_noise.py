import pytest
import torch
from harness import Net, both_modes, run, samples
from recorded import recorded
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_dpx import PhaseMonitor


class Still(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def exact_noise_scale(module, data):
    rows = ([x[k : k + 1] for x in data.tensors] for k in range(len(data)))
    each = torch.stack(
        [
            torch.cat([g.flatten() for g in torch.autograd.grad(module.loss(row), list(module.parameters()))])
            for row in rows
        ]
    )
    return float(each.var(0, correction=0).sum() / each.mean(0).square().sum())


@both_modes
@pytest.mark.parametrize(
    ("devices", "options"), [(2, {}), (3, {"accumulate_grad_batches": 2, "dpx": {"batch": "global"}})]
)
def test_it_is_within_a_fifth_of_the_value_from_per_sample_gradients(mode, devices, options):
    def job(on):
        data, monitor = samples(2000), PhaseMonitor()
        data.tensors[1][::3] = 0
        on.fit(
            module := Still(),
            on.loader(data, 16, shuffle=True),
            callbacks=[monitor],
            max_steps=300,
            max_epochs=-1,
            **options,
        )
        return monitor.report.noise_scale, exact_noise_scale(module, data), str(monitor.report)

    estimate, exact, text = run(job, mode, devices)[0]
    assert estimate == pytest.approx(exact, rel=0.2) and "Gradient noise scale" in text
    assert EventAccumulator("lightning_logs/version_0").Reload().Scalars("dpx/noise_scale")[-1].value == pytest.approx(
        estimate
    )


def test_advice_to_add_devices_says_what_the_larger_batch_is_worth():
    def advice(noise_scale):
        return recorded(*[{"forward": 50}] * 2, noise_scale=noise_scale).verdict.advice[0]

    assert "about 98% of the added" in advice(6400) and "about 5% of the added" in advice(6.4)
    assert "noise" not in advice(None)


def test_advice_to_plan_batches():
    settings = {"lengths": False, "balance": False}
    in_turn = [{"forward": [10, 30], "communication": [21, 1]}, {"forward": [30, 10], "communication": [1, 21]}]
    (first, *_) = recorded(*in_turn, settings=settings, shape_spread=0.2).verdict.advice
    assert "lengths=" in first and "at least 1.5×" in first
    assert "lengths" not in str(recorded(*in_turn, settings=settings))
    always = [{"forward": 10, "communication": 21}, {"forward": 30, "communication": 1}]
    (first, *_) = recorded(*always, settings=settings).verdict.advice
    assert "balance=True" in first and "about 1.9×" in first
    assert "balance=True" not in str(recorded(*always, settings=settings | {"balance": True}))

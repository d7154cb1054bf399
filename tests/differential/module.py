"""The LightningModule of a random run."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import torchmetrics as tm
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from lightning_dpx import gather, loss_weight

METRICS = {
    "object": lambda: tm.F1Score("multiclass", num_classes=3, average="macro"),
    "collection": lambda: tm.MetricCollection([kind("multiclass", num_classes=3) for kind in (tm.Accuracy, tm.AUROC)]),
    "running": lambda: tm.wrappers.Running(tm.Accuracy("multiclass", num_classes=3), 2),
}


class Module(pl.LightningModule):
    def __init__(self, features):
        super().__init__()
        self.features = f = features
        self.automatic_optimization = f.optimization == "automatic"
        self.first, self.middle, self.rare = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.head, self.critic = nn.Linear(8, 3), nn.Linear(3, 1)
        self.norm = {"batch": nn.BatchNorm1d(8, eps=0.1), "layer": nn.LayerNorm(8), None: nn.Identity()}[f.norm]
        self.table = nn.Embedding(7, 8, sparse=f.embedding == "sparse")
        self.register_buffer("teacher", torch.zeros(8))
        self.register_buffer("center", torch.zeros(3))
        stages = ("training", "validation0", "validation1", "test") if f.metric else ()
        self.metrics = nn.ModuleDict({f"{stage}_metric": METRICS[f.metric]() for stage in stages})
        if f.gradient_hook:
            self.on_after_backward = self.clip
        self.double()

    def clip(self):
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)

    def forward(self, batch, batch_idx):
        f, (x, _, numbers) = self.features, batch
        hidden = self.norm(self.first(x)).tanh() + (self.table(numbers % 7) if f.embedding else 0)
        hidden = checkpoint(self.middle, hidden, use_reentrant=False) if f.recompute else self.middle(hidden)
        if f.branch == "by_row" and (rare := x[:, :1] > 1).any():
            hidden = hidden + rare * self.rare(hidden)
        if f.branch == "by_batch" and batch_idx % 3 == 1:
            hidden = hidden + self.rare(hidden)
        return self.head(hidden.tanh() + self.teacher) - self.center

    def reduced(self, values):
        return 0.1 * values.sum() if self.features.loss == "sum" else values.mean()

    def objective(self, logits, labels):
        each = F.cross_entropy(logits, labels, reduction="none")
        if self.features.loss == "tokens":
            loss_weight((labels > 0).sum())
            return (each * (labels > 0)).sum() / (labels > 0).sum().clamp(min=1)
        if self.features.loss == "contrast":
            rows = gather(logits)
            return each.mean() + 0.1 * (rows @ rows.T).logsumexp(1).mean()
        weighted = F.cross_entropy(logits, labels, logits.new_tensor([1, 3, 10]), label_smoothing=0.1)
        masked = (each * (labels > 0)).sum() / (labels > 0).sum().clamp(min=1)
        return {
            "classes": weighted,
            "masked": masked,
            "two_means": weighted - 0.3 * masked + 0.01 * self.head.weight.square().sum(),
            "bare_sum": F.smooth_l1_loss(logits / 9, F.one_hot(labels, 3).to(logits), reduction="sum"),
            "loop": sum(row[: 1 + int(k)].square().mean() for row, k in zip(logits, labels)) / len(labels),
        }.get(self.features.loss, self.reduced(each))

    def record(self, stage, logits, labels):
        each = F.cross_entropy(logits, labels, reduction="none")
        for how in ("mean", "sum", "max") if self.features.logs else ():
            self.log(f"{stage}_{how}", getattr(each, how)(), on_step=True, on_epoch=True, reduce_fx=how)
        if self.features.metric:
            self.metrics[f"{stage}_metric"].update(logits.softmax(1), labels)

    def log_metrics(self, *stages):
        for name in (f"{stage}_metric" for stage in stages if self.features.metric):
            values = self.metrics[name].compute()
            self.log(name, sum(values.values()) if isinstance(values, dict) else values)
            self.metrics[name].reset()

    def on_train_epoch_start(self):
        self.first.requires_grad_(not self.features.thaw or self.current_epoch > 0)

    def training_step(self, batch, batch_idx):
        f = self.features
        if f.buffer == "teacher":
            self.teacher.lerp_(self.middle.bias.detach(), 0.3)
        logits = self(batch, batch_idx)
        loss = self.objective(logits, batch[1])
        self.record("training", logits.detach(), batch[1])
        if f.logs and f.loss not in ("sum", "tokens"):
            self.log("loss", loss, on_epoch=True)
        skips = (f.branch == "skip" and batch_idx % 3 == 1) or (f.loss == "tokens" and not gather(batch[1]).any())
        if not (skips or self.automatic_optimization):
            self.optimize(batch, batch_idx, logits, loss)
        if f.buffer == "center":
            self.center = 0.8 * self.center + 0.2 * gather(logits.detach()).mean(0)
        return None if skips else loss

    def optimize(self, batch, batch_idx, logits, loss):
        kind = self.features.optimization
        optimizer, *others = self.optimizers() if kind == "two_optimizers" else [self.optimizers()]

        def backward(loss):
            optimizer.zero_grad()
            self.manual_backward(loss)
            return loss

        if kind == "closure":
            optimizer.step(closure=lambda: backward(self.objective(self(batch, batch_idx), batch[1])))
        else:
            backward(loss - 0.2 * self.reduced(self.critic(logits)) if others else loss)
            optimizer.step()
        for optimizer in others:
            backward(self.reduced(F.softplus(self.critic(logits.detach()))))
            optimizer.step()
        if self.features.scheduler == "step" or (self.features.scheduler and self.trainer.is_last_batch):
            self.lr_schedulers().step()

    def on_train_epoch_end(self):
        self.log_metrics("training")

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self(batch, batch_idx)
        self.record(f"validation{dataloader_idx}", logits, batch[1])
        if not dataloader_idx:
            self.log("watched", F.cross_entropy(logits, batch[1]), add_dataloader_idx=False)

    def on_validation_epoch_end(self):
        self.log_metrics(*(f"validation{k}" for k in range(self.features.validation_loaders)))

    def test_step(self, batch, batch_idx):
        self.record("test", self(batch, batch_idx), batch[1])

    def on_test_epoch_end(self):
        self.log_metrics("test")

    def predict_step(self, batch):
        return self(batch, 0)

    def configure_optimizers(self):
        f = self.features
        settings = {"lr": 0.1} if f.embedding == "sparse" else {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
        main = [parameter for name, parameter in self.named_parameters() if not name.startswith("critic")]
        groups = [main, self.critic.parameters()] if f.optimization == "two_optimizers" else [main]
        optimizers = [torch.optim.SGD(group, **settings) for group in groups]
        if f.scheduler == "plateau":
            plateau = lr_scheduler.ReduceLROnPlateau(optimizers[0], factor=0.7, patience=0, threshold=0.03)
            return optimizers, [{"scheduler": plateau, "monitor": "watched", "strict": False}]
        if f.scheduler:
            return optimizers, [{"scheduler": lr_scheduler.ExponentialLR(optimizers[0], 0.9), "interval": f.scheduler}]
        return optimizers

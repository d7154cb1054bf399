"""Losses as people write them. Each takes a shard's outputs, labels and targets, and the weights that made the
outputs."""

import torch
import torch.nn.functional as F

ce = F.cross_entropy


def class_weights(o, *values):
    return o.new_tensor(values or (1.0, 3, 10))


def errors(o, t):
    return (o - t).square()


def masked_ce(o, y):
    return ce(o, y, reduction="none") * (y > 1)


def accumulated(*terms):
    loss = 0
    for term in terms:
        loss += term
    return loss


def written_into_one_tensor(*terms):
    losses = terms[0].new_zeros(len(terms))
    for k, term in enumerate(terms):
        losses[k] = term
    return losses


def own_means(o, y, t):
    return [row[: 1 + int(k)].mean() for row, k in zip(errors(o, t), y)]


#: Weighing the shards by their samples would get these wrong.
BY_DIVISOR = {
    "ignored labels": lambda o, y, t, w: ce(o, y, ignore_index=0),
    "class weights": lambda o, y, t, w: ce(o, y, class_weights(o)),
    "a class of no weight": lambda o, y, t, w: ce(o, y, class_weights(o, 0.0, 0, 2)),
    "smoothing": lambda o, y, t, w: ce(o, y, ignore_index=0, label_smoothing=0.2),
    "pixels": lambda o, y, t, w: ce(o[:, :, None].expand(-1, -1, 3), (t > 0).long() * y[:, None], ignore_index=0),
    "reshaped": lambda o, y, t, w: ce(o, y, ignore_index=0).mean().clone()[None],
    "selected": lambda o, y, t, w: errors(o, t)[t > 0.5].mean(),
    "selected rows": lambda o, y, t, w: errors(o, t)[y > 0].mean(-1).mean(),
    "selected columns": lambda o, y, t, w: errors(o, t)[y > 0].mean(0).sum(),
    "selected for mse": lambda o, y, t, w: F.mse_loss(o[y > 1], t[y > 1]),
    "selected for l1": lambda o, y, t, w: F.l1_loss(o[y > 1], t[y > 1]),
    "selected for huber": lambda o, y, t, w: F.huber_loss(o[t > 0], t[t > 0]),
    "selected for bce": lambda o, y, t, w: F.binary_cross_entropy_with_logits(o[t > 0], t[t > 0].tanh()),
    "selected for kl": lambda o, y, t, w: F.kl_div(o[y > 0].log_softmax(1), t[y > 0].softmax(1), reduction="batchmean"),
    "nanmean": lambda o, y, t, w: torch.where(t > 0, errors(o, t), torch.nan).nanmean(),
    "sum over count": lambda o, y, t, w: masked_ce(o, y).sum() / (y > 1).sum(),
    "sum over a read count": lambda o, y, t, w: ce(o, y, ignore_index=0, reduction="sum") / int((y > 0).sum()),
    "clamped count": lambda o, y, t, w: masked_ce(o, y).sum() / (y > 1).sum().clamp(min=1),
    "clamped count of a selection": lambda o, y, t, w: errors(o, t)[y > 1].sum() / (y > 1).sum().clamp(min=1),
    "clamped count of labels": lambda o, y, t, w: (
        ce(o, y, ignore_index=0, reduction="sum") / (y > 0).sum().clamp(min=1)
    ),
    "filled": lambda o, y, t, w: 0.5 * errors(o, t).masked_fill(t < 0.5, 0).sum(1).sum() / 2 / (t >= 0.5).sum(),
    "mean over a mean": lambda o, y, t, w: masked_ce(o, y).mean() / (y > 1).double().mean(),
    "nan_to_num": lambda o, y, t, w: errors(o, t)[y > 1].mean().nan_to_num(),
    "times one over the count": lambda o, y, t, w: (errors(o, t) * t.abs()).sum() * (1 / t.abs().sum()),
    "two means": lambda o, y, t, w: (ce(o, y, class_weights(o)) + 0.3 * errors(o, t)[t > 0].mean()) / 2,
    "three, in place": lambda o, y, t, w: accumulated(ce(o, y, ignore_index=0), -o[y > 1].mean(), F.mse_loss(o, t), 2),
    "nested": lambda o, y, t, w: 3 - 2 * (ce(o, y, ignore_index=0) - (o[t > 0].mean() + F.mse_loss(o, t)) / 7),
    "with a penalty": lambda o, y, t, w: ce(o, y, ignore_index=0) + 0.1 * sum(row.square().sum() for row in w),
    "with a root of the weights": lambda o, y, t, w: ce(o, y, class_weights(o)) + w.norm() + w.abs().mean(),
    "with nothing": lambda o, y, t, w: ce(o, y, ignore_index=0) + 0 * o.sum(),
    "learned balance": lambda o, y, t, w: (-w[0, 0]).exp() * ce(o, y, class_weights(o)) + w[0, 0] + F.mse_loss(o, t),
    "summed": lambda o, y, t, w: ce(o, y, reduction="sum"),
    "summed and smoothed": lambda o, y, t, w: ce(o, y, reduction="sum", label_smoothing=0.1),
    "summed soft labels": lambda o, y, t, w: ce(o, t.softmax(1), reduction="sum"),
    "summed l1": lambda o, y, t, w: F.l1_loss(o, t, reduction="sum"),
    "summed kl": lambda o, y, t, w: F.kl_div(o.log_softmax(1), t.softmax(1), reduction="sum"),
    "summed by hand": lambda o, y, t, w: errors(o, t).sum(),
    "a sum, a mean and a penalty": lambda o, y, t, w: (
        F.mse_loss(o, t, reduction="sum") + ce(o, y) + F.mse_loss(w, w.detach() * 0, reduction="sum")
    ),
}

#: The same, but their values are not known, since `+` has not seen them.
UNSEEN_VALUES = {
    "stacked": lambda o, y, t, w: torch.stack([ce(o, y, ignore_index=0), errors(o, t)[t > 0].mean()]).mean(),
    "torch.add": lambda o, y, t, w: torch.add(ce(o, y, ignore_index=0), o[t > 0].mean(), alpha=0.3),
}

#: Weighing by samples gets these right, whatever their graphs suggest.
BY_SAMPLES = {
    "plain": lambda o, y, t, w: ce(o, y),
    "mean of a number": lambda o, y, t, w: ce(o, y).mean(),
    "loop": lambda o, y, t, w: sum(own_means(o, y, t)) / len(o),
    "loop, stacked": lambda o, y, t, w: torch.stack(own_means(o, y, t)).mean(),
    "loop, times one over": lambda o, y, t, w: accumulated(*own_means(o, y, t)) * (1 / len(o)),
    "loop of two terms": lambda o, y, t, w: torch.stack([*own_means(o, y, t), *own_means(o, 2 - y, t)]).mean(),
    "loop of roots": lambda o, y, t, w: sum(errors(o[k], t[k]).mean().sqrt() for k in range(len(o))) / len(o),
    "loop of forward passes": lambda o, y, t, w: sum((x @ w[:3])[: 1 + int(k)].mean() for x, k in zip(t, y)) / len(o),
    "each sample's own mean": lambda o, y, t, w: ((errors(o, t) * t.abs()).sum(1) / t.abs().sum(1)).mean(),
    "each sample's Dice": lambda o, y, t, w: 1 - ((o.sigmoid() * t).sum(1) / (o.sigmoid().sum(1) + 1)).mean(),
    "times one over the batch": lambda o, y, t, w: ce(o, y, reduction="sum") * (1 / len(o)),
    "divided before the sum": lambda o, y, t, w: (errors(o, t) / t.numel()).sum(),
    "two sums over the batch": lambda o, y, t, w: (F.mse_loss(o, t, reduction="sum") - 0.5 * o.exp().sum()) / len(o),
    "by column": lambda o, y, t, w: (errors(o, t).mean(0) * class_weights(o)).mean(),
    "by column, summed": lambda o, y, t, w: errors(o, t).mean(0).sum(),
    "by column, by hand": lambda o, y, t, w: (errors(o, t).sum(0) / len(o)).mean(),
    "time first": lambda o, y, t, w: errors(o, t).T.mean(1).mean(),
    "heads": lambda o, y, t, w: torch.stack([ce(o, y), ce(-o, y), ce(2 * o, y)]).mean(),
    "heads by column": lambda o, y, t, w: torch.stack([errors(o, t).mean(0), o.abs().mean(0)]).mean(),
    "written into one tensor": lambda o, y, t, w: written_into_one_tensor(ce(o, y), F.mse_loss(o, t)).mean(),
    "the same, summed": lambda o, y, t, w: written_into_one_tensor(ce(o, y), F.mse_loss(o, t)).sum(),
    "learned weights": lambda o, y, t, w: (w[0, :2].exp() * torch.stack([ce(o, y), F.mse_loss(o, t)]) + w[0, :2]).sum(),
    "squared norm": lambda o, y, t, w: (o - t).norm() ** 2 / len(o),
    "a mean times its fraction": lambda o, y, t, w: errors(o, t)[t > -1.5].mean() * (t > -1.5).double().mean(),
    "dot": lambda o, y, t, w: torch.dot(ce(o, y, reduction="none"), t[:, 0]) / len(o),
    "clamped": lambda o, y, t, w: ce(o, y).clamp(max=1e6),
    "a term for some shards": lambda o, y, t, w: ce(o, y) + (o[y > 1].sum() / len(o) if (y > 1).any() else 0),
    "zero for some shards": lambda o, y, t, w: errors(o, t)[y > 1].sum() / len(o) if (y > 1).any() else o.sum() * 0,
    "the weights alone": lambda o, y, t, w: F.mse_loss(w @ w.T, torch.eye(len(w)).to(w), reduction="sum"),
}

#: No weights make these one device's. With each is the kind of flaw.
FLAWED = {
    "root": ("curved", lambda o, y, t, w: errors(o, t).mean().sqrt()),
    "log": ("curved", lambda o, y, t, w: ce(o, y) + 10 * F.mse_loss(o, t).log10()),
    "norm": ("curved", lambda o, y, t, w: (o - t).norm()),
    "maximum": ("curved", lambda o, y, t, w: ce(o, y) + errors(o, t).max()),
    "Dice": ("curved", lambda o, y, t, w: 1 - 2 * (o.sigmoid() * t).sum() / (o.sigmoid().sum() + t.sum() + 9)),
    "Dice by class": ("curved", lambda o, y, t, w: 1 - ((o.sigmoid() * t).sum(0) / (o.sigmoid().sum(0) + 1)).mean()),
    "matched moments": ("curved", lambda o, y, t, w: F.mse_loss(o.mean(0), t.mean(0))),
    "scaled sum": ("scaled", lambda o, y, t, w: 0.05 * ce(o, y, reduction="sum")),
    "sum over a constant": ("scaled", lambda o, y, t, w: ce(o, y, reduction="sum") / 10),
    "weighted sum": ("scaled", lambda o, y, t, w: (errors(o, t) * t.abs()).sum()),
    "a VAE's two sums": ("scaled", lambda o, y, t, w: F.mse_loss(o, t, reduction="sum") - 0.1 * (o - o.exp()).sum()),
    "sum of a loop": ("scaled", lambda o, y, t, w: sum(own_means(o, y, t))),
    "counts by column": ("columns", lambda o, y, t, w: ((errors(o, t) * t.abs()).sum(0) / t.abs().sum(0)).mean()),
    "a term for some shards": ("unmatched", lambda o, y, t, w: o[t > 0].mean() + (ce(o, y) if y[0] else 0)),
}

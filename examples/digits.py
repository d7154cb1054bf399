"""Train a CNN on scikit-learn's handwritten digits, on two GPUs if there are two, and otherwise on two CPU devices."""

import argparse

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy

from lightning_dpx import DPXStrategy


def digits():
    """1,797 images of 8 × 8 pixels, as training, validation and test sets."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    dataset = TensorDataset(images, torch.tensor(data.target))
    return random_split(dataset, [1257, 180, 360], torch.Generator().manual_seed(0))


def two_devices():
    """Trainer options for two GPUs if there are two, and otherwise for two CPU devices."""
    return {"accelerator": "cuda" if torch.cuda.device_count() > 1 else "cpu", "devices": 2}


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * 4 * 4, 10)),
        )
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("test_accuracy" if self.trainer.testing else "val_accuracy", self.accuracy, prog_bar=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", default="auto", choices=["auto", "dp", "ddp"])
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    pl.seed_everything(0)
    train, validation, test = digits()
    strategy = DPXStrategy(mode=args.mode)
    trainer = pl.Trainer(
        **two_devices(), strategy=strategy, max_epochs=args.epochs, sync_batchnorm=True, log_every_n_steps=10
    )
    model = Classifier()
    trainer.fit(model, DataLoader(train, batch_size=32, shuffle=True), DataLoader(validation, batch_size=90))
    trainer.test(model, DataLoader(test, batch_size=90))

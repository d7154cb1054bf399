"""Two devices are no faster than one, because the time goes into reading data.

The first run's verdict is `input`, and the second follows its advice.
"""

import time

import lightning.pytorch as pl
from digits import Classifier, digits, two_devices
from torch.utils.data import DataLoader, Dataset

from lightning_dpx import DPXStrategy


class OnSlowDisk(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        time.sleep(0.001)
        return self.dataset[index]


if __name__ == "__main__":
    for workers in (0, 4):
        loader = DataLoader(OnSlowDisk(digits()[0]), 32, num_workers=workers, persistent_workers=workers > 0)
        trainer = pl.Trainer(**two_devices(), strategy=DPXStrategy(), max_epochs=4, log_every_n_steps=10)
        trainer.fit(Classifier(), loader)

"""A script for real launchers: `job.py SCENARIO MODE [NODES]`. Each process saves its weights, or notes its pid."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from harness import Net, On, samples
from lightning.pytorch.callbacks import OnExceptionCheckpoint

scenario, mode, nodes = sys.argv[1], sys.argv[2], int(sys.argv[3]) if len(sys.argv) > 3 else 1


class Fated(Net):
    def training_step(self, batch, batch_idx):
        if self.global_step == 8:
            Path(f"pid{self.global_rank}").write_text(str(os.getpid()))
            self.trainer.strategy.barrier()
            action, _, rank = scenario.partition(":")
            if self.global_rank == int(rank):
                Path("struck").write_text(str(time.time()))
                if action == "raise":
                    raise KeyError("planted")
                os.kill(os.getpid(), getattr(signal, action))
        return self.loss(batch)


class Noting(pl.Callback):
    def on_exception(self, trainer, pl_module, exception):
        Path(f"stopped{trainer.global_rank}").write_text(f"{type(exception).__name__} {trainer.global_step}")
        trainer.progress_bar_callback.train_progress_bar.close()  # Python 3.13.0 crashes if tqdm does so at exit


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it
    pl.seed_everything(0)
    module = Net() if scenario == "train" else Fated()
    options = {} if scenario == "train" else {"max_epochs": 10**6, "callbacks": [Noting(), OnExceptionCheckpoint(".")]}
    options.update(num_nodes=nodes)
    on = On(mode, 2 // nodes)
    trainer = on.trainer(**options)
    trainer.fit(module, on.loader(samples(), shuffle=True))
    torch.save(module.state_dict(), f"weights{trainer.global_rank}.pt")

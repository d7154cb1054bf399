"""Random streams that are the same on every rank, and ones that are a rank's own."""

import copy
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch.utils.data import get_worker_info


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index or 0]
    return torch.default_generator


def derived_seed(*parts: int) -> int:
    """A seed that follows from the state of torch's generator and `parts`, without drawing from it."""
    state = zlib.crc32(torch.default_generator.get_state().numpy().data)
    return int(np.random.SeedSequence([state, *parts]).generate_state(1)[0])


def save_state(generators: Sequence[torch.Generator]) -> dict[str, Any]:
    """The state of these generators, Python's and NumPy's, in types that `torch.load(weights_only=True)` takes."""
    numpy_state: Any = np.random.get_state(legacy=False)
    numpy_state["state"] = {key: np.asarray(value).tolist() for key, value in numpy_state["state"].items()}
    return {"torch": [g.get_state() for g in generators], "python": random.getstate(), "numpy": numpy_state}


def load_state(generators: Sequence[torch.Generator], saved: dict[str, Any]) -> None:
    for generator, state in zip(generators, saved["torch"]):
        if len(state) == len(generator.get_state()):  # otherwise it was saved on another kind of device
            generator.set_state(state.cpu())
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])


class _GPUStates:
    """A GPU's generator, and a second state for it."""

    def __init__(self, device: torch.device) -> None:
        self.generator = generator_of(device)
        # Any other way to change a generator's state makes cuDNN's recurrent layers rebuild their dropout state, for
        # which they wait for the device.
        self._graph_safe = hasattr(self.generator, "graphsafe_set_state")
        self.other: Any = self.generator.clone_state() if self._graph_safe else copy.copy(self.generator)

    def swap(self) -> None:
        if self._graph_safe:
            before = self.generator.graphsafe_get_state()
            self.generator.graphsafe_set_state(self.other)
            self.other = before
        else:
            state = self.generator.get_state()
            self.generator.set_state(self.other.get_state())
            self.other.set_state(state)

    def seed_other(self, seed: int) -> None:
        self.other.manual_seed(seed)
        self.generator.set_offset(self.generator.get_offset())  # so that cuDNN's dropout state follows from it too


class RNGStates:
    """Two sets of the global generators' states. A rank's own serves its data and its steps, so that noise and dropout
    differ by replica. The shared one serves everything else: samplers, hooks, and the optimizer's random probes."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self._gpu = _GPUStates(device) if device.type == "cuda" else None
        self._rank = rank
        self._in_own = False
        self.reseed()

    def reseed(self, epoch: int = 0) -> None:
        """Derive the rank's own stream from the shared one, so that a resumed run needs only the latter."""
        with self.using(own=False):
            seed = derived_seed(self._rank, epoch)
            state = torch.Generator().manual_seed(seed).get_state()
            self._other: Any = (state, random.Random(seed).getstate(), np.random.MT19937(seed))
            if self._gpu:
                self._gpu.seed_other(seed)

    def switch(self, own: bool) -> None:
        if own == self._in_own:
            return
        state, python, numpy = self._other
        self._other = (torch.default_generator.get_state(), random.getstate(), get_bit_generator())
        torch.default_generator.set_state(state)
        if self._gpu:
            self._gpu.swap()
        random.setstate(python)
        set_bit_generator(numpy)
        self._in_own = own

    @contextmanager
    def using(self, own: bool) -> Iterator[None]:
        before = self._in_own
        self.switch(own)
        try:
            yield
        finally:
            self.switch(before)

    def own_state(self) -> dict[str, Any]:
        with self.using(own=True):
            return save_state(self._generators)

    def load_own_state(self, saved: dict[str, Any]) -> None:
        with self.using(own=True):
            load_state(self._generators, saved)

    @property
    def _generators(self) -> list[torch.Generator]:
        return [torch.default_generator, *([self._gpu.generator] if self._gpu else [])]

    def shared_checksum(self) -> int:
        state = self._other[0] if self._in_own else torch.default_generator.get_state()
        gpu = self._gpu and (self._gpu.other if self._in_own else self._gpu.generator)
        return zlib.crc32(state.numpy().data) + (gpu.get_offset() + gpu.initial_seed() if gpu else 0)

    def realign(self, copy_from_first: Callable[[list[torch.Tensor]], None]) -> None:
        """Take over rank 0's shared stream, after something there has drawn from it alone."""
        with self.using(own=False):
            generators = self._generators
            states = [generator.get_state() for generator in generators]
            copy_from_first(states)
            for generator, state in zip(generators, states):
                generator.set_state(state)


class RankSeeder:
    """A `worker_init_fn` that keeps one rank's loader workers from repeating another's random augmentations."""

    def __init__(self, rank: int, then: Callable[[int], None] | None) -> None:
        self._rank, self._then = rank, then

    def __call__(self, worker: int) -> None:
        info = get_worker_info()
        assert info is not None
        # As in torch, a rank's workers count up from one base seed.
        seed = (int(np.random.SeedSequence([info.seed - worker, self._rank]).generate_state(1)[0]) >> 1) + worker
        object.__setattr__(info, "seed", seed)
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        if self._then is not None:
            self._then(worker)

"""Objects as bytes, for sending between processes."""

import io
import pickle
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor


class _Pickler(pickle.Pickler):
    """torch pickles a tensor slowly, with all of the storage that it is a view of, and for the GPU that it is on."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.is_cuda:
            return _on_own_gpu, (value.detach().cpu(), value.requires_grad)
        if type(value) is Tensor and value.layout == torch.strided and not (value.requires_grad or value.is_quantized):
            with suppress(TypeError, RuntimeError):  # on another device, or of a type that NumPy lacks
                return _from_array, (value.numpy(),)
        return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)


def pickled(value: Any) -> bytes:
    """A class that plain pickle cannot name, such as one defined in a function, travels by value."""
    try:
        _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, AttributeError):
        import cloudpickle

        by_value = type("_ByValue", (_Pickler, cloudpickle.Pickler), {})
        by_value(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def _on_own_gpu(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.to("cuda").requires_grad_(requires_grad)


def _from_array(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


#: A frame holds a message's length and as much of it as fits. Its size is fixed, so that ranks that disagree about
#: what comes next can still read each other.
FRAME_BYTES, LENGTH_BYTES = 768, 8


def framed(message: bytes, size: int = FRAME_BYTES) -> Tensor:
    frame, fitting = bytearray(size), memoryview(message)[: size - LENGTH_BYTES]
    frame[:LENGTH_BYTES] = len(message).to_bytes(LENGTH_BYTES, "little")
    frame[LENGTH_BYTES : LENGTH_BYTES + len(fitting)] = fitting
    return torch.frombuffer(frame, dtype=torch.uint8)


def needed_bytes(frame: np.ndarray) -> int:
    """The size of a frame that would hold this one's message whole."""
    return LENGTH_BYTES + int.from_bytes(frame[:LENGTH_BYTES].tobytes(), "little")


def unframed(frame: np.ndarray) -> Any:
    return pickle.loads(frame[LENGTH_BYTES:].data)

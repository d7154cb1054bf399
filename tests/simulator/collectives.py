"""Collectives on CUDA tensors: a stand-in for NCCL, and gloo's way through host memory. Real gloo carries the bytes."""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from simulator import log
from simulator.kernels import cuda_tensors
from simulator.runtime import library, on_host

BACKEND = "simulated_nccl"


class NCCL(dist.ProcessGroup):
    """Takes CUDA tensors only, and works on a stream of its own that waits for the caller's."""

    supports_splitting = False
    _device_types = (torch.device("cuda"),)
    #: How long each collective keeps that stream busy.
    seconds_per_call = 0.0

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._stream, self._calls = None, 0

    def getBackendName(self):
        return BACKEND

    def _get_backend(self, device):
        return self

    def _get_sequence_number_for_group(self):
        return self._calls

    def _set_group_name(self, name):
        self._name = name

    def _set_group_desc(self, description):
        pass

    @property
    def group_name(self):
        return self._name

    def _run(self, name, inputs, outputs, on_gloo):
        for tensor in (*inputs, *outputs):
            if not tensor.is_cuda:
                raise RuntimeError("No backend type associated with device type cpu")
            if not tensor.is_contiguous() or tensor.dtype == torch.int16:
                raise ValueError("NCCL takes only contiguous tensors, and no int16")
        device = inputs[0].device
        self._stream = self._stream or torch.cuda.Stream(device)
        assert self._stream.device == device, "a second NCCL communicator, on another GPU"
        self._stream.wait_stream(torch.cuda.current_stream(device))
        self._calls += 1
        log.counts[f"nccl {name}"] += 1
        with torch.cuda.stream(self._stream), torch.inference_mode(False):
            for tensors, writes in ((inputs, False), (outputs, True)):
                for tensor in tensors:
                    log.access(tensor, device.index, writes)
            on_gloo(list(map(on_host, inputs)), list(map(on_host, outputs))).wait()
            library.keep_busy(device.index, self.seconds_per_call)
            return Work(inputs, outputs)

    def allreduce(self, tensors, opts=None):
        opts = opts or dist.AllreduceOptions()
        return self._run("all_reduce", tensors, tensors, lambda _, outputs: self._gloo.allreduce(outputs, opts))

    def broadcast(self, tensors, opts):
        return self._run("broadcast", tensors, tensors, lambda _, outputs: self._gloo.broadcast(outputs, opts))

    def allgather(self, lists, tensors, opts=None):
        return self._run(
            "all_gather", tensors, lists[0], lambda inputs, outputs: self._gloo.allgather([outputs], inputs)
        )

    def all_gather_single(self, output, tensor, opts=None):
        return self.allgather([list(output.view(self.size(), *tensor.shape))], [tensor])

    _allgather_base = all_gather_single

    def alltoall(self, outputs, tensors, opts=None):
        return self._run("all_to_all", tensors, outputs, lambda inputs, outputs: self._gloo.alltoall(outputs, inputs))

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device="cuda")])
        self._stream.synchronize()
        return work


class Work(dist.Work):
    """As torch's WorkNCCL: it holds the tensors, and `wait` blocks the current stream and not the host."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self._tensors, self._device = (inputs, outputs), inputs[0].device
        self._end = torch.cuda.current_stream(self._device).record_event()
        self._future = torch.futures.Future(devices=[self._device])
        self._future.set_result(outputs)

    def wait(self, timeout=None):
        torch.cuda.current_stream(self._device).wait_event(self._end)
        return True

    def get_future(self):
        return self._future


def _through_host(name):
    """Gloo copies CUDA tensors to the host and back, and waits for the device to do so."""
    stock = getattr(dist.ProcessGroup, name)

    def collective(group, *args, **kwargs):
        log.counts[f"gloo {name}"] += 1
        if not (tensors := cuda_tensors(args)):
            return stock(group, *args, **kwargs)
        torch.cuda.current_stream(tensors[0].device).synchronize()
        with torch.inference_mode(False):
            work = stock(group, *tree_map_only(torch.Tensor, on_host, args), **kwargs)
        work.wait()
        return work

    return collective


def register():
    dist.Backend.register_backend(BACKEND, NCCL, devices=["cuda"])
    dist.Backend.default_device_backend_map["cuda"] = BACKEND
    for name in ("allgather", "allreduce", "broadcast"):
        setattr(dist.ProcessGroup, name, _through_host(name))

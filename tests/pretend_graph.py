"""A CUDA graph on the pretend GPU: it records the operations of one update, and replays only those, on the same memory."""

import gc
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from pretend_gpu import on_gpu, tensors
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
READS_BY_THE_HOST = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
FROM_PYTHON_DATA = {"tensor", "as_tensor", "new_tensor"}
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}


class CaptureError(RuntimeError):
    """CUDA would refuse this while it records, or would freeze a value that should change."""


class OnlyOnTheGpu(TorchFunctionMode):
    """Refuses work and data on the host, which a graph does not repeat."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        result = function(*args, **kwargs or {})
        uses_host_memory = not all(map(on_gpu, tensors(args, kwargs, result)))
        if name in READS_BY_THE_HOST | FROM_PYTHON_DATA or uses_host_memory:
            raise CaptureError(f"{name} waits for the host")
        return result


def has_data_dependent_shape(operation, args):
    if operation in INDEXING:
        return any(index.dtype == torch.bool for index in tensors(args[1]))
    if operation is aten._linalg_check_errors.default:
        return True
    return torch.Tag.dynamic_output_shape in operation.tags


def aliases(value):
    """The same memory, whatever later happens to the tensors' shapes, and with no autograd history."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.new_empty(0).set_(tensor), value)


class PretendGraph(TorchDispatchMode):
    """Stands in for `torch.cuda.CUDAGraph`. Numbers that came from Python stay as they were when it recorded."""

    replays = 0  # of all graphs

    def __init__(self):
        super().__init__()
        self.operations = []
        self.is_ahead = False  # recording here also computes, which CUDA leaves to the first replay

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if has_data_dependent_shape(operation, args):
            raise CaptureError(f"{operation} waits for the host")
        inputs = aliases((args, kwargs or {}))
        result = operation(*args, **kwargs or {})
        only_reshapes = operation.is_view or torch.Tag.inplace_view in operation.tags
        if operation.namespace == "aten" and not only_reshapes:
            self.operations.append((operation, *inputs, aliases(tensors(result))))
        return result

    def replay(self):
        if self.is_ahead:
            self.is_ahead = False
            return
        PretendGraph.replays += 1
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for operation, args, kwargs, recorded_outputs in self.operations:
                outputs = tensors(operation(*args, **kwargs))
                for recorded, output in zip(recorded_outputs, outputs, strict=True):
                    if recorded.data_ptr() != output.data_ptr():
                        recorded.copy_(output)


def tensors_with_history():
    gc.collect()
    with torch._C.DisableTorchFunction():
        return [value for value in gc.get_objects() if type(value) is torch.Tensor and value.grad_fn is not None]


def pretend_cuda_graphs(monkeypatch):
    """Lets a script's own `CudaGraphed` run under `PretendGpu`."""
    earlier = {id(tensor): tensor for tensor in tensors_with_history()}  # left by other tests

    @contextmanager
    def capture(graph, stream=None):
        alive = [tensor.grad_fn for tensor in tensors_with_history() if id(tensor) not in earlier]
        if alive:  # its nodes belong to another stream
            raise CaptureError(f"an autograd graph is alive at capture: {alive[:3]}")
        with OnlyOnTheGpu(), graph:
            yield
        graph.is_ahead = True

    monkeypatch.setattr(PretendGraph, "replays", 0)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", PretendGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "Stream", Mock)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)

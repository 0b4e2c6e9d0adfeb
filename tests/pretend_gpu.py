"""A GPU that is only a mark on CPU memory, with CUDA's rules about mixing devices."""

from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
UNCHECKED = {"copy_", "_parse_to", "_has_compatible_shallow_copy_type", "__set__"}


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return torch.func.debug_unwrap(tensor).untyped_storage()  # within vmap, that of the whole batch


def on_gpu(tensor):
    return getattr(storage_of(tensor), "on_gpu", False)


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def marked(result, gpu):
    for tensor in tensors(result) if gpu else ():
        storage_of(tensor).on_gpu = True
    return result


class PretendGpu(TorchFunctionMode):
    """Raises where CUDA would: on mixed devices, and on numpy() of a tensor that is not on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if function == torch.Tensor.device.__get__:
            return CUDA if on_gpu(args[0]) else CPU
        if name in UNCHECKED:
            return function(*args, **kwargs)
        if name in ("to", "cpu"):
            return self.move(name, args[0], args[1:], kwargs)
        if name in ("numpy", "__array__") and on_gpu(args[0]):
            raise TypeError("cannot convert a GPU tensor to numpy")
        if kwargs.get("device") is not None:
            return marked(function(*args, **kwargs | {"device": CPU}), torch.device(kwargs["device"]).type == "cuda")
        inputs = tensors(args[0] if name == "__deepcopy__" else args, kwargs)
        if name in ("__getitem__", "__setitem__"):
            indices = tensors(args[1])
            inputs = [args[0], *filter(on_gpu, indices), *(tensors(args[2:]) if indices else ())]  # with slices alone, a copy
        gpu = any(map(on_gpu, inputs))
        if gpu and any(not on_gpu(tensor) and tensor.ndim for tensor in inputs):
            raise RuntimeError(f"{name} mixes tensors on the GPU and the CPU")
        return marked(function(*args, **kwargs), gpu)

    def move(self, name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype = (CPU, None) if name == "cpu" else torch._C._nn._parse_to(*args, **kwargs)[:2]
        if args and isinstance(args[0], torch.Tensor):
            device = CUDA if on_gpu(args[0]) else CPU
        gpu = on_gpu(tensor) if device is None else device.type == "cuda"
        return marked(tensor.to(dtype or tensor.dtype, copy=copy or gpu != on_gpu(tensor)), gpu)


def give_pretend_gpu(monkeypatch, script):
    """Makes the script choose the pretend GPU. Train it within `with PretendGpu()`."""
    group = torch._C._group_tensors_by_device_and_dtype  # for optimisers and clipping; in C++, it would see only the CPU

    def group_by_pretend_device(*arguments):
        groups = group(*arguments)
        return {(lists[0][0][0].device, dtype): lists for (_, dtype), lists in groups.items()}

    monkeypatch.setattr(torch._C, "_group_tensors_by_device_and_dtype", group_by_pretend_device)
    monkeypatch.setattr(script, "choose_device", lambda name: CUDA)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=10**10, name="GPU"))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.zeros(1))
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)

"""A torch device that computes on the CPU but keeps a GPU's rules.

Its tensors cannot meet CPU tensors in one operation, nor become numpy arrays. Unlike torch's fake
tensors they hold values, so code that branches on its data runs to the end. Registering a device
cannot be undone, so this is imported only in a process of its own.

It stands in for CUDA's graphs too: a capture refuses all traffic with the host, and a replay runs
the recorded operations on the same memory, with no Python between them.
"""

import threading
from contextlib import nullcontext
from unittest.mock import Mock

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated:0")
aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
capture = threading.local()


class SimulatedTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.values_ = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def tolist(self):
        refuse_in_a_capture("tolist")
        return self.values_.tolist()

    def __repr__(self):
        return f"simulated {self.values_!r}"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        # A GPU takes copies, lone numbers and index lists from the CPU, and nothing else.
        leaves, shape = pytree.tree_flatten((args, kwargs))
        operands = [args[0], *args[2:]] if operation in INDEXING else leaves
        if operation is not aten.copy_.default and any(map(is_on_the_host, operands)):
            raise RuntimeError(f"{operation} got tensors on both the CPU and the GPU")
        leaves_device = kwargs.get("device") == torch.device("cpu")
        if leaves_device or any(map(is_on_the_host, leaves)):
            refuse_in_a_capture(operation)
        if {torch.Tag.data_dependent_output} & {
            *operation.tags
        } or operation is aten.nonzero.default:
            refuse_in_a_capture(operation)
        unwrapped = [getattr(leaf, "values_", leaf) for leaf in leaves]
        given = dict(zip(map(id, unwrapped), leaves, strict=True))
        args, kwargs = pytree.tree_unflatten(unwrapped, shape)
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        result = operation(*args, **kwargs)
        if leaves_device:
            return result
        if getattr(capture, "steps", None) is not None and not operation.is_view:
            capture.steps.append((operation, args, kwargs, result))

        def wrap(values):
            if id(values) not in given:
                return cls(values)
            if given[id(values)].shape != values.shape:  # An `out` argument was resized.
                given[id(values)].data = cls(values)
            return given[id(values)]

        if isinstance(result, torch.Tensor):
            return wrap(result)
        return pytree.tree_map_only(torch.Tensor, wrap, result)


@torch.library.impl("aten::empty.memory_format", "privateuseone")
def _empty(size, dtype=None, **_):
    return SimulatedTensor(torch.empty(size, dtype=dtype))


@torch.library.impl("aten::empty_strided", "privateuseone")
def _empty_strided(size, stride, dtype=None, **_):
    return SimulatedTensor(torch.empty_strided(size, stride, dtype=dtype))


@torch.library.impl("aten::_copy_from", "privateuseone")
def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=...)` goes round `__torch_dispatch__`."""
    refuse_in_a_capture("a copy")
    target.values_.copy_(source)
    return target


def is_on_the_host(value):
    return type(value) is torch.Tensor and value.ndim > 0


def refuse_in_a_capture(what):
    if getattr(capture, "steps", None) is not None:
        raise RuntimeError(f"{what} involves the host during a capture")


class Graph:
    def capture_begin(self, *_, **__):
        self.steps = capture.steps = []

    def capture_end(self):
        capture.steps = None

    def replay(self):
        for operation, args, kwargs, kept in self.steps:
            fresh = operation(*args, **kwargs)
            for old, new in zip(*map(pytree.tree_leaves, (kept, fresh)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


torch.cuda.CUDAGraph, torch.cuda.stream = Graph, nullcontext
torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.graph_pool_handle = Mock()

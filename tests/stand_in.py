"""A torch device named "far", for machines without a GPU. It computes on the CPU, but keeps CUDA's rules.

So its tensors have no `numpy()`, and do not mix with the CPU's. Importing this changes torch for the whole process.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("far")


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, payload):
        layout = payload.shape, payload.stride(), payload.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=payload.dtype, device="far:0")
        tensor.payload = payload
        return tensor

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operation.__name__.partition(".")[0]
        # The CPU's scalars and indices may join an operation, and anything may be copied.
        operands = args[:1] + args[2:] if name.strip("_") in ("index", "index_put", "index_put_impl") else args
        far = any(isinstance(a, Far) for a in tree_leaves(args))
        if far and name != "copy_" and any(type(a) is torch.Tensor and a.dim() for a in tree_leaves(operands)):
            raise RuntimeError(f"{operation} got tensors on two devices")
        if not far and str(kwargs.get("device", "cpu")) == "cpu":
            return operation(*args, **kwargs)
        if kwargs.get("device"):
            far, kwargs["device"] = kwargs["device"].type == "far", torch.device("cpu")
        result = operation(*tree_map(near, args), **kwargs)
        if name.endswith("_"):
            return args[0]
        return tree_map(lambda a: Far(a) if far and isinstance(a, torch.Tensor) else a, result)

    def tolist(self):
        return self.payload.tolist()

    def _replace(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.payload = other.payload

    data = property(torch.Tensor.detach, _replace)


class Factories(TorchDispatchMode):
    """Within this, `device="far"` works."""

    __torch_dispatch__ = Far.__torch_dispatch__


def near(value):
    return value.payload if isinstance(value, Far) else value


# Tensors that torch makes from Python lists bypass the mode.
library = torch.library.Library("aten", "IMPL", "PrivateUse1")
library.impl("empty_strided", lambda size, stride, dtype, **_: Far(torch.empty_strided(size, stride, dtype=dtype)))
library.impl("_copy_from", lambda source, target, *_: (near(target).copy_(near(source)), target)[1])

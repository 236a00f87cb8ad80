"""A second device on a machine that has none, to find what a GPU would refuse or wait for.

Its tensors are ordinary ones whose storage carries a mark, so autograd and saving work as usual.
Backward passes are not checked, and it says nothing of kernels or speed.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEVICE = torch.device("cpu", 1)

_WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
_WAITS |= {"nonzero", "unique", "unique_consecutive", "masked_select", "bincount"}
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}
_MOVES = {"to", "cpu", "type_as"}


def is_there(tensor):
    return vars(tensor.untyped_storage()).get("is_there", False)


def _marked(tensor):
    vars(tensor.untyped_storage())["is_there"] = True
    return tensor


def _tensors(*trees):
    """Torch's own walk through arguments would take most of these tests' time."""
    found = []
    for tree in trees:
        if isinstance(tree, Tensor):
            found.append(tree)
        elif isinstance(tree, tuple | list | dict):
            found += _tensors(*tree.values() if isinstance(tree, dict) else tree)
    return found


def _names_it(value):
    return isinstance(value, str | torch.device) and str(value) == str(DEVICE)


class SecondDevice(TorchFunctionMode):
    """Within it `DEVICE` is a device of its own. `waits` counts values read back from there."""

    waits = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.__name__
        if name == "__get__":
            return self._attribute(func, *args)
        if name in _MOVES:
            return self._move(func, args, kwargs)
        is_read = any(map(is_there, _tensors(args, kwargs)))
        if is_read:
            self._check(name, args, kwargs)
        result = func(*args, **kwargs)
        goes_there = _names_it(kwargs["device"]) if kwargs.get("device") else is_read
        if not goes_there or name in _MAY_MIX:
            return result
        if name == "as_tensor" and not is_read:
            result = result.clone()
        for tensor in _tensors(result):
            _marked(tensor)
        return result

    def _attribute(self, getter, tensor):
        value = getter(tensor)
        if not is_there(tensor):
            return value
        if isinstance(value, Tensor):  # such as its gradient
            return _marked(value)
        return {"device": DEVICE, "is_cpu": False}.get(getter.__self__.__name__, value)

    def _move(self, func, args, kwargs):
        tensor, *rest = (*args, *kwargs.values())
        goes_there = is_there(tensor) and func.__name__ != "cpu"
        for place in rest:
            if isinstance(place, Tensor | str | torch.device):
                goes_there = is_there(place) if isinstance(place, Tensor) else _names_it(place)
        result = func(*args, **kwargs)
        if goes_there != is_there(tensor):
            self.waits += not goes_there
            result = result.clone()
        return _marked(result) if goes_there else result

    def _check(self, name, args, kwargs):
        if name in ("numpy", "__array__"):
            raise TypeError("a tensor on a device cannot become an array")
        self.waits += name in _WAITS
        if name in ("__getitem__", "__setitem__"):  # an index may stay on the host
            indices = _tensors(args[1])
            self.waits += any(is_there(index) and index.dtype == torch.bool for index in indices)
            args = (args[0], *args[2:]) if indices else ()
        on_host = [tensor for tensor in _tensors(args, kwargs) if not is_there(tensor)]
        if name not in _MAY_MIX and any(tensor.ndim and tensor.numel() for tensor in on_host):
            raise RuntimeError(f"{name} was given tensors on two devices")

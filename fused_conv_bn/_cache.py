"""Remembers a result for each signature of a call: all that checks, gate and planner look at."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fused_conv_bn import _checks
from fused_conv_bn._call import Call

Result = TypeVar("Result")
LIMIT = 4096

# Compares tensors' types, sizes, strides, dtypes, devices and flags in C++, ten times as fast as
# reading them here. It is private to PyTorch, so nothing but speed depends on it.
_TensorGuards = getattr(torch._C._dynamo.guards, "TensorGuards", None)


class SignatureCache(Generic[Result]):
    def __init__(self, compute: Callable[[Call], Result]) -> None:
        self._compute = compute
        self.results: dict[Hashable, Result] = {}
        self._latest: dict[Hashable, tuple[Any, Result]] = {}  # For each outline, with its guards.

    def get(self, call: Call, settings: Hashable) -> Result:
        """``settings`` is whatever else the result depends on."""
        tensors = [t for t in (*call[:7], call.residual, call.num_batches_tracked) if t is not None]
        if type(call.scale) is not float and isinstance(call.scale, Tensor):
            tensors.append(call.scale)
        try:
            outline = _outline(call, settings)
            latest = self._latest.get(outline)
            if latest is not None and latest[0].check(*tensors):
                return latest[1]
            signature = (outline, *map(_tensor_signature, tensors))
        except (AttributeError, IndexError, TypeError, RuntimeError):
            return self._compute(call)  # A bad argument, or a tensor with no strides.

        result = self.results.get(signature)
        if result is None:
            if len(self.results) >= LIMIT:
                self.results.clear()
                self._latest.clear()
            result = self.results[signature] = self._compute(call)
        if _TensorGuards is not None and all(type(t) in _checks.PLAIN_TYPES for t in tensors):
            guards = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._latest[outline] = guards, result
        return result


def _tensor_signature(t: Tensor) -> Hashable:
    return t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg()


def _size_signature(size: Any) -> Any:
    """With the entries' types, since 1.0 and True equal 1 and PyTorch refuses them."""
    return (*size, type(size[0]), type(size[-1])) if isinstance(size, (tuple, list)) else size


def _outline(call: Call, settings: Hashable) -> Hashable:
    """The signature but for the tensors, and enough of those to tell a network's layers apart."""
    return (
        *map(type, call),
        call.input.shape,
        None if call.weight is None else call.weight.shape,
        _size_signature(call.stride),
        _size_signature(call.padding),
        _size_signature(call.dilation),
        call.groups,
        call.training,
        call.residual_after_activation,
        call.activation.name,
        torch.is_grad_enabled(),
        torch._C._is_any_autocast_enabled() and _checks.autocast_dtype(call.input.device.type),
        torch._C._get_cudnn_enabled(),
        settings,
    )

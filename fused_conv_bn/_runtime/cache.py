"""Remembers a result for each signature: all that checks, gate and planner look at."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fused_conv_bn import _checks
from fused_conv_bn._layout import Layout, is_dense
from fused_conv_bn._torch_compat import (
    TensorGuards,
    is_any_autocast_enabled,
    is_cudnn_enabled,
    is_recomputing,
)

Result = TypeVar("Result")
LIMIT = 8192  # The layers in all of one cache's results.


class SignatureCache(Generic[Result]):
    def __init__(self, layers: int = 1, is_exact: bool = False) -> None:
        """Each result is for so many layers. An exact cache never answers for other strides."""
        self._layers, self._is_exact = layers, is_exact
        self.results: dict[Hashable, Result] = {}
        self._latest: dict[Hashable, tuple[Any, Result]] = {}  # For each outline, with its guards.
        # Comparing takes less time than hashing.
        self._last: tuple[Hashable, tuple[Any, Result] | None] = None, None

    def get(
        self,
        outline: Hashable,
        tensors: Sequence[Tensor],
        compute: Callable[..., Result],
        *arguments: Any,
    ) -> Result:
        """``outline`` is the signature but for the tensors, and enough of those to tell apart the
        calls that take turns.
        """
        try:
            known, latest = self._last
            if known != outline or latest is None:
                latest = self._latest.get(outline)
                self._last = outline, latest
            if latest is not None and latest[0].check(*tensors):
                return latest[1]
            signature = (outline, *map(_tensor_signature, tensors))
        except (AttributeError, TypeError, RuntimeError, ValueError):
            return compute(*arguments)  # A bad argument, or a tensor with no strides.

        result = self.results.get(signature)
        if result is None and not self._is_exact and is_recomputing():
            # Offloading may have made its inputs contiguous, but it must save what forward saved.
            # The caller gives each tensor the strides that the result was made for.
            for known, earlier in list(self.results.items()):
                if _differs_in_format(known, signature):
                    return earlier
        if result is None:
            self._last = None, None
            if len(self.results) >= max(LIMIT // self._layers, 4):
                self.results.clear()
                self._latest.clear()
            result = self.results[signature] = compute(*arguments)
        if TensorGuards is not None and all(type(t) in _checks.PLAIN_TYPES for t in tensors):
            guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            latest = self._latest[outline] = guards, result
            self._last = outline, latest
        return result


def _differs_in_format(known: Any, signature: Any) -> bool:
    """And in nothing else."""
    return known[0] == signature[0] and all(
        a == b or (len(a[0]) > 1 and (a[0], a[2:]) == (b[0], b[2:]) and is_dense(Layout(*a[:3])))
        for a, b in zip(known[1:], signature[1:], strict=True)
    )


def _tensor_signature(t: Tensor) -> Hashable:
    return t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg(), t.is_inference()


def modes(input: Tensor) -> Hashable:
    """PyTorch's, as far as a plan depends on them."""
    autocast = None
    if is_any_autocast_enabled():  # `device.type` takes ten times as long as `is_cuda`.
        autocast = _checks.autocast_dtype("cuda" if input.is_cuda else input.device.type)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, is_cudnn_enabled()

"""Fuses the layers of an existing model.

``_tracer`` records a module's forward, and the guards of that record. ``_matching`` finds the
chains in it, and ``_codegen`` writes a new forward that checks the guards and runs ``_regions``,
or ``_layer`` for a chain alone. ``_blocks`` picks among such forwards, and ``_binding`` attaches
the result to the module.
"""

import warnings
from typing import TypeVar

from torch import nn

from fused_conv_bn._runtime import profiling
from fused_conv_bn.fusion import _binding, _blocks, _report
from fused_conv_bn.modules import _ConvBatchNorm

__all__ = ["fuse", "report", "unfuse"]

_Model = TypeVar("_Model", bound=nn.Module)


def fuse(model: _Model) -> _Model:
    """Runs each BatchNorm as one layer with the convolution, scale, add and activation around it.

    It works in place and returns the model, whose classes, parameters and ``state_dict`` stay as
    they were. What cannot be proven safe is left alone, and :func:`report` says why. If that is
    everything, it warns.

    Example:
        >>> import torch
        >>> model = fuse(nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()))
        >>> model(torch.randn(8, 3, 32, 32)).shape
        torch.Size([8, 16, 30, 30])
    """
    _fuse(_checked(model))
    if not any(map(_is_fused, model.modules())):
        warnings.warn(
            f"fuse() found nothing to fuse in this {type(model).__name__}. "
            "print(fused_conv_bn.report(model)) says why.",
            stacklevel=2,
        )
    return model


def _is_fused(module: nn.Module) -> bool:
    return bool(_binding.fused_methods(module)) or isinstance(module, _ConvBatchNorm)


def _fuse(model: nn.Module) -> None:
    modules = list(model.modules())
    modes = {module.training for module in modules}
    for module in modules:
        _binding.mark_unfused(module, False)
    for module in reversed(_blocks.holding_layers(modules)):
        _blocks.fuse_block(module, modes)
    profiling.name_modules(model)


def unfuse(model: _Model) -> _Model:
    """Undoes :func:`fuse`, for a model or some of its blocks, in place. Returns its argument."""
    for module in _checked(model).modules():
        # A parent may call the blocks directly, as in a ModuleList. Other modules, such as an
        # activation, may be shared with the rest of the model.
        _binding.mark_unfused(module, module is model or bool(_binding.fused_methods(module)))
        _binding.unbind(module)
    return model


def report(model: nn.Module) -> _report.Report:
    """A printable table of what is fused in the model's present state, what is not, and why.

    Example:
        >>> model = fuse(nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()))
        >>> print(report(model))  # doctest: +ELLIPSIS
        block    BatchNorm  fused               skipped, and why
        -------  ---------  ------------------  ----------------
        (model)  1          conv + norm + relu
        <BLANKLINE>
        1 of 1 BatchNorms are fused, 1 with their convolution.
        ...
    """
    return _report.make_report(_checked(model))


def _checked(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {type(model).__name__}")
    return model

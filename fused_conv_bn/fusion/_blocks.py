"""A fused block: a module whose forward is the first of its traces whose guards hold."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from fused_conv_bn import _planning
from fused_conv_bn.fusion import (
    _binding,
    _codegen,
    _excitations,
    _frozen,
    _known,
    _matching,
    _tracing,
)
from fused_conv_bn.fusion._guards import MISS

# A block that has needed more, perhaps for a number that changes each step, is not traced again.
VARIANT_LIMIT = 8
# An older torch.compile cannot trace every guard, and would not reach the kernels anyway.
_COMPILER_TAKES_GUARDS = torch.__version__ >= "2.8"


@dataclass
class Analysis:
    trace: _tracing.Trace
    matches: list[_matching.Match]
    training: bool

    @property
    def is_worthwhile(self) -> bool:
        chains = [match.chain for match in self.matches]
        excitations = _excitations.find(self.trace.nodes, chains)
        return any(each.spans_children for each in chains) or any(
            each.spans_children for each in excitations
        )

    def variant(self) -> _codegen.Variant:
        guards = self.trace.guards
        if self.trace.read_mode:  # Tells the two modes' variants apart at the first check.
            guards.forbid_first(f"module.training != {self.training}")
        return _codegen.generate(guards, self.trace.nodes, self.matches)


def is_norm(module: nn.Module) -> bool:
    frozen = all(name in module._buffers for name in _known.NORM_TENSORS)
    return frozen or isinstance(module, (*_known.NORM_CLASSES, nn.LazyBatchNorm2d))


def analyze(
    module: nn.Module,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    training: bool | None = None,
) -> Analysis:
    """Without ``args``, for a tensor in each parameter that has no default."""
    if args is None:
        args = [torch.empty(0, device="cpu")] * _required_arguments(module)
    trace = _tracing.trace(module, args, kwargs or {}, training)
    trace.nodes = _frozen.collapse(trace.nodes)
    mode = module.training if training is None else training
    return Analysis(trace, _matching.match(trace.nodes), mode)


def _required_arguments(module: nn.Module) -> int:
    forward = inspect.getattr_static(type(module), "forward")
    if not inspect.isfunction(forward):
        return 1
    return max(forward.__code__.co_argcount - len(forward.__defaults__ or ()) - 1, 1)


def fuse_block(module: nn.Module) -> None:
    """Traces now, and in both modes, since nothing can be traced once torch.compile is tracing."""
    if _binding.obstacle(module) or not any(map(is_norm, module.modules())):
        return
    analyses = [analyze(module)]
    if analyses[0].trace.read_mode:
        modes = {child.training for child in module.modules()}
        analyses += [analyze(module, training=mode) for mode in (True, False) if modes != {mode}]
    if any(analysis.is_worthwhile for analysis in analyses):
        _binding.bind(module, _forward, [analysis.variant() for analysis in analyses])


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _forward(owner: _binding.Owner, /, *args: Any, **kwargs: Any) -> Any:
    module, variants = owner.module(), owner.state
    compiling = torch.compiler.is_compiling()
    if compiling:
        plain = _planning.is_exporting() or not _COMPILER_TAKES_GUARDS
    else:
        plain = _planning._tracing_state() is not None
    if not plain and not has_global_hooks():
        for variant in variants:
            output = variant(module, args, kwargs)
            if output is not MISS:
                return output
        if not compiling and len(variants) < VARIANT_LIMIT and _can_trace(*args, *kwargs.values()):
            variant = analyze(module, args, kwargs).variant()
            variants.insert(0, variant)
            output = variant(module, args, kwargs)
            if output is not MISS:
                return output
    return type(module).forward(module, *args, **kwargs)


def _can_trace(*arguments: Any) -> bool:
    """Not for tensor subclasses or torch.fx's proxies, which expect to see every operation."""
    return all(type(argument) in _tracing.ARGUMENT_TYPES for argument in arguments)


def has_given_up(module: nn.Module) -> bool:
    """Whether a state that the block has not met yet would run unfused."""
    return len(vars(module)["forward"].args[0].state) >= VARIANT_LIMIT

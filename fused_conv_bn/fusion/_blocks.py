"""A fused block: a module whose forward is the first of its traces whose guards hold."""

from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import nn

from fused_conv_bn import _module_state
from fused_conv_bn._runtime import gate
from fused_conv_bn._torch_compat import (
    COMPILER_REACHES_KERNELS,
    has_global_hooks,
    is_exporting,
    jit_tracing_state,
)
from fused_conv_bn.fusion import (
    _binding,
    _codegen,
    _frozen,
    _known,
    _matching,
    _ordering,
    _splicing,
    _swish,
)
from fused_conv_bn.fusion._regions import finding
from fused_conv_bn.fusion._tracer import resuming, tracing
from fused_conv_bn.fusion._tracer.branching import Scope
from fused_conv_bn.fusion._tracer.guards import MISS, find_in
from fused_conv_bn.fusion._tracer.nodes import find_users

# A block that has needed more, perhaps for a number that changes each step, is not traced again.
VARIANT_LIMIT = 12
# The last two, one for each mode, are for any size, so that ever new sizes lose little.
_NARROW_LIMIT = VARIANT_LIMIT - 2
LAZY_NORMS = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)


class _Part:
    """A trace, and the chains in it."""

    def __init__(self, trace: tracing.Trace) -> None:
        self.trace = trace
        trace.nodes = _ordering.sizes_first(_swish.collapse(_frozen.collapse(trace.nodes)))
        self.matches = _matching.match(trace.nodes, trace.guards)
        early = trace.nodes  # What follows unseen code belongs to a stretch.
        if trace.first_unseen in early:
            early = early[: early.index(trace.first_unseen) + 1]
        chains = [match.chain for match in self.matches]
        self.regions = finding.find(early, chains, find_users(trace.nodes))


class Analysis:
    """A forward's trace, and that of each stretch behind its unseen code."""

    def __init__(
        self, trace: tracing.Trace, training: bool, traced_mode: bool | None, scope: Scope
    ) -> None:
        self.trace, self._training, self._scope = trace, training, scope
        self._stretches = resuming.find(trace, traced_mode)
        self._parts = [_Part(each) for each in (trace, *(s.trace for s in self._stretches))]
        self.matches = [match for part in self._parts for match in part.matches]
        self.regions = [found for part in self._parts for found in part.regions]
        self.read_mode = any(part.trace.read_mode for part in self._parts)
        self.is_worthwhile = any(found.spans_children for found in self.regions)

    def variant(self) -> _codegen.Variant:
        (main, *others), guards = self._parts, self.trace.guards
        if self.read_mode:  # Tells the two modes' variants apart at the first check.
            guards.forbid_first(f"module.training != {self._training}")
        if self._scope is Scope.COMPILED:
            guards.forbid_first(f"not {guards.name(torch.compiler.is_compiling)}()")
        fused = [
            (stretch, _codegen.generate(part.trace.guards, part.trace.nodes, part.regions))
            for stretch, part in zip(self._stretches, others, strict=True)
            if part.regions
        ]
        nodes = _splicing.spliced(self.trace.nodes, fused) if main.regions or fused else []
        return _codegen.generate(guards, nodes, main.regions)


def is_norm(module: nn.Module) -> bool:
    frozen = all(name in module._buffers for name in _module_state.TENSORS)
    return frozen or isinstance(module, (*_known.NORM_CLASSES, *LAZY_NORMS))


def _is_layer(module: nn.Module) -> bool:
    return is_norm(module) or isinstance(module, _known.CONVOLUTION_CLASSES)


def holding_layers(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Those of a model's modules that contain a BatchNorm or a convolution, in their order, and
    those that are one and may do more.
    """
    parents: dict[int, list[nn.Module]] = {id(module): [] for module in modules}
    for module in modules:
        for child in module.children():
            parents[id(child)].append(module)
    found, pending = set(), list(filter(_is_layer, modules))
    while pending:
        module = pending.pop()
        if id(module) not in found:
            found.add(id(module))
            pending += parents[id(module)]
    return [
        module
        for module in modules
        if id(module) in found and type(module) not in _known.CONVOLUTION_CLASSES
    ]


def entry_points(module: nn.Module) -> list[str]:
    """``forward``, and the public methods that may call a child, as ``forward_features`` does."""
    own = [kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.")]
    names = dict.fromkeys(name for kind in own for name in vars(kind) if name[0] != "_")
    return ["forward", *(n for n in names if n != "forward" and _may_call_child(module, n))]


def _may_call_child(module: nn.Module, name: str) -> bool:
    function = find_in(type(module).__mro__, name)
    if not isinstance(function, FunctionType) or function.__code__.co_argcount < 2:
        return False
    return not module._modules.keys().isdisjoint(function.__code__.co_names)


def analyze(
    module: nn.Module,
    method: str,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    training: bool | None = None,
    scope: Scope = Scope.GUESSED_SIZES,
) -> Analysis:
    """Without ``args``, for a typical batch in each parameter that has no default."""
    if args is None:
        args = [_typical_batch(module)] * _required_arguments(find_in(type(module).__mro__, method))
    trace = tracing.trace(module, method, args, kwargs or {}, training, scope)
    return Analysis(trace, module.training if training is None else training, training, scope)


def _typical_batch(module: nn.Module) -> torch.Tensor:
    kinds = _known.CONVOLUTION_CLASSES
    first = next((vars(each) for each in module.modules() if isinstance(each, kinds)), {})
    channels, kernel = first.get("in_channels"), first.get("kernel_size")
    image = (16, 224, 224)[-len(kernel) :] if type(kernel) is tuple else (224, 224)
    return torch.empty(
        2, channels if type(channels) is int and channels > 0 else 3, *image, device="meta"
    )


def _required_arguments(function: Any) -> int:
    if not isinstance(function, FunctionType):
        return 1
    return max(function.__code__.co_argcount - len(function.__defaults__ or ()) - 1, 1)


def fuse_block(module: nn.Module, modes: set[bool]) -> None:
    """Traces now, and in both modes, since nothing can be traced once torch.compile is tracing.

    ``modes`` are the ``training`` flags that occur in the model.
    """
    if type(module) in _known.NORM_CLASSES and _module_state.is_plain(module, type(module)):
        return  # Its forward holds nothing to fuse it with.
    state = {}
    for method in entry_points(module):
        # A wrapper may call ours.
        if method in _binding.fused_methods(module) or not _binding.obstacle(module, method):
            analyses = _in_each_mode(module, method, modes, Scope.GUESSED_SIZES)
            if any(analysis.trace.is_narrow for analysis in analyses):
                compiled = _in_each_mode(module, method, modes, Scope.COMPILED)
                analyses += [analysis for analysis in compiled if analysis.is_worthwhile]
            if any(analysis.is_worthwhile for analysis in analyses):
                state[method] = [analysis.variant() for analysis in analyses]
    if state:
        _binding.bind(module, _binding.with_own_code(_run, type(module)), state)
    else:
        _binding.unbind(module)


def _in_each_mode(module: nn.Module, method: str, modes: set[bool], scope: Scope) -> list[Analysis]:
    present = analyze(module, method, scope=scope)
    others = [mode for mode in (True, False) if present.read_mode and modes != {mode}]
    return [present, *(analyze(module, method, training=mode, scope=scope) for mode in others)]


def _run(module: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    variants = _binding.fused_methods(module).get(method)
    compiling = torch.compiler.is_compiling()
    if compiling:
        plain = is_exporting() or not COMPILER_REACHES_KERNELS
    else:
        plain = jit_tracing_state() is not None
    if gate.has_function_mode():  # Other ranks may have none, and send our messages.
        plain = plain or not any(isinstance(each, nn.SyncBatchNorm) for each in module.modules())
    if variants is not None and not plain and not has_global_hooks():
        output: Any = MISS
        for variant in variants:
            output = variant(module, args, kwargs)
            if output is not MISS:
                break
        if output is MISS and not compiling and _can_trace(variants, *args, *kwargs.values()):
            output = _trace_again(module, method, args, kwargs)(module, args, kwargs)
        if output is not MISS and output is not _codegen.PLAIN:
            return output
    return getattr(type(module), method)(module, *args, **kwargs)


def _can_trace(variants: list[_codegen.Variant], *arguments: Any) -> bool:
    """Not for tensor subclasses or torch.fx's proxies, which expect to see every operation."""
    has_room = len(variants) < VARIANT_LIMIT
    return has_room and all(type(argument) in tracing.ARGUMENT_TYPES for argument in arguments)


def _trace_again(
    module: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _codegen.Variant:
    variants = _binding.fused_methods(module)[method]
    scope = Scope.THESE_SIZES if len(variants) < _NARROW_LIMIT else Scope.ANY_CALL
    analysis = analyze(module, method, args, kwargs, scope=scope)
    variant = analysis.variant()
    # One that sees little has few guards, and would hide the others from their calls.
    comes_last = analysis.trace.is_makeshift or scope is Scope.ANY_CALL
    variants.insert(len(variants) if comes_last else 0, variant)
    return variant


def has_given_up(module: nn.Module, method: str) -> bool:
    """Whether a state that the block has not met yet would run unfused."""
    return len(_binding.fused_methods(module)[method]) >= VARIANT_LIMIT

"""Records a convolution or a BatchNorm as one node, with the guards that make it a plain one."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fused_conv_bn import _module_state
from fused_conv_bn._module_state import TENSORS, origin
from fused_conv_bn.fusion import _filters, _known
from fused_conv_bn.fusion._tracer.guards import Guards
from fused_conv_bn.fusion._tracer.nodes import Effect, Role, Untraceable
from fused_conv_bn.fusion._tracer.sizes import Sizes
from fused_conv_bn.fusion._tracer.stand_ins import Module, Value

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]
_STOCK = (Role.CONVOLUTION, Role.TRANSPOSED)


class Layers:
    def __init__(self, guards: Guards, sizes: Sizes, record: Callable[..., Value]) -> None:
        self._guards, self._sizes, self._record = guards, sizes, record

    def forward(self, function: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        """One of _known.LAYERS. Its module's tensors, mode and settings are read on each call.

        None for a convolution that is not plain, whose code may still lead to F.conv2d.
        """
        if kwargs or [type(arg) for arg in args] != [Module, Value]:
            raise Untraceable("is called with unusual arguments")
        module, source = args[0], origin(function)
        place, role = module.__subject__, _known.LAYERS[source]
        if role is Role.FROZEN_NORM:
            return self._frozen_norm(function, module, args[1])
        kinds: tuple[Any, ...] = (
            _known.NORM_CLASSES if role is Role.NORM else _known.CONVOLUTION_CLASSES
        )
        kind = next((kind for kind in kinds if isinstance(place.module, kind)), None)
        if kind is None or (role in _STOCK and function is not kind.forward):
            raise Untraceable("is that of another kind of layer")
        if obstacle := _module_state.forward_obstacle(place.module, kind):
            if role in _STOCK:
                return None
            raise Untraceable(obstacle)
        self._guards.methods(place, _module_state.HELPERS[kind])
        for name, stock in _module_state.FUNCTIONS[kind].items():
            self._guards.identical(f"{self._guards.name(F)}.{name}", stock)
        if source != _known.TIMM_NORM_ACT:
            return self._layer(function, args, role, place=place)
        output = self._layer(nn.BatchNorm2d.forward, args, role, place=place)
        return module.act(module.drop(output))

    def conv2d(self, args: _Arguments, kwargs: _Keywords) -> Value:
        input, *filter = _filters.operands(*args, **kwargs) or (None, None, None)
        tensors = (input, *filter[: 1 if filter[1] is None else 2])
        if not all(isinstance(each, Value) and not each.__subject__.foreign for each in tensors):
            return self._record(_filters.conv2d, args, kwargs)
        whole = self._record(_filters.Filter, tuple(filter), {}, effect=Effect.NONE)
        parts = whole.__subject__.inputs
        if self._sizes.is_pristine and all(part.role is Role.ATTRIBUTE for part in parts):
            for node in (*parts, whole.__subject__):
                node.comes_first = True
        role = Role.FUNCTIONAL_CONVOLUTION
        return self._layer(_filters.convolve, (input, whole), role, title="conv2d")

    def _frozen_norm(self, function: Any, module: Module, input: Value) -> Value:
        place, eps = module.__subject__, module.eps
        if type(eps) is not float or any(place.module._buffers.get(n) is None for n in TENSORS):
            raise Untraceable("is that of a frozen BatchNorm with unusual settings")
        for name in TENSORS:
            self._guards.forbid(f"{place.attributes}['_buffers'].get({name!r}) is None")
        return self._layer(function, (module, input), Role.FROZEN_NORM, place=place, setting=eps)

    def _layer(self, target: Any, args: _Arguments, role: Role, **facts: Any) -> Value:
        facts |= {"effect": Effect.NONE, "role": role, "known_type": Tensor}
        return self._record(target, args, {}, **facts)

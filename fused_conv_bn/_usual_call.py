"""Reads a ConvBatchNorm module's call through the binary's lookups, in a third of Python's time.

This serves the usual module: plain children of PyTorch's own classes, which pad with zeros and keep
running statistics. The module's ``forward`` remains the definition, and reads every other.
"""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fused_conv_bn import _activations, _module_state
from fused_conv_bn._call import Call
from fused_conv_bn._lookups import Lookups, Reader
from fused_conv_bn._runtime import dispatch
from fused_conv_bn._torch_compat import GLOBAL_HOOKS


def run(layer: Any, input: Tensor, residual: Tensor | None) -> Tensor | None:
    """Returns None, having done nothing, if the layer is unusual or is being traced."""
    if is_dynamo_compiling():
        return None
    activation, bn = layer.activation, layer._modules.get("bn")
    parsed, slopes = _activations.parse(activation), _activations.slopes_of(activation)
    kind: type = type(activation)
    read = _reader(layer._CONV, layer._NORM, kind, getattr(bn, "training", None) is True)
    found = read((layer, input, residual, activation, parsed, slopes))
    return None if found is None else dispatch.run_for(bn, tuple.__new__(Call, found[0]))


def _require_plain(lookups: Lookups, module: int, kind: type) -> None:
    add, constant = lookups.add, lookups.constant
    add("is", add("type", module), constant(kind))
    attributes = add("attribute", module, constant("__dict__"))
    methods = _module_state.CALL_METHODS | _module_state.FORWARDS[kind]
    for name, method in (methods | _module_state.HELPERS.get(kind, {})).items():
        add("lacks", attributes, constant(name))
        add("is", add("attribute", constant(kind), constant(name)), constant(method))
    for name, function in _module_state.FUNCTIONS[kind].items():
        add("is", add("item", constant(vars(F)), constant(name)), constant(function))
    add("is", add("attribute", module, constant("_compiled_call_impl")), constant(None))
    for name in _module_state.HOOKS:
        add("empty_item", attributes, constant(name))


@functools.cache
def _reader(conv_kind: type, norm_kind: type, activation_kind: type, training: bool) -> Reader:
    lookups = Lookups(6)
    add, constant = lookups.add, lookups.constant
    layer, input, residual, activation, parsed, slopes = range(6)

    def attribute(module: int, name: str) -> int:
        """From its dict, since getattr is slow on a class with a ``__getattr__``."""
        return add("item", add("attribute", module, constant("__dict__")), constant(name))

    def member(module: int, table: str, name: str, kind: type | None = None) -> int:
        found = add("item", attribute(module, table), constant(name))
        if kind:
            add("is", add("type", found), constant(kind))
        return found

    conv, bn = member(layer, "_modules", "conv"), member(layer, "_modules", "bn")
    _require_plain(lookups, conv, conv_kind)
    _require_plain(lookups, bn, norm_kind)
    if issubclass(activation_kind, nn.Module):
        _require_plain(lookups, activation, activation_kind)
    for home, name in GLOBAL_HOOKS:
        add("empty_item", constant(home), constant(name))
    add("equals", attribute(conv, "padding_mode"), constant("zeros"))
    add("is", attribute(bn, "training"), constant(training))
    add("is", attribute(bn, "track_running_stats"), constant(True))

    numbers = {
        "input": input,
        "weight": member(conv, "_parameters", "weight", nn.Parameter),
        "bias": member(conv, "_parameters", "bias"),
        "bn_weight": member(bn, "_parameters", "weight"),
        "bn_bias": member(bn, "_parameters", "bias"),
        **{name: member(bn, "_buffers", name, Tensor) for name in _module_state.STATISTICS},
        "eps": attribute(bn, "eps"),
        "scale": add("attribute", layer, constant("scaling_factor")),  # A subclass may compute it.
        "training": constant(training),
        "momentum": attribute(bn, "momentum"),
        **{name: attribute(conv, name) for name in ("stride", "padding", "dilation", "groups")},
        "activation": parsed,
        "residual": residual,
        "residual_after_activation": add("attribute", layer, constant("residual_after_activation")),
        "process_group": constant(None),
        "slopes": slopes,
    }
    if not training:
        numbers |= {"momentum": constant(0.0), "num_batches_tracked": constant(None)}
    defaults = {name: constant(value) for name, value in Call._field_defaults.items()}
    return lookups.reader(Call(**defaults | numbers))  # type: ignore[arg-type]

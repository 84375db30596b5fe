"""What a trace assumed, as lines of Python that check it before every call."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from fused_conv_bn._module_state import HOOKS
from fused_conv_bn.fusion._tracer.nodes import MAPPINGS, SEQUENCES, Node, Outside, Place


class MISS:
    """What generated code returns when a guard fails. No attribute has it as its value."""


def same(value: Any, constant: Any) -> bool:
    """Equality that tells 1 from 1.0, minds a dictionary's order, and never compares a tensor."""
    kind = type(constant)
    if type(value) is not kind:
        return False
    if kind in MAPPINGS:
        return same(list(value.items()), list(constant.items()))
    if kind in SEQUENCES:
        return len(value) == len(constant) and all(map(same, value, constant))
    return bool(value == constant)


def is_same_code(function: Any, traced: FunctionType) -> bool:
    """A GraphModule writes its forward anew at times, as torchvision's do at a change of mode."""
    if function is traced or torch.compiler.is_compiling() or type(function) is not FunctionType:
        return function is traced
    if function.__code__ != traced.__code__ or not same(function.__defaults__, traced.__defaults__):
        return False
    now, then = function.__globals__, traced.__globals__
    return now.keys() == then.keys() and all(now[name] is then[name] for name in then)


def find_in(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(kind)[name] for kind in classes if name in vars(kind)), MISS)


class Guards:
    """They name classes, functions and constants but no module, so a model's copies share them."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}  # In order, and each once.
        self.namespace: dict[str, Any] = {"MISS": MISS, "same": same}
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        """How generated code refers to an object."""
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if id(value) not in self._names:
            hint = getattr(value, "__name__", "")
            name = f"{hint if hint.isidentifier() else 'constant'}_{len(self._names)}"
            self._names[id(value)], self.namespace[name] = name, value
        return self._names[id(value)]

    def expression(self, value: Any, variable_of: Callable[[Node], str]) -> str:
        """The same for a node's argument."""

        def write(item: Any) -> str:
            return self.expression(item, variable_of)

        kind = type(value)
        if kind is Node:
            return variable_of(value)
        if kind is Place:
            return str(value.variable)
        if kind is Outside:
            return self.name(value.value)
        if kind is slice:
            return f"slice{write((value.start, value.stop, value.step))}"
        if kind in MAPPINGS:
            text = f"{{{', '.join(f'{write(key)}: {write(value[key])}' for key in value)}}}"
        elif kind in SEQUENCES:
            items = "".join(f"{write(item)}, " for item in value)
            text = f"[{items}]" if kind is list else f"({items})"
        else:
            return self.name(value)
        return text if kind in (dict, list, tuple) else f"{self.name(kind)}({text})"

    def call(
        self,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        variable_of: Callable[[Node], str],
    ) -> str:
        """The same for a call. A string is a method of the first argument."""
        arguments = [self.expression(value, variable_of) for value in args]
        if kwargs:
            arguments.append(f"**{self.expression(kwargs, variable_of)}")
        if isinstance(target, str):
            return f"{arguments[0]}.{target}({', '.join(arguments[1:])})"
        return f"{self.expression(target, variable_of)}({', '.join(arguments)})"

    def define(self, variable: str, expression: str) -> None:
        self.lines[f"{variable} = {expression}"] = None

    def attempt(self, variable: str, expression: str) -> None:
        """Where it raises, the plain forward must, after all that it does before."""
        self.lines[f"try: {variable} = {expression}\nexcept Exception: return MISS"] = None

    def forbid(self, condition: str) -> None:
        self.lines[f"if {condition}: return MISS"] = None

    def forbid_first(self, condition: str) -> None:
        self.lines = {f"if {condition}: return MISS": None, **self.lines}

    def identical(self, expression: str, value: Any) -> None:
        self.forbid(f"{expression} is not {self.name(value)}")

    def equal(self, expression: str, constant: Any) -> None:
        if constant is None or type(constant) is bool:
            self.identical(expression, constant)
        else:
            self.forbid(f"not same({expression}, {self.name(constant)})")

    def module(self, place: Place) -> None:
        self.identical(f"type({place.variable})", type(place.module))
        self.define(place.attributes, f"{place.variable}.__dict__")

    def methods(self, place: Place, functions: dict[str, Any]) -> None:
        """Neither the module nor its class has replaced these."""
        for name, function in functions.items():
            self.identical(f"{self.name(type(place.module))}.{name}", function)
        self.forbid(" or ".join(f"{name!r} in {place.attributes}" for name in functions))

    def hooks(self, place: Place, present: bool) -> None:
        any_hook = " or ".join(f"{place.attributes}[{name!r}]" for name in HOOKS)
        self.forbid(f"not ({any_hook})" if present else any_hook)

    def truncate(self, length: int) -> None:
        while len(self.lines) > length:
            self.lines.popitem()

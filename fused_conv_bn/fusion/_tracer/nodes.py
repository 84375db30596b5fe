"""What a trace is made of: operations in their order, and the modules that they belong to."""

import enum
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

_SCALARS = (
    *(type(None), type(...), bool, int, float, str),
    *(torch.dtype, torch.device, torch.memory_format),
)
SEQUENCES = (tuple, list, torch.Size)
MAPPINGS = (dict, OrderedDict)
_CONTAINERS = (*SEQUENCES, *MAPPINGS, slice)


class Untraceable(Exception):
    """Code whose effect a trace would miss. The message continues "its forward ..."."""


class Effect(enum.Enum):
    NONE = enum.auto()  # A fused layer may move past it.
    TENSORS = enum.auto()  # PyTorch's own: it may write into tensors or draw random numbers.
    ANY = enum.auto()  # Code that the trace did not see.


class Role(enum.Enum):
    INPUT = enum.auto()
    ATTRIBUTE = enum.auto()  # A module's tensor.
    LOOKUP = enum.auto()  # An attribute, an item or a global, read after unseen code.
    CONVOLUTION = enum.auto()
    SAME_CONVOLUTION = enum.auto()  # Padded as TensorFlow's "SAME".
    TRANSPOSED = enum.auto()
    FUNCTIONAL_CONVOLUTION = enum.auto()  # F.conv2d. Its second argument's node gives a Filter.
    WEIGHT_HOOKS = enum.auto()  # They give a module its pruned or normalised weight.
    NORM = enum.auto()
    FROZEN_NORM = enum.auto()
    STOCHASTIC_DEPTH = enum.auto()
    OTHER = enum.auto()


CONVOLUTIONS = (
    Role.CONVOLUTION,
    Role.SAME_CONVOLUTION,
    Role.TRANSPOSED,
    Role.FUNCTIONAL_CONVOLUTION,
)
NORMS = (Role.NORM, Role.FROZEN_NORM)


class Place:
    """A module, as reached from the traced one."""

    def __init__(self, module: nn.Module, path: str, variable: str) -> None:
        self._module = weakref.ref(module)  # A finished tracer waits for the garbage collector.
        self.path = path
        # What generated code calls the module and its __dict__.
        self.variable, self.attributes = variable, f"{variable}_dict"

    @property
    def module(self) -> nn.Module:
        module = self._module()
        assert module is not None
        return module


@dataclass(frozen=True, eq=False)
class Outside:
    """An object that is the same for every copy of the model: a function, a class, globals."""

    value: Any


@dataclass(eq=False)
class Node:
    """``target(*args, **kwargs)``. A string is a method of the first argument."""

    target: Callable[..., Any] | Place | str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    effect: Effect = Effect.TENSORS
    role: Role = Role.OTHER
    place: Place | None = None  # The module of a layer or an attribute.
    setting: Any = None  # A frozen norm's eps; stochastic depth's settings.
    known_type: type | None = None
    foreign: bool = False  # It comes from unseen code, and may be any object.
    title: str = ""  # What the report calls it, where its target does not tell.
    remark: str = ""  # Why the trace did not look inside.
    callee: Place | None = None  # The module whose forward or method that was.
    child_call: int = 0  # Which call of a child it is part of; 0 in the traced forward's own code.
    comes_first: bool = False  # It may run before all the rest, where it divides no region.

    @property
    def inputs(self) -> list["Node"]:
        operands = (self.args, self.kwargs) if self.kwargs else self.args
        return [leaf for leaf in leaves(operands) if isinstance(leaf, Node)]

    @property
    def is_argument(self) -> bool:
        """Of the traced forward. A stretch's input has the title of the node that it comes from."""
        return self.role is Role.INPUT and not self.title

    @property
    def label(self) -> str:
        if self.title:
            return self.title
        if isinstance(self.target, Place):
            return f"{self.target.path} ({type(self.target.module).__name__})"
        if self.place is not None and self.place.path:
            return self.place.path
        return getattr(self.target, "__name__", str(self.target))


def leaves(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind in MAPPINGS:
        value = list(value.items())
    elif kind is slice:
        value = value.start, value.stop, value.step
    elif kind not in SEQUENCES:
        value = (value,)
    for item in value:
        if type(item) in _CONTAINERS:
            yield from leaves(item)
        else:
            yield item


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy with ``function`` applied to each of its leaves."""
    kind = type(value)
    if kind in MAPPINGS:
        return kind(mapped(item, function) for item in value.items())
    if kind in SEQUENCES:
        return kind([mapped(item, function) for item in value])
    if kind is slice:
        return slice(*mapped((value.start, value.stop, value.step), function))
    return function(value)


def is_mutable(value: Any) -> bool:
    """Whether it is or holds a list or a dictionary."""
    if type(value) is slice:
        value = value.start, value.stop, value.step
    return type(value) in (list, *MAPPINGS) or (
        type(value) is tuple and any(map(is_mutable, value))
    )


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The target of a node that calls what another node gave."""
    return function(*args, **kwargs)


def unpack(value: Any, length: int) -> tuple[Any, ...]:
    items = tuple(value)
    if len(items) != length:
        raise ValueError(f"expected {length} values to unpack, but got {len(items)}")
    return items


def is_constant(value: Any) -> bool:
    return all(type(leaf) in _SCALARS for leaf in leaves(value))


def find_users(nodes: list[Node]) -> dict[Node, list[Node]]:
    """A node that takes a value twice is listed twice."""
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for input in node.inputs:
            users[input].append(node)
    return users

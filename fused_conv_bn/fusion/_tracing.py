"""Runs a module's forward on stand-ins, and records its operations and what it assumed.

The code runs with its globals replaced, so it can reach nothing that the tracer does not hand it:
it has no side effects, and no random number, mode or attribute is baked in unnoticed. A child or a
function that cannot be traced is recorded as one call.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, GeneratorType
from typing import Any

import torch
from torch import Tensor, nn

from fused_conv_bn.fusion import _binding, _bytecode, _known
from fused_conv_bn.fusion._graph import (
    MAPPINGS,
    SEQUENCES,
    Effect,
    Node,
    Place,
    Role,
    Untraceable,
    is_constant,
    leaves,
)
from fused_conv_bn.fusion._guards import HOOKS, Guards
from fused_conv_bn.fusion._reading import Reader
from fused_conv_bn.fusion._stand_ins import Method, Module, Value

_CONSTANT_ARGUMENTS = (type(None), bool, str)
ARGUMENT_TYPES = (*_CONSTANT_ARGUMENTS, Tensor, int, float, *SEQUENCES, *MAPPINGS)
_TENSOR_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda", "T", "mT")  # Never None.
_DEFERRED = (FunctionType, GeneratorType)
_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]


@dataclass
class Trace:
    guards: Guards
    nodes: list[Node]  # The last one's argument is the output. Empty where there is an obstacle.
    obstacle: str | None
    read_mode: bool


def trace(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], training: bool | None = None
) -> Trace:
    """Traces for arguments of these types, in the mode ``training`` or else the present ones."""
    tracer = Tracer(training)
    try:
        tracer.run(Place(module, "", "module"), args, kwargs)
    except Exception as error:
        return Trace(tracer.guards, [], _describe(error), tracer.reader.read_mode)
    return Trace(tracer.guards, tracer.nodes, None, tracer.reader.read_mode)


def _describe(error: Exception, subject: str = "its forward") -> str:
    reason = error if isinstance(error, Untraceable) else f"raises {error!r} when traced"
    return f"{subject} {reason}"


class Tracer:
    def __init__(self, training: bool | None) -> None:
        self.guards = Guards()
        self.reader = Reader(self, training)
        self.nodes: list[Node] = []
        self.first_unseen: Node | None = None
        self._child_calls = self._depth = 0

    def run(self, root: Place, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        other_keywords = f"tuple(kwargs) != {tuple(kwargs)!r}" if kwargs else "kwargs"
        self.guards.forbid(f"len(args) != {len(args)} or {other_keywords}")
        args = [self._input(f"args[{index}]", value) for index, value in enumerate(args)]
        kwargs = {name: self._input(f"kwargs[{name!r}]", kwargs[name]) for name in kwargs}
        self.guards.module(root)
        with self.reader.lending():
            output = self._forward(root, tuple(args), kwargs)
        self.nodes.append(Node("return", (self._lower(output, allow_mutable=True, returned=True),)))

    def call_module(self, place: Place, args: _Arguments, kwargs: _Keywords) -> Any:
        self._child_calls += self._depth == 0
        self._depth += 1
        try:
            remark = self._call_obstacle(place)
            if remark:
                return self._call_unseen(place, args, kwargs, remark)
            return self._attempt(place, args, kwargs, lambda: self._enter(place, args, kwargs))
        finally:
            self._depth -= 1

    def call_function(
        self, function: Callable[..., Any], args: _Arguments, kwargs: _Keywords
    ) -> Any:
        if function in (torch.jit.is_scripting, torch.jit.is_tracing):  # type: ignore[attr-defined]
            return False  # Where either is true, no trace is used.
        if isinstance(function, type) and issubclass(function, BaseException):
            raise Untraceable(f"raises {function.__name__}")
        origin = _known.origin(function)
        if origin in _known.LAYERS:
            return self._layer(function, args, kwargs)
        if origin in _known.STOCHASTIC_DEPTHS and args and is_constant((args[1:], kwargs)):
            setting = _known.STOCHASTIC_DEPTHS[origin](*args, **kwargs)
            if setting is None:
                return args[0]
            return self._record(function, args, kwargs, role=Role.STOCHASTIC_DEPTH, setting=setting)
        if _known.is_pytorchs(function):
            return self._record(function, args, kwargs)
        # Compilers replace some of PyTorch's other functions, such as is_compiling.
        home = getattr(function, "__module__", None) or ""
        is_internal = home.startswith("torch.") and not home.startswith("torch.nn.modules.")
        if is_internal or not isinstance(function, FunctionType):
            return self._call_unseen(function, args, kwargs, "it cannot be traced")
        return self._attempt(function, args, kwargs, lambda: self._inline(function, args, kwargs))

    def operate(self, target: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Value:
        """An operator, or a tensor's method."""
        subject = next(arg for arg in args if isinstance(arg, Value))
        if subject.__subject__.foreign:
            return self._call_unseen(target, args, kwargs, "its operand may be any object")
        return self._record(target, args, kwargs)

    def value_attribute(self, value: Value, name: str) -> Any:
        if name in _TENSOR_PROPERTIES:
            return self.operate(getattr, value, name)
        if not callable(getattr(Tensor, name, None)):
            raise Untraceable(f"reads {name} of a value known only at run time")
        return Method(self, lambda *args, **kwargs: self.operate(name, value, *args, **kwargs))

    def tensor_attribute(self, place: Place, name: str) -> Value:
        node = Node(getattr, (place, name), {}, Effect.NONE, Role.ATTRIBUTE, place)
        node.known_type = Tensor
        return self._append(node)

    def _input(self, source: str, example: Any) -> Any:
        if type(example) in _CONSTANT_ARGUMENTS:
            self.guards.equal(source, example)
            return example
        self.guards.identical(f"type({source})", type(example))
        node = Node(source, effect=Effect.NONE, role=Role.INPUT, known_type=type(example))
        node.foreign = type(example) not in (Tensor, int, float)
        return self._append(node)

    def _call_obstacle(self, place: Place) -> str | None:
        """Why calling the module may do more than its class's forward."""
        module, kind = place.module, type(place.module)
        if kind.__call__ is not nn.Module.__call__ or kind._call_impl is not nn.Module._call_impl:
            return "its class has a __call__ of its own"
        if module._compiled_call_impl is not None:
            return "it is compiled"
        if _binding.was_unfused(module):
            return "unfuse() was called on it"
        hooked = any(vars(module)[name] for name in HOOKS)
        self.guards.hooks(place, hooked)
        if hooked:
            return "it has a hook"
        if "forward" not in vars(module):
            self.guards.forbid(f"'forward' in {place.attributes}")
        elif _binding.is_bound(module):
            self.reader.expect_fused(place)
        else:
            return "its forward was replaced"
        if module._modules:
            self.guards.identical(f"{place.attributes}.get('_compiled_call_impl')", None)
        return None

    def _enter(self, place: Place, args: _Arguments, kwargs: _Keywords) -> Any:
        module, forward = place.module, self.reader.class_function(place, "forward")
        origin = _known.origin(forward)
        is_leaf = _known.is_stock(module) and origin.startswith("torch.") and not module._modules
        is_layer = origin == _known.CONVOLUTION or isinstance(module, _known.NORM_CLASSES)
        if is_leaf and not is_layer and not isinstance(module, _known.TRANSPARENT_MODULES):
            effect = Effect.NONE if type(module) in _known.EFFECTLESS_MODULES else Effect.TENSORS
            return self._record(place, args, kwargs, effect=effect)
        return self._forward(place, args, kwargs)

    def _forward(self, place: Place, args: _Arguments, kwargs: _Keywords) -> Any:
        forward = self.reader.class_function(place, "forward")
        if _known.origin(forward) in _known.LAYERS:
            return self._layer(forward, (Module(self, place), *args), kwargs)
        if not isinstance(forward, FunctionType):
            raise Untraceable("is not a plain method")
        return self._inline(forward, (Module(self, place), *args), kwargs)

    def _layer(self, forward: Callable[..., Any], args: _Arguments, kwargs: _Keywords) -> Any:
        """A convolution or a BatchNorm. Its tensors, mode and settings are read on each call."""
        if kwargs or [type(arg) for arg in args] != [Module, Value]:
            raise Untraceable("is called with unusual arguments")
        module, origin = args[0], _known.origin(forward)
        place, role = module.__subject__, _known.LAYERS[origin]
        kind = type(place.module)
        computed = any(hasattr(kind, name) for name in _known.NORM_TENSORS)
        lookup: tuple[Any, Any] = (kind.__getattribute__, kind.__getattr__)
        if computed or lookup != (object.__getattribute__, nn.Module.__getattr__):
            raise Untraceable("takes a parametrized or computed tensor")
        if role is Role.NORM and not isinstance(place.module, _known.NORM_CLASSES):
            raise Untraceable("is not that of a BatchNorm2d")
        if origin == _known.CONVOLUTION:
            helper = _known.origin(self.reader.class_function(place, "_conv_forward"))
            if not helper.startswith("torch.") or "_conv_forward" in vars(place.module):
                raise Untraceable("calls a _conv_forward of its own")
            self.guards.forbid(f"'_conv_forward' in {place.attributes}")
        plain = nn.BatchNorm2d.forward if origin == _known.TIMM_NORM_ACT else forward
        output = self._record(
            plain, args, {}, effect=Effect.NONE, role=role, place=place, known_type=Tensor
        )
        return module.act(module.drop(output)) if origin == _known.TIMM_NORM_ACT else output

    def _inline(self, function: FunctionType, args: _Arguments, kwargs: _Keywords) -> Any:
        code = function.__code__
        findings = _bytecode.screen(code, code.co_freevars)
        if findings.obstacle:
            raise Untraceable(findings.obstacle)
        if not _known.origin(function).startswith("torch."):  # Notebooks reload code in place.
            self.guards.identical(f"{self.guards.name(function)}.__code__", code)
        output = self.reader.isolate(function)(*args, **kwargs)
        if findings.tests_for_none and self.first_unseen is not None:
            raise Untraceable(f"tests for None, which {self.first_unseen.label} might return")
        if findings.tests_for_none and any(isinstance(x, _DEFERRED) for x in leaves(output)):
            raise Untraceable("returns code that tests for None")
        return output

    def _attempt(
        self, target: Any, args: _Arguments, kwargs: _Keywords, look_inside: Callable[[], Any]
    ) -> Any:
        """Looks inside a call, or else takes that back and records the call as a whole."""
        nodes, guards, first_unseen = len(self.nodes), len(self.guards.lines), self.first_unseen
        try:
            with self.reader.lending():
                return look_inside()
        except Exception as error:
            try:
                self._lower((*args, *kwargs.values()), allow_mutable=False)
            except Untraceable:
                raise error from None
            del self.nodes[nodes:]
            self.guards.truncate(guards)
            self.first_unseen = first_unseen
            remark = _describe(error) if isinstance(target, Place) else _describe(error, "it")
            return self._call_unseen(target, args, kwargs, remark)

    def _call_unseen(self, target: Any, args: _Arguments, kwargs: _Keywords, remark: str) -> Value:
        value = self._record(target, args, kwargs, effect=Effect.ANY, foreign=True, remark=remark)
        self.first_unseen = self.first_unseen or value.__subject__
        return value

    def _record(self, target: Any, args: _Arguments, kwargs: _Keywords, **facts: Any) -> Value:
        # Unseen code could change a list, and the rest of the trace would not know.
        allow_mutable = facts.get("effect") is not Effect.ANY
        lowered = {name: self._lower(value, allow_mutable) for name, value in kwargs.items()}
        return self._append(Node(target, self._lower(args, allow_mutable), lowered, **facts))

    def _append(self, node: Node) -> Value:
        node.child_call = self._child_calls if self._depth else 0
        self.nodes.append(node)
        return Value(self, node)

    def _lower(self, value: Any, allow_mutable: bool, returned: bool = False) -> Any:
        """A snapshot of an argument, with nodes and places for their stand-ins."""

        def lower(item: Any) -> Any:
            return self._lower(item, allow_mutable, returned)

        kind = type(value)
        if kind in (Value, Module):
            return value.__subject__
        if kind in (list, *MAPPINGS):
            if not allow_mutable or (returned and self.reader.is_lent(value)):
                raise Untraceable(f"hands a {kind.__name__} to code that may change it")
        if kind in MAPPINGS:
            return kind((lower(key), lower(item)) for key, item in value.items())
        if kind in SEQUENCES:
            return kind([lower(item) for item in value])
        if kind is slice:
            return slice(lower(value.start), lower(value.stop), lower(value.step))
        if not is_constant(value):
            raise Untraceable("passes on a function or another object that cannot be traced")
        return value

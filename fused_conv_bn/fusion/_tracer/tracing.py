"""Runs a module's forward on stand-ins, and records its operations and what it assumed.

The code runs with its globals replaced, so it can reach nothing that the tracer does not hand it:
it has no side effects, and no random number, mode or attribute is baked in unnoticed. A child or a
function that cannot be traced is recorded as one call, and so is every call after it.
"""

import operator
import os
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, GeneratorType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fused_conv_bn import _module_state
from fused_conv_bn._module_state import origin
from fused_conv_bn.fusion import _binding, _filters, _known
from fused_conv_bn.fusion._tracer import bytecode, formulas, reading
from fused_conv_bn.fusion._tracer.branching import Branches, Scope, WrongGuess
from fused_conv_bn.fusion._tracer.budget import Budget, Exhausted
from fused_conv_bn.fusion._tracer.guards import Guards
from fused_conv_bn.fusion._tracer.layers import Layers
from fused_conv_bn.fusion._tracer.nodes import (
    CONVOLUTIONS,
    MAPPINGS,
    SEQUENCES,
    Effect,
    Node,
    Outside,
    Place,
    Role,
    Untraceable,
    call,
    find_users,
    is_constant,
    is_mutable,
    leaves,
    unpack,
)
from fused_conv_bn.fusion._tracer.sizes import Sizes
from fused_conv_bn.fusion._tracer.stand_ins import (
    NEEDS_NUMBER,
    Context,
    Method,
    Module,
    Quiet,
    StandIn,
    Value,
)

_CONSTANT_ARGUMENTS = (type(None), bool, str)
ARGUMENT_TYPES = (*_CONSTANT_ARGUMENTS, Tensor, int, float, *SEQUENCES, *MAPPINGS)
_TENSOR_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda", "T", "mT")  # Never None.
_PRELU = _module_state.FUNCTIONS[nn.PReLU]["prelu"]
_DEFERRED = (FunctionType, GeneratorType)
# Every block traces the modules inside it, so without a limit the time is quadratic in the depth.
_DEEPEST_CHILD = 12
# The parts of PyTorch whose Python the trace looks into.
_TRACED_PACKAGES = ("torch.nn.modules.", "torch.nn.utils.parametrize")
_OTHERS_FILES = tuple(
    os.path.dirname(each.__file__ or "") + os.sep for each in (torch, _module_state)
)
_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]


@dataclass
class Trace:
    guards: Guards
    nodes: list[Node]  # The last one's argument is the output. Empty where there is an obstacle.
    obstacle: str | None
    read_mode: bool
    first_unseen: Node | None = None
    is_narrow: bool = False  # It took a branch that only its scope allows.
    is_makeshift: bool = False  # For other sizes, a trace might see more.


def trace(
    module: nn.Module,
    method: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    training: bool | None,
    scope: Scope,
) -> Trace:
    """Traces the method for arguments of these types, in the mode ``training``, if given."""
    reversed_branches: list[int] = []
    while True:
        tracer = Tracer(training, scope, reversed_branches)
        try:
            with tracer.budget.enforced():
                tracer.run(Place(module, "", "module"), method, args, kwargs)
            return tracer.result()
        except WrongGuess as guess:
            reversed_branches += guess.args
        except (Exception, Exhausted) as error:
            return tracer.result(describe(error))


def describe(error: BaseException, subject: str = "its forward") -> str:
    """With the line of the model's code at which the trace stopped."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    if isinstance(error, _Refused):
        lines.append((error.code.co_filename, error.code.co_firstlineno))
    places = [f" ({file}:{line})" for file, line in lines if not file.startswith(_OTHERS_FILES)]
    return _reason(error, subject) + "".join(places[-1:])


class _Refused(Untraceable):
    """For what a function's code holds, before any of it has run."""

    def __init__(self, reason: str, code: CodeType) -> None:
        super().__init__(reason)
        self.code = code


def _reason(error: BaseException, subject: str) -> str:
    if isinstance(error, Exhausted):
        return f"{subject} runs too many lines to be traced"
    if isinstance(error, NameError) and "free variable" in str(error):  # See Reader.turn_late.
        return f"{subject} reads its closure after calling code that may change it"
    reason = error if isinstance(error, Untraceable) else f"raises {error!r} when traced"
    return f"{subject} {reason}"


class Tracer:
    def __init__(
        self, training: bool | None, scope: Scope, reversed_branches: Collection[int] = ()
    ) -> None:
        self.guards, self.budget = Guards(), Budget(reading.is_traced)
        self.reader = reading.Reader(self, self.guards, self.budget, training)
        self._sizes = Sizes(self.guards)
        self.branches = Branches(self.guards, self._sizes, scope, reversed_branches)
        self._layers = Layers(self.guards, self._sizes, self.record)
        self._is_makeshift = False
        self.nodes: list[Node] = []
        self.first_unseen: Node | None = None
        # A stand-in is never None, True or False, so no code may ask that of a value that could be.
        self._tested_for_none: set[str | bool | None] = set()
        self._may_be_none: Node | None = None
        self._may_be_bool: Node | None = None
        self._child_calls = self._depth = 0

    @property
    def is_late(self) -> bool:
        return self.first_unseen is not None

    def run(self, root: Place, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        other_keywords = f"tuple(kwargs) != {tuple(kwargs)!r}" if kwargs else "kwargs"
        self.guards.forbid(f"len(args) != {len(args)} or {other_keywords}")
        args = [self._input(f"args[{index}]", value) for index, value in enumerate(args)]
        kwargs = {name: self._input(f"kwargs[{name!r}]", kwargs[name]) for name in kwargs}
        self.guards.module(root)
        try:
            with self.reader.lending():
                output = self._method(root, method, tuple(args), kwargs)
        except Exception:
            self.branches.blame_guess()
            raise
        self.finish(output)

    def finish(self, output: Any) -> None:
        self.nodes.append(Node("return", (self._lower(output, allow_mutable=True, returned=True),)))
        self._sizes.hoist(self.nodes)
        users = find_users(self.nodes)
        reads = {node for node in self.nodes if node.comes_first or node.role is Role.ATTRIBUTE}
        kept = (node for node in self.nodes if users[node] or node not in reads)
        self.nodes = sorted(kept, key=lambda node: not node.comes_first)

    def result(self, obstacle: str | None = None) -> Trace:
        is_narrow = self.branches.count > 0 or self.branches.asked_for_compiler
        nodes, unseen = ([], None) if obstacle else (self.nodes, self.first_unseen)
        is_makeshift = self._is_makeshift or obstacle is not None
        read_mode = self.reader.read_mode
        return Trace(self.guards, nodes, obstacle, read_mode, unseen, is_narrow, is_makeshift)

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that takes back whatever is traced from now on."""
        nodes, guards = len(self.nodes), len(self.guards.lines)
        state = self.first_unseen, self._may_be_none, self._may_be_bool
        branches, roll_back_sizes = self.branches.count, self._sizes.checkpoint()

        def roll_back() -> None:
            roll_back_sizes()
            self._is_makeshift |= self.branches.count > branches
            self.branches.is_last_step = False
            del self.nodes[nodes:]
            self.guards.truncate(guards)
            self.first_unseen, self._may_be_none, self._may_be_bool = state

        return roll_back

    def call_module(self, place: Place, args: _Arguments, kwargs: _Keywords) -> Any:
        if self.is_late:
            return self._call_unseen(place, args, kwargs, "")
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
        if function in reading.CONVERSIONS:
            is_value = len(args) == 1 and isinstance(args[0], Value) and not kwargs
            return self.convert(function, args[0]) if is_value else function(*args, **kwargs)
        if function is _filters.conv2d and not self.is_late:
            return self._layers.conv2d(args, kwargs)
        if _known.is_pytorchs(function):
            return self.record(function, args, kwargs)
        if self.is_late:
            return self._call_unseen(function, args, kwargs, "")
        if function is warnings.catch_warnings and not args and set(kwargs) <= {"record"}:
            return self._quiet_block([] if kwargs.get("record") else None)
        if _known.asks_for_compiler(function):
            if (answer := self.branches.is_compiling()) is not None:
                return answer
        if _known.autograd_function(function) and not kwargs:
            return self._attempt(function, args, {}, lambda: self._apply(function, args))
        source = origin(function)
        if source in _known.LAYERS:
            return self._layer(function, args, kwargs)
        if source in _known.STOCHASTIC_DEPTHS and args and is_constant((args[1:], kwargs)):
            setting = _known.STOCHASTIC_DEPTHS[source](*args, **kwargs)
            if setting is None:
                return args[0]
            return self.record(function, args, kwargs, role=Role.STOCHASTIC_DEPTH, setting=setting)
        # Compilers replace some of PyTorch's other functions.
        home = getattr(function, "__module__", None) or ""
        is_internal = home.startswith("torch.") and not home.startswith(_TRACED_PACKAGES)
        if is_internal or not isinstance(function, FunctionType):
            return self._call_unseen(function, args, kwargs, "it cannot be traced")
        return self._attempt(function, args, kwargs, lambda: self._inline(function, args, kwargs))

    def call_value(self, value: Value, args: _Arguments, kwargs: _Keywords) -> Value:
        return self._call_unseen(call, (value, *args), kwargs, "")

    def operate(self, target: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Value:
        """An operator, or a tensor's method."""
        subject = next(arg for arg in args if isinstance(arg, Value)).__subject__
        takes_item = target is operator.getitem
        if not subject.foreign:
            value = self.record(target, args, kwargs)
            picks = target is unpack or (takes_item and type(args[1]) is int)
            if picks and _may_hold_none(subject):
                self._may_be_none = self._may_be_none or subject
            return value
        if subject.role is Role.LOOKUP and takes_item and type(args[1]) in (int, str):
            return self.look_up(operator.getitem, subject, args[1])
        if subject.known_type in (*SEQUENCES, *MAPPINGS) and (takes_item or target is unpack):
            kind = tuple if target is unpack else None
            return self.record(target, args, kwargs, foreign=True, known_type=kind)
        # As in `x.mean([2, 3])`.
        takes_sizes = (takes_item or isinstance(target, str)) and is_constant((args[1:], kwargs))
        return self._call_unseen(target, args, kwargs, "its operand may be any object", takes_sizes)

    def value_attribute(self, value: Value, name: str) -> Any:
        if value.__subject__.role is Role.LOOKUP:
            return self.look_up(getattr, value.__subject__, name)
        if name in _TENSOR_PROPERTIES and name not in self._tested_for_none:
            return self.operate(getattr, value, name)
        if not callable(getattr(Tensor, name, None)) or (
            value.__subject__.foreign and name in self._tested_for_none
        ):
            raise Untraceable(f"reads {name} of a value known only at run time")
        return Method(self, lambda *args, **kwargs: self.operate(name, value, *args, **kwargs))

    def convert(self, function: Callable[..., Any], value: Value) -> Any:
        """``function(value)``, where that must give a number."""
        node = value.__subject__
        if function is len and not self._sizes.has_shape(node):
            return len(value)  # As a rule a number of axes, which loops and indices need to know.
        if function is not len and not self._sizes.is_number(node):
            raise Untraceable(NEEDS_NUMBER)
        return self.record(function, (value,), {}, effect=Effect.NONE)

    def call_property(self, getter: FunctionType, owner: StandIn, name: str) -> Any:
        value = self.call_function(getter, (owner,), {})
        is_unknown = isinstance(value, Value) and value.__subject__.known_type is None
        if is_unknown and name in self._tested_for_none:
            raise Untraceable(f"asks whether {name} is None, which is known only at run time")
        return value

    def tensor_attribute(self, place: Place, name: str) -> Value:
        node = Node(getattr, (place, name), {}, Effect.NONE, Role.ATTRIBUTE, place)
        node.known_type = Tensor
        return self.append(node)

    def look_up(self, target: Callable[..., Any], owner: Node | Place | Outside, key: Any) -> Value:
        """``target(owner, key)``, at run time."""
        if key in self._tested_for_none:
            self.reader.require_early(f"asks whether {key} is None")
        node = Node(target, (owner, key), {}, Effect.ANY, Role.LOOKUP, foreign=True, title=str(key))
        return self.append(node)

    def _input(self, source: str, example: Any) -> Any:
        if type(example) in _CONSTANT_ARGUMENTS:
            self.guards.equal(source, example)
            return example
        self.guards.identical(f"type({source})", type(example))
        node = Node(source, effect=Effect.NONE, role=Role.INPUT, known_type=type(example))
        node.foreign = type(example) not in (Tensor, int, float)
        self._sizes.add_argument(node, example)
        return self.append(node)

    def _quiet_block(self, caught: list[Any] | None) -> Quiet:
        """The trace leaves the context out, so nothing in it may warn."""
        start = len(self.nodes)

        def check() -> None:
            if not all(map(self._sizes.is_number, self.nodes[start:])):
                raise Untraceable("has a `with` or `try` block")

        return Quiet(self, (caught, check))

    def _call_obstacle(self, place: Place) -> str | None:
        """Why calling the module may do more than its class's forward."""
        module = place.module
        if _binding.was_unfused(module):
            return "unfuse() was called on it"
        if self._depth > _DEEPEST_CHILD:
            return "it is nested too deeply"
        if sets_weights := _filters.has_only_weight_hooks(module):
            check = self.guards.name(_filters.has_only_weight_hooks)
            self.guards.forbid(f"not {check}({place.variable})")
        else:
            self.guards.hooks(place, _module_state.has_hooks(module))
        if obstacle := _module_state.call_obstacle(module, allows_hooks=sets_weights):
            return obstacle
        self.guards.methods(place, _module_state.CALL_METHODS)
        if "forward" not in vars(module):
            self.guards.forbid(f"'forward' in {place.attributes}")
        elif _binding.is_fused_method(module, "forward"):
            self.reader.expect_fused(place)
        elif method := _binding.redirection(module):
            self.guards.forbid(
                f"{self.guards.name(_binding.redirection)}({place.variable}) != {method!r}"
            )
        else:
            return "its forward was replaced"
        if module._modules:
            self.guards.identical(f"{place.attributes}.get('_compiled_call_impl')", None)
        return None

    def _enter(self, place: Place, args: _Arguments, kwargs: _Keywords) -> Any:
        module, name = place.module, _binding.redirection(place.module) or "forward"
        source = origin(self.reader.class_function(place, name))
        is_leaf = _known.is_stock(module) and source.startswith("torch.") and not module._modules
        is_convolution = _known.LAYERS.get(source) in CONVOLUTIONS and len(args) == 1 and not kwargs
        is_layer = is_convolution or isinstance(module, _known.NORM_CLASSES)
        sets_weights = _module_state.has_hooks(module)  # Any other hook is an obstacle.
        if is_leaf and not is_layer and not isinstance(module, _known.TRANSPARENT_MODULES):
            if sets_weights:
                return self.record(place, args, kwargs, role=Role.WEIGHT_HOOKS)
            if type(module) is nn.PReLU:
                self.guards.identical(f"{self.guards.name(F)}.prelu", _PRELU)
            effect = Effect.NONE if type(module) in _known.EFFECTLESS_MODULES else Effect.TENSORS
            return self.record(place, args, kwargs, effect=effect)
        if sets_weights:
            facts = {"role": Role.WEIGHT_HOOKS, "title": f"the hook of {place.path}"}
            self.record(_filters.run_weight_hooks, (Module(self, place),), {}, **facts)
        return self._method(place, name, args, kwargs)

    def _method(self, place: Place, name: str, args: _Arguments, kwargs: _Keywords) -> Any:
        function = self.reader.class_function(place, name)
        if origin(function) in _known.LAYERS:
            return self._layer(function, (Module(self, place), *args), kwargs)
        if not isinstance(function, FunctionType):
            raise Untraceable("is not a plain method")
        return self._inline(function, (Module(self, place), *args), kwargs)

    def _layer(self, forward: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        output = self._layers.forward(forward, args, kwargs)
        return self._inline(forward, args, kwargs) if output is None else output

    def _apply(self, apply: Any, args: _Arguments) -> Value:
        """An autograd.Function stays one call. Its trace only shows that it changes nothing."""
        kind, start = apply.__self__, len(self.nodes)
        for name in ("forward", "setup_context"):
            self.guards.identical(f"{self.guards.name(kind)}.{name}", getattr(kind, name))
        self._lower(args, allow_mutable=False)
        output = self._inline(kind.forward, (Context(self, None), *args), {})
        if self.is_late or not isinstance(output, Value) or output.__subject__.foreign:
            raise Untraceable("runs code that cannot be traced, or returns several values")
        del self.nodes[start:]
        facts = {"known_type": output.__subject__.known_type, "title": kind.__name__}
        value = self.record(apply, args, {}, **facts)
        self._sizes.add_alike(value.__subject__, output.__subject__)
        return value

    def _inline(self, function: FunctionType, args: _Arguments, kwargs: _Keywords) -> Any:
        code = function.__code__
        findings = bytecode.screen(code, code.co_freevars)
        if findings.obstacle:
            raise _Refused(findings.obstacle, code)
        is_pytorchs = origin(function).startswith("torch.")  # Its loops are over children.
        self.budget.enter(findings.may_loop and not is_pytorchs)
        if not is_pytorchs:  # Notebooks reload code in place.
            self.guards.identical(f"{self.guards.name(function)}.__code__", code)
        self._tested_for_none |= findings.tested_for_none
        output = self.reader.isolate(function)(*args, **kwargs)
        for value, source in ((None, self._may_be_none), (True, self._may_be_bool)):
            if value in findings.tested_for_none:
                if source is not None:
                    raise Untraceable(f"tests for {value}, which {source.label} might return")
                if any(isinstance(leaf, _DEFERRED) for leaf in leaves(output)):
                    raise Untraceable(f"returns code that tests for {value}")
        return output

    def _attempt(
        self, target: Any, args: _Arguments, kwargs: _Keywords, look_inside: Callable[[], Any]
    ) -> Any:
        """Looks inside a call, or else takes that back and records the call as a whole."""
        roll_back = self.checkpoint()
        try:
            with self.reader.lending() as take_back:
                output = look_inside()
                if _is_sealed((output, *args, *kwargs.values())):
                    take_back()
                return output
        except Exception as error:
            self.branches.blame_guess()
            try:
                self._lower((*args, *kwargs.values()), allow_mutable=False)
            except Untraceable:
                raise error from None
            roll_back()
            remark = describe(error) if isinstance(target, Place) else describe(error, "it")
            return self._call_unseen(target, args, kwargs, remark)

    def _call_unseen(
        self, target: Any, args: _Arguments, kwargs: _Keywords, remark: str, lists: bool = False
    ) -> Value:
        """It could change a list, and the rest of the trace would not know."""
        self._lower((*args, *kwargs.values()), allow_mutable=lists)
        value = self.record(target, args, kwargs, effect=Effect.ANY, foreign=True, remark=remark)
        node = value.__subject__
        node.callee = next((x for x in (target, *node.args[:1]) if isinstance(x, Place)), None)
        if not self.is_late:
            self.first_unseen = node
            self.reader.turn_late(node.label)
        return value

    def record(self, target: Any, args: _Arguments, kwargs: _Keywords, **facts: Any) -> Value:
        lowered = {name: self._lower(value, allow_mutable=True) for name, value in kwargs.items()}
        return self.append(Node(target, self._lower(args, allow_mutable=True), lowered, **facts))

    def append(self, node: Node) -> Value:
        node.child_call = self._child_calls if self._depth else 0
        if node.foreign and node.role is not Role.INPUT:
            self._may_be_none = self._may_be_none or node
        if node.known_type is None and not self.is_late and self._gives_tensor(node):
            node.known_type = Tensor
        if node.known_type is None:
            self._may_be_bool = self._may_be_bool or node
        self._sizes.add(node)
        self.branches.is_last_step &= self._sizes.is_number(node)
        self.nodes.append(node)
        return Value(self, node)

    def _gives_tensor(self, node: Node) -> bool:
        if _known.callee_of(node) is nn.MaxPool2d and isinstance(node.target, Place):
            if self.reader.attribute(node.target, "return_indices"):
                return False
        return formulas.gives_tensor(node)

    def _lower(self, value: Any, allow_mutable: bool, returned: bool = False) -> Any:
        """A snapshot of an argument, with nodes and places for their stand-ins."""

        def lower(item: Any) -> Any:
            return self._lower(item, allow_mutable, returned)

        kind = type(value)
        if kind in (Value, Module):
            return value.__subject__
        if kind is Outside:
            return value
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


def _may_hold_none(node: Node) -> bool:
    """Whether it could be a tuple with None in it, which no tensor's method or operator gives."""
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    is_method = isinstance(node.target, str) and node.role is not Role.INPUT
    return not (node.known_type or is_method or is_operator or node.target in (getattr, unpack))


def _is_sealed(values: _Arguments) -> bool:
    """Whether nothing among them can carry a list out of a call."""
    plain = all(isinstance(leaf, StandIn) or is_constant(leaf) for leaf in leaves(values))
    return plain and not is_mutable(values)

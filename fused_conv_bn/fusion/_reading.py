"""Answers traced code's questions about modules, globals and closures, and guards each answer."""

import builtins
import contextlib
import copy
import inspect
import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fused_conv_bn.fusion import _binding, _known
from fused_conv_bn.fusion._graph import Place, Untraceable, is_constant
from fused_conv_bn.fusion._guards import MISS, same
from fused_conv_bn.fusion._stand_ins import Global, Method, Module, StandIn, Super, Value

if TYPE_CHECKING:
    from fused_conv_bn.fusion._tracing import Tracer

# They reach their arguments only through methods that a stand-in records or refuses.
_HARMLESS = (
    *(abs, all, any, bool, dict, enumerate, float, int, iter, len, list, max, min, next, range),
    *(reversed, round, slice, str, sum, tuple, zip, OrderedDict, math.ceil, math.floor, math.sqrt),
)
_GLOBAL_TYPES = (ModuleType, type, FunctionType, BuiltinFunctionType)


class _Globals(dict[str, Any]):
    """Empty, so that the interpreter asks for every name."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


class Reader:
    def __init__(self, tracer: "Tracer", training: bool | None) -> None:
        """``training`` takes the place of every module's own flag."""
        self._tracer, self._guards, self._training = tracer, tracer.guards, training
        self._variables: dict[str, str] = {}
        self._lent: list[tuple[Any, Any]] = []  # Copies of lists and the like, and the originals.
        self.read_mode = False

    def isolate(self, function: FunctionType) -> FunctionType:
        """The function's code, with nothing in reach but stand-ins and constants."""
        code, cells = function.__code__, []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":  # Only super() reads that one.
                source = f"{self._guards.name(cell)}.cell_contents"
                cell = CellType(self._admit(name, cell.cell_contents, source))
            cells.append(cell)
        defaults = tuple(self._admit("a default", value) for value in function.__defaults__ or ())
        globals = _Globals(lambda name: self._global(function, name))
        isolated = FunctionType(code, globals, None, defaults, tuple(cells))
        keywords = function.__kwdefaults__ or {}
        isolated.__kwdefaults__ = {name: self._admit(name, keywords[name]) for name in keywords}
        return isolated

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Refuses code that changes the copy it was given of a list or a dictionary."""
        start = len(self._lent)
        try:
            yield
            if not all(same(lent, original) for lent, original in self._lent[start:]):
                raise Untraceable("changes a list or a dictionary that outlives the call")
        except Exception:
            del self._lent[start:]
            raise

    def is_lent(self, value: Any) -> bool:
        return any(value is lent for lent, _ in self._lent)

    def attribute(self, place: Place, name: str) -> Any:
        """``module.name``, looked up in Python's and then ``nn.Module``'s order."""
        module, kind, guards = place.module, type(place.module), self._guards
        if kind.__getattribute__ is not object.__getattribute__:
            raise Untraceable(f"reads an attribute of a {kind.__name__}, which computes them")
        in_class = _find(kind.__mro__, name)
        if isinstance(in_class, property) and isinstance(in_class.fget, FunctionType):
            return self._tracer.call_function(in_class.fget, (Module(self._tracer, place),), {})
        if name == "_modules":
            guards.forbid(f"tuple({place.attributes}['_modules']) != {tuple(module._modules)!r}")
            return MappingProxyType({key: self._child(place, key) for key in module._modules})
        if name == "forward" and _binding.is_bound(module):
            self.expect_fused(place)
            return self.method(place, name)
        if name in vars(module) and not hasattr(in_class, "__set__"):
            return self._own_attribute(place, name)
        if isinstance(in_class, (FunctionType, staticmethod)):
            guards.forbid(f"{name!r} in {place.attributes}")
            return self.method(place, name)
        if in_class is not MISS:
            return self._admit(name, in_class, f"{place.variable}.{name}")
        if kind.__getattr__ is not nn.Module.__getattr__:
            raise Untraceable(f"reads {name}, which {kind.__name__} computes")
        for table in ("_parameters", "_buffers"):
            if name in vars(module)[table]:
                source = f"{place.attributes}[{table!r}].get({name!r}, MISS)"
                return self._tensor(place, name, vars(module)[table][name], source)
        if name in module._modules:
            return self._child(place, name)
        self._check_in_time(name)
        guards.forbid(f"hasattr({place.variable}, {name!r})")
        raise AttributeError(f"{kind.__name__} has no attribute {name!r}")

    def expect_fused(self, place: Place) -> None:
        """The module's own ``forward`` is ours, and so does what its class's does."""
        ours = self._guards.name(_binding.is_bound_method)
        self._guards.forbid(f"not {ours}({place.attributes}.get('forward'))")

    def method(self, place: Place, name: str, after: type | None = None) -> Any:
        function = self.class_function(place, name, after)
        if isinstance(function, staticmethod):
            return Global(self._tracer, function.__func__)
        tracer, module = self._tracer, Module(self._tracer, place)
        return Method(tracer, lambda *a, **k: tracer.call_function(function, (module, *a), k))

    def class_function(self, place: Place, name: str, after: type | None = None) -> Any:
        classes = type(place.module).__mro__
        classes = classes[classes.index(after) + 1 :] if after else classes
        function = _find(classes, name)
        if not isinstance(function, (FunctionType, staticmethod)):
            raise Untraceable(f"calls {name}, which is not a plain method")
        owner = next(kind for kind in classes if name in vars(kind)) if after else classes[0]
        self._guards.identical(f"{self._guards.name(owner)}.{name}", getattr(owner, name))
        return function

    def item(self, place: Place, key: Any) -> Any:
        """``module[key]``. Positions are answered here, as PyTorch's code for them is involved."""
        function = self.class_function(place, "__getitem__")
        is_list = function is nn.ModuleList.__getitem__
        if is_list or (function is nn.Sequential.__getitem__ and type(key) is int):
            return list(self.attribute(place, "_modules").values())[key]
        return self.method(place, "__getitem__")(key)

    def member(self, owner: Any, name: str) -> Any:
        """An attribute of a Python module, a class or a function."""
        if not hasattr(owner, name):
            raise Untraceable(f"asks for {name}, which does not exist")
        value = getattr(owner, name)
        if isinstance(value, MethodType) and isinstance(value.__self__, type):
            return Global(self._tracer, value)  # Such as an autograd.Function's apply.
        # PyTorch's functions and dtypes stay what they are, unlike its switches.
        fixed = _is_torch(owner) and not isinstance(value, (bool, int, float, str, type(None)))
        return self._admit(name, value, None if fixed else f"{self._guards.name(owner)}.{name}")

    def _own_attribute(self, place: Place, name: str) -> Any:
        value, source = vars(place.module)[name], f"{place.attributes}.get({name!r}, MISS)"
        if isinstance(value, Tensor):
            self._check_in_time(name)
            return self._tensor(place, name, value, source)
        if name == "training":
            self.read_mode = True
            value = value if self._training is None else self._training
        is_setting = name == "training" or _known.is_stock(place.module)
        return self._admit(name, value, source, is_setting)

    def _tensor(self, place: Place, name: str, value: Tensor | None, source: str) -> Any:
        if value is None:
            return self._admit(name, None, source)
        if isinstance(place.module, _known.NORM_CLASSES) and name in place.module._buffers:
            raise Untraceable(f"reads a BatchNorm's {name}")
        self._guards.forbid(f"not isinstance({source}, {self._guards.name(Tensor)})")
        return self._tracer.tensor_attribute(place, name)

    def _child(self, parent: Place, name: str) -> Module | None:
        child = parent.module._modules[name]
        source = f"{parent.attributes}['_modules'].get({name!r}, MISS)"
        if child is None:
            self._guards.identical(source, None)
            return None
        path = f"{parent.path}.{name}".removeprefix(".")
        place = Place(child, path, self._variables.setdefault(path, f"m{len(self._variables)}"))
        self._guards.define(place.variable, source)
        self._guards.module(place)
        return Module(self._tracer, place)

    def _global(self, function: FunctionType, name: str) -> Any:
        if name in function.__globals__:
            source = f"{self._guards.name(function.__globals__)}.get({name!r}, MISS)"
            in_torch = _known.origin(function).startswith("torch.")
            return self._admit(name, function.__globals__[name], None if in_torch else source)
        replacements = {"isinstance": _isinstance, "super": _super, "getattr": _getattr}
        if name in replacements:
            return replacements[name]
        if name == "hasattr":
            return lambda owner, attribute: _getattr(owner, attribute, MISS) is not MISS
        value = getattr(builtins, name, None)
        if name == "print" or (isinstance(value, type) and issubclass(value, BaseException)):
            return Global(self._tracer, value)
        if value in _HARMLESS:
            return value
        raise Untraceable(f"uses {name}")

    def _admit(
        self, name: str, value: Any, source: str | None = None, is_setting: bool = False
    ) -> Any:
        """What traced code gets for a value from outside, which ``source`` reads in the guards."""
        if is_constant(value):
            if source is not None:
                if not is_setting:
                    self._check_in_time(name)
                self._guards.equal(source, copy.deepcopy(value))
            lent = copy.deepcopy(value)
            if lent is not value:
                self._lent.append((lent, value))
            return lent
        if not isinstance(value, _GLOBAL_TYPES) or _is_bound(value):
            raise Untraceable(f"reads {name}, a {type(value).__name__}")
        if source is not None:
            self._guards.identical(source, value)
        return value if value in _HARMLESS else Global(self._tracer, value)

    def _check_in_time(self, name: str) -> None:
        """Guards run first, so they cannot vouch for what unseen code may have changed since."""
        unseen = self._tracer.first_unseen
        if unseen is not None:
            raise Untraceable(f"reads {name} after calling {unseen.label}, which may change it")


def _find(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(kind)[name] for kind in classes if name in vars(kind)), MISS)


def _is_torch(owner: Any) -> bool:
    return isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] == "torch"


def _is_bound(value: Any) -> bool:
    """Whether it is a built-in method of an object, which a copy of the model may not share."""
    owner = value.__self__ if inspect.isbuiltin(value) else None
    return owner is not None and not isinstance(owner, (ModuleType, type))


def _isinstance(value: Any, classes: Any) -> bool:
    if isinstance(classes, tuple):
        return any(_isinstance(value, kind) for kind in classes)
    classes = classes.__subject__ if isinstance(classes, Global) else classes
    if isinstance(value, Module):
        return isinstance(value.__subject__.module, classes)
    asks_for_subclass = classes is not Tensor and isinstance(classes, type(Tensor))
    if isinstance(value, Value) and value.__subject__.known_type and not asks_for_subclass:
        return issubclass(value.__subject__.known_type, classes)
    if isinstance(value, (StandIn, MappingProxyType)):
        raise Untraceable("asks for a type known only at run time")
    return isinstance(value, classes)


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    if not isinstance(owner, (Module, Global)) or name.startswith("__"):
        raise Untraceable(f"looks up {name} by its name")
    return getattr(owner, name, *default)


def _super(*arguments: Any) -> Super:
    if arguments:
        after, module = arguments[0].__subject__, arguments[1]
    else:
        frame = sys._getframe(1)
        after, module = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    if not isinstance(module, Module):
        raise Untraceable("calls super() outside a module")
    return Super(module.__tracer__, (module.__subject__, after))

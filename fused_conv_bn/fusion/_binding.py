"""Gives one module other methods, which tools, copies and pickles take for its own."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NoReturn

from torch import nn
from torch.fx import GraphModule

STATE = "_fused_conv_bn_state"
State = dict[str, list[Any]]  # That attribute: by its name, a list for each new method's own use.
_Function = Callable[..., Any]

_OWN_COPYING = ("__reduce__", "__reduce_ex__", "__copy__")
_unfused: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class _Owner:
    """A module and one of its new methods. A strong reference would be a cycle, and keep a deleted
    model's weights on the GPU until the garbage collector runs."""

    def __init__(self, module: nn.Module, run: _Function, name: str) -> None:
        self.run, self.name = run, name
        self._kind, self._attributes = type(module), vars(module)
        self._reference = weakref.ref(module, functools.partial(_release, vars(module)))
        self._successor: nn.Module | None = None

    def module(self) -> nn.Module:
        module = self._reference()
        if module is not None:
            return module
        if self._successor is None:  # Only the method was kept, as in `fuse(Net()).forward(x)`.
            self._successor = object.__new__(self._kind)
            object.__setattr__(self._successor, "__dict__", self._attributes)
            if fused_methods(self._successor):
                bind(self._successor, self.run, self._attributes[STATE])
        return self._successor

    def plain(self) -> _Function:
        function: _Function = getattr(type(self.module()), self.name)
        return function


class _WeakMethod(functools.partial[Any]):
    """A function with an ``_Owner`` for ``self``. torch.compile traces a partial."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_WeakMethod":
        (owner,) = self.args
        module = copy.deepcopy(owner.module(), memo)
        return type(self)(self.func, _Owner(module, owner.run, owner.name))


class _Method(_WeakMethod):
    """Answers as the bound method of the class would, but that ``__func__`` fuses."""

    def __new__(cls, function: _Function, owner: Any) -> Any:
        if not isinstance(owner, _Owner):  # As in `type(method)(method.__func__, module)`.
            return MethodType(function, owner)
        method = super().__new__(cls, function, owner)
        # With attributes of its own, it also stays whole inside another partial.
        plain = owner.plain()
        method.__doc__, method.__module__ = plain.__doc__, plain.__module__
        return method

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return MethodType

    @property
    def __self__(self) -> nn.Module:
        module: nn.Module = self.args[0].module()
        return module

    @property
    def __func__(self) -> _Function:
        (owner,) = self.args
        return _method_function(owner.run, owner.name, owner.plain())

    @property
    def __wrapped__(self) -> MethodType:  # Leads to the source.
        return MethodType(self.args[0].plain(), self.__self__)

    @property
    def __closure__(self) -> Any:  # An older torch.compile asks the method for its function's.
        return self.__func__.__closure__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[0].plain(), name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MethodType):
            return NotImplemented
        return self.__self__ is other.__self__ and self.__func__ is other.__func__

    def __hash__(self) -> int:
        return hash(MethodType(self.__func__, self.__self__))

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:  # For a wrapper that has stored it under another name.
        return getattr, (self.__self__, self.args[0].name)


@functools.lru_cache(maxsize=1024)
def _method_function(run: _Function, name: str, plain: _Function) -> _Function:
    """Stands for ``plain``, the class's function, with any module for ``self``."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(type(self), name, None) is plain:
            return run(self, name, args, kwargs)
        return plain(self, *args, **kwargs)

    functools.update_wrapper(forward, plain)
    # Tools take their own wrappers off by following __wrapped__ to its end.
    del forward.__wrapped__  # type: ignore[attr-defined]
    forward.__signature__ = inspect.signature(plain)  # type: ignore[attr-defined]
    forward._fused_name = name  # type: ignore[attr-defined]
    return forward


def with_own_code(function: _Function, kind: type) -> _Function:
    """A copy for each class, since torch.compile allows each code object a few compilations."""
    return _copy_for(function, kind)


@functools.lru_cache(maxsize=1024)
def _copy_for(function: FunctionType, kind: type) -> _Function:
    return FunctionType(function.__code__.replace(), function.__globals__)


def _call(owner: _Owner, /, *args: Any, **kwargs: Any) -> Any:
    return owner.run(owner.module(), owner.name, args, kwargs)


_METHOD_CODE = _method_function(_call, "forward", _call).__code__


class _State(dict[str, Any]):
    """A module's state without our attributes. Only a deep copy binds the new module.

    A ``__deepcopy__`` on the module would not do: a wrapper that passes attributes on would
    offer it as its own, and be copied as the bare module.
    """

    owner: _Owner

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        module = self.owner.module()
        if id(module) in memo:
            bind(memo[id(module)], self.owner.run, _copied_state(module))
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _our_names(module: nn.Module) -> tuple[str, ...]:
    return STATE, *_METHODS, *_still_fused(module)


def _call_as_plain(module: nn.Module, name: str, *arguments: Any) -> Any:
    """For a method of its class that copies its attributes as they are."""
    attributes = vars(module)
    ours = {each: attributes.pop(each) for each in _our_names(module) if each in attributes}
    try:
        return getattr(type(module), name)(module, *arguments)
    finally:
        attributes.update(ours)


def _getstate(owner: _Owner) -> Any:
    """A pickle or a shallow copy is the plain module."""
    module = owner.module()
    state = type(module).__getstate__(module)
    if not isinstance(state, dict):
        return state
    ours = _our_names(module)
    plain = _State((name, value) for name, value in state.items() if name not in ours)
    plain.owner = owner
    return plain


def _reducing(name: str) -> _Function:
    """For a GraphModule, which does not ask ``__getstate__``."""
    return lambda owner, *arguments: _call_as_plain(owner.module(), name, *arguments)


def _deepcopy(owner: _Owner, memo: dict[int, Any]) -> nn.Module:
    """For a class that has its own."""
    module = owner.module()
    clone: nn.Module = _call_as_plain(module, "__deepcopy__", memo)
    if clone is not module:
        # No trace holds for another class, and each GraphModule has its own.
        state = _copied_state(module)
        bind(clone, owner.run, state if type(clone) is type(module) else {n: [] for n in state})
    return clone


def _replicate(owner: _Owner) -> nn.Module:
    module = owner.module()
    clone: nn.Module = type(module)._replicate_for_data_parallel(module)
    for name in _our_names(module):
        vars(clone).pop(name, None)
    if type(clone) is type(module):  # Or each step would trace it anew.
        bind(clone, owner.run, vars(module)[STATE])
    return clone


def _copied_state(module: nn.Module) -> State:
    return {name: list(items) for name, items in vars(module)[STATE].items()}


def _refuse_scripting(owner: _Owner) -> NoReturn:
    raise RuntimeError(
        f"torch.jit.script cannot take this {type(owner.module()).__name__}, which is fused. "
        "Call fused_conv_bn.unfuse(model) first."
    )


_METHODS: dict[str, _Function] = {
    "__getstate__": _getstate,
    "__deepcopy__": _deepcopy,
    "_replicate_for_data_parallel": _replicate,
    "__prepare_scriptable__": _refuse_scripting,
    **{name: _reducing(name) for name in ("__reduce__", "__reduce_package__")},
}


def _needs(kind: type, name: str) -> bool:
    if name.startswith("__reduce"):
        return issubclass(kind, GraphModule)
    return name != "__deepcopy__" or hasattr(kind, name)


def _release(attributes: dict[str, Any], _: object = None) -> None:
    """Takes away the methods that are bound to the module with these attributes."""
    for name in (*attributes.get(STATE, ()), *_METHODS):
        method = attributes.get(name)
        if isinstance(method, _WeakMethod) and method.args[0]._attributes is attributes:
            del attributes[name]


def _still_fused(module: nn.Module) -> list[str]:
    return [name for name in vars(module).get(STATE, ()) if not is_replaced(module, name)]


def is_replaced(module: nn.Module, name: str) -> bool:
    """Whether this method may do something else than its class's.

    A tool that takes its wrapper off leaves the class's function, or ours, bound to the module.
    """
    if name not in vars(module) or is_fused_method(module, name):
        return False
    return bool(vars(module)[name] != MethodType(getattr(type(module), name), module))


def redirection(module: nn.Module) -> str | None:
    """The name of another of its methods that it has put in the place of ``forward``."""
    value: Any = vars(module).get("forward")
    if type(value) is _Method:
        name, is_own = value.args[0].name, value.__self__ is module
    elif type(value) is MethodType and type(value.__func__) is FunctionType:
        name = value.__func__.__name__
        is_own = value.__self__ is module and value.__func__ is getattr(type(module), name, None)
    else:
        return None
    return name if is_own and name != "forward" else None


def obstacle(module: nn.Module, name: str) -> str | None:
    if is_replaced(module, name):
        return f"its {name} was replaced"
    kind = type(module)
    usual = GraphModule if issubclass(kind, GraphModule) else object
    if any(getattr(kind, each, None) is not getattr(usual, each, None) for each in _OWN_COPYING):
        return "its class has its own way of being copied"
    return None


def bind(module: nn.Module, run: _Function, state: State) -> None:
    """Each method that ``state`` names becomes ``run(module, name, args, kwargs)``.

    A wrapper that is in a method's place stays there.
    """
    unbind(module)
    attributes = vars(module)
    for name in state:
        if not is_replaced(module, name):
            owner = _Owner(module, run, name)
            attributes[name] = _Method(with_own_code(_call, type(module)), owner)
    if (name := redirection(module) or "") in state and not is_replaced(module, name):
        attributes["forward"] = attributes[name]
    attributes[STATE], owner = state, _Owner(module, run, "forward")
    for name, function in _METHODS.items():
        if _needs(type(module), name):
            attributes[name] = _WeakMethod(function, owner)


def unbind(module: nn.Module) -> None:
    if fused_methods(module):
        if name := redirection(module):
            vars(module)["forward"] = MethodType(getattr(type(module), name), module)
        for name in _our_names(module):
            vars(module).pop(name, None)


def mark_unfused(module: nn.Module, unfused: bool) -> None:
    """A fused parent calls a module with that mark, and does not look inside it."""
    if unfused:
        _unfused[id(module)] = module
    else:
        _unfused.pop(id(module), None)


def fused_methods(module: nn.Module) -> State:
    """They may since have been wrapped."""
    state: State = module.__dict__.get(STATE, {})
    return state


def is_fused_method(module: nn.Module, name: str) -> bool:
    """Whether its attribute of this name is our method of that name, bound to this module."""
    value = module.__dict__.get(name)
    if isinstance(value, functools.partial):  # torch.compile takes it for this or for a method.
        owner = value.args[0] if len(value.args) == 1 else None
        return type(owner) is _Owner and owner.name == name and owner.module() is module
    if not isinstance(value, MethodType) or value.__self__ is not module:
        return False
    function: Any = value.__func__
    is_ours = isinstance(function, FunctionType) and function.__code__ is _METHOD_CODE
    return is_ours and function._fused_name == name


def was_unfused(module: nn.Module) -> bool:
    return id(module) in _unfused

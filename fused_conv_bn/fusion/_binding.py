"""Gives one module another forward, in a way that copies, pickles and deletion do not notice."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

from torch import nn

_OWN_COPYING = ("__reduce__", "__reduce_ex__", "__copy__")
_unfused: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class Owner:
    """A module and its forward's state. A strong reference would be a cycle, and keep a deleted
    model's weights on the GPU until the garbage collector runs."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], state: list[Any]) -> None:
        self.forward, self.state = forward, state
        self._kind, self._attributes = type(module), vars(module)
        self._reference = weakref.ref(module, functools.partial(_release, vars(module)))

    def module(self) -> nn.Module:
        module = self._reference()
        if module is None:  # Only the method was kept, as in `fuse(Net()).forward(x)`.
            module = object.__new__(self._kind)
            object.__setattr__(module, "__dict__", self._attributes)
        return module


class Bound(functools.partial[Any]):
    """A method of one module, with an ``Owner`` for ``self``. torch.compile traces a partial."""

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._unfused())

    @property
    def __code__(self) -> CodeType:  # torch.export reads it in some releases.
        return self._unfused().__code__

    def _unfused(self) -> MethodType:
        module = self.args[0].module()
        return MethodType(type(module).forward, module)

    # These two serve a wrapper that has stored the module's forward under another name.
    def __reduce__(self) -> Any:
        return self._unfused().__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Bound":
        owner = self.args[0]
        clone = copy.deepcopy(owner.module(), memo)
        return Bound(self.func, Owner(clone, owner.forward, list(owner.state)))


def _getstate(owner: Owner) -> Any:
    """A pickle or a shallow copy is the plain module."""
    module = owner.module()
    state = type(module).__getstate__(module)
    if not isinstance(state, dict):
        return state
    return {name: value for name, value in state.items() if not _is_ours(name, value)}


def _deepcopy(owner: Owner, memo: dict[int, Any]) -> nn.Module:
    module = owner.module()
    clone: nn.Module
    if hasattr(type(module), "__deepcopy__"):
        clone = type(module).__deepcopy__(module, memo)  # type: ignore[attr-defined]
    else:
        clone = copy._reconstruct(module, memo, *module.__reduce_ex__(4))  # type: ignore[attr-defined]
    return _rebound(owner, clone)


def _replicate(owner: Owner) -> nn.Module:
    module = owner.module()
    replica = type(module)._replicate_for_data_parallel(module)
    return _rebound(owner, replica, shares_state=True)


def _rebound(owner: Owner, clone: nn.Module, shares_state: bool = False) -> nn.Module:
    _release(vars(clone))
    if "forward" not in vars(clone):
        bind(clone, owner.forward, owner.state if shares_state else list(owner.state))
    return clone


_METHODS: dict[str, Callable[..., Any]] = {
    "__getstate__": _getstate,
    "__deepcopy__": _deepcopy,
    "_replicate_for_data_parallel": _replicate,
}


def _is_ours(name: str, value: Any) -> bool:
    return isinstance(value, Bound) and (name == "forward" or name in _METHODS)


def _release(attributes: dict[str, Any], _: object = None) -> None:
    for name in ("forward", *_METHODS):
        if isinstance(attributes.get(name), Bound):
            del attributes[name]


def obstacle(module: nn.Module) -> str | None:
    if "forward" in vars(module) and not is_bound(module):
        return "its forward was replaced"
    kind = type(module)
    if any(getattr(kind, name, None) is not getattr(object, name, None) for name in _OWN_COPYING):
        return "its class has its own way of being copied"
    return None


def bind(module: nn.Module, forward: Callable[..., Any], state: list[Any]) -> None:
    """``forward`` will be called with the module's ``Owner`` first."""
    owner = Owner(module, forward, state)
    for name, function in {"forward": forward, **_METHODS}.items():
        vars(module)[name] = Bound(function, owner)


def unbind(module: nn.Module, for_good: bool) -> None:
    """With ``for_good``, a fused parent will call the module, and not look inside it."""
    _release(vars(module))
    if for_good:
        _unfused[id(module)] = module
    else:
        _unfused.pop(id(module), None)


def is_bound(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), Bound)


def is_bound_method(value: Any) -> bool:
    """Whether it is a ``Bound``. torch.compile takes one for a plain partial."""
    if not isinstance(value, functools.partial):
        return False
    return len(value.args) == 1 and type(value.args[0]) is Owner


def was_unfused(module: nn.Module) -> bool:
    return id(module) in _unfused

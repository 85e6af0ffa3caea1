"""How the standard library's wrappers are rebuilt, since pickle can only send them by name.

Each reducer gives a function that makes the wrapper, its arguments, and the wrapper's state with a
function that sets it. A cache starts empty.
"""

import functools
import typing
from collections.abc import Callable
from types import FunctionType
from typing import Any, Final, NamedTuple


def _set_attributes(wrapper: object, attributes: dict[str, Any]) -> None:
    vars(wrapper).update(attributes)


class Recipe(NamedTuple):
    make: Callable[..., Any]
    args: tuple[Any, ...]
    state: Any = None
    fill: Callable[[Any, Any], object] = _set_attributes


_Cached: Final = type(functools.cache(int))
_DISPATCHING_CODE: Final = functools.singledispatch(int).__code__  # type: ignore[attr-defined]
_DISPATCH_ATTRIBUTES: Final = ("register", "dispatch", "registry", "_clear_cache")
WRAPPER_TYPES: Final = frozenset(
    {_Cached, functools.cached_property, functools.singledispatchmethod, typing.NewType}
)


def recipe_for(wrapper: Any) -> Recipe | None:
    """None if it is no such wrapper."""
    kind = type(wrapper)
    if kind is FunctionType and wrapper.__code__ is _DISPATCHING_CODE:
        state = (dict(wrapper.registry), _attributes(wrapper, *_DISPATCH_ATTRIBUTES))
        return Recipe(functools.singledispatch, (wrapper.__wrapped__,), state, _fill_dispatcher)
    if kind is _Cached:
        args = (wrapper.__wrapped__, wrapper.cache_parameters())
        return Recipe(_make_cached, args, _attributes(wrapper, "cache_parameters"))
    if kind is functools.cached_property:
        return Recipe(kind, (wrapper.func,), _attributes(wrapper, "lock"))
    if kind is functools.singledispatchmethod:
        return Recipe(kind, (wrapper.func,), dict(wrapper.dispatcher.registry), _register_all)
    if kind is typing.NewType:
        return Recipe(kind, (wrapper.__name__, wrapper.__supertype__), vars(wrapper))
    return None


def _attributes(wrapper: object, *left_out: str) -> dict[str, Any]:
    return {name: value for name, value in vars(wrapper).items() if name not in left_out}


def _make_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register_all(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)


def _fill_dispatcher(dispatcher: Any, state: tuple[dict[type, Any], dict[str, Any]]) -> None:
    registry, attributes = state
    _register_all(dispatcher, registry)
    functools.update_wrapper(dispatcher, dispatcher.__wrapped__, updated=())
    _set_attributes(dispatcher, attributes)

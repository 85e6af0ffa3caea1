"""What a caller needs to know of an actor class. It travels with a mesh; the class does not."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

from monarch.actor._decorators import EndpointProperty

Parameters = tuple[tuple[str, int, bool], ...] | None  # name, kind, has a default; None if unknown

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Method(NamedTuple):
    name: str
    parameters: Parameters  # after `self`
    is_endpoint: bool
    explicit_port: bool


Interface = dict[str, Method]


def describe(cls: type) -> Interface:
    interface = {}
    for name in dir(cls):
        member = _lookup(cls, name)
        if isinstance(member, EndpointProperty):
            parameters = parameters_of(member._method)
            interface[name] = Method(name, parameters, True, member._explicit_response_port)
        elif inspect.isfunction(member) and not name.startswith("__"):
            interface[name] = Method(name, parameters_of(member), False, False)
    return interface


def _lookup(cls: type, name: str) -> object:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def parameters_of(method: Callable[..., Any]) -> Parameters:
    try:
        parameters = inspect.signature(method).parameters.values()
    except (TypeError, ValueError):
        return None
    return without_first(tuple((p.name, int(p.kind), p.default is not p.empty) for p in parameters))


def without_first(parameters: Parameters) -> Parameters:
    return parameters[1:] if parameters and parameters[0][1] in _POSITIONAL else parameters


def check_arguments(
    what: str, parameters: Parameters, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    if parameters is None:
        return
    signature = inspect.Signature(
        [
            Parameter(name, kind, default=... if optional else Parameter.empty)  # type: ignore[arg-type]
            for name, kind, optional in parameters
        ]
    )
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{what}: {error}") from None

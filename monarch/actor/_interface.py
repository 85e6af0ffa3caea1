"""What a caller needs to know of an actor class. It travels with a mesh; the class does not."""

import inspect
import pickle
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

import cloudpickle

from monarch.actor._decorators import EndpointProperty
from monarch.runtime.proc.serving import is_async

Parameters = tuple[tuple[str, int, bool], ...] | None  # name, kind, has a default; None if unknown

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Propagator:
    """It travels sealed, so that a holder of the mesh imports nothing for it until `rref`."""

    def __init__(self, propagate: object, sealed: bytes | None = None) -> None:
        self._propagate = propagate
        self._sealed = sealed

    def get(self) -> object:
        return self._propagate if self._sealed is None else pickle.loads(self._sealed)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return Propagator, (None, self._sealed or cloudpickle.dumps(self._propagate))
        except Exception:
            return Propagator, (None,)  # the other adverbs must still work


class Method(NamedTuple):
    name: str
    parameters: Parameters  # after `self`
    is_endpoint: bool
    explicit_port: bool
    propagator: Propagator | None = None
    can_be_held_up: bool = False  # by an async endpoint that keeps its turn while it waits


Interface = dict[str, Method]


def describe(cls: type, interleave: bool = True) -> Interface:
    members = {name: _lookup(cls, name) for name in dir(cls)}
    can_be_held_up = not interleave and any(
        isinstance(it, EndpointProperty) and not it._concurrent and is_async(it._method)
        for it in members.values()
    )
    interface = {}
    for name, member in members.items():
        if isinstance(member, EndpointProperty):
            parameters = parameters_of(member._method)
            propagator = None if member._propagate is None else Propagator(member._propagate)
            explicit_port = member._explicit_response_port
            interface[name] = Method(
                name, parameters, True, explicit_port, propagator, can_be_held_up
            )
        elif inspect.isfunction(member) and not name.startswith("__"):
            interface[name] = Method(
                name, parameters_of(member), False, False, None, can_be_held_up
            )
    return interface


def _lookup(cls: type, name: str) -> object:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def parameters_of(method: Callable[..., Any]) -> Parameters:
    try:
        # A decorator may supply or take arguments, so only its own signature can be trusted.
        parameters = inspect.signature(method, follow_wrapped=False).parameters.values()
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

"""A user's own spans. They go to OpenTelemetry, and also into the history if telemetry is on."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, TypeVar, overload

from monarch.runtime.errors import ProcHalted, headline
from monarch.telemetry import _fields, _probe
from monarch.telemetry._extra import library
from monarch.telemetry._records import SpanEnded

F = TypeVar("F", bound=Callable[..., Any])


def span(name: str, /, **attributes: Any) -> AbstractContextManager[Any]:
    """Returns a context manager that traces a block, as in `with span("load", batch=3):`.

    It gives an OpenTelemetry span, which goes to your own exporter if you have set one up. With
    telemetry on it is also a row of `spans`, and the parent of the spans in the endpoints that the
    block calls.

    Args:
        name: What the block does. Ranks are compared by it, so keep what varies out of it.
        **attributes: Values to keep with the span.

    Raises:
        ModuleNotFoundError: The `telemetry` extra is not installed.
    """
    if not isinstance(name, str):
        raise TypeError(f"a span's name is a string, not {name!r:.100}")
    return _Block(name, attributes)


@overload
def traced(fn: F, *, name: str | None = None) -> F: ...
@overload
def traced(fn: None = None, *, name: str | None = None) -> Callable[[F], F]: ...


def traced(fn: Any = None, *, name: str | None = None) -> Any:
    """Decorates a function, sync or async, so that each call of it is a `span`.

    On an endpoint it goes below `@endpoint`.

    Args:
        fn: The function. Leave it out to give a name, as in `@traced(name="step")`.
        name: The span's name; by default, the function's.
    """
    if fn is None:
        return functools.partial(traced, name=name)
    if not (callable(fn) and hasattr(fn, "__name__")) or isinstance(fn, type | staticmethod):
        raise TypeError(
            f"traced takes a function, not {fn!r:.100}. Put it below any other decorator, and give"
            ' a name as traced(name="...")'
        )
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{fn.__name__} is a generator, whose call does no work: use span in it")
    title = fn.__name__ if name is None else name

    async def traced_async(*args: Any, **kwargs: Any) -> Any:
        with span(title):
            return await fn(*args, **kwargs)

    def traced_sync(*args: Any, **kwargs: Any) -> Any:
        with span(title):
            return fn(*args, **kwargs)

    return functools.wraps(fn)(traced_async if inspect.iscoroutinefunction(fn) else traced_sync)


class _Block:
    def __init__(self, name: str, attributes: dict[str, Any]) -> None:
        self._trace = library("opentelemetry.trace")
        library("opentelemetry.propagate")  # now, and not under the lock when a call needs it
        self._name = name
        self._attributes = attributes

    def __enter__(self) -> Any:
        trace = self._trace
        self._here = _probe.here()
        self._parent = parent = trace.get_current_span().get_span_context()
        self._span = trace.get_tracer("monarch").start_span(self._name, attributes=self._attributes)
        if self._here is not None:
            probe = self._here[0]
            self._started_ns = probe.now_ns()
            if (ids := self._span.get_span_context()).span_id == parent.span_id:
                # There is no SDK to give it an id. Installing one is for the user to do.
                number = next(probe.numbers)
                trace_id = parent.trace_id or number << 64 | number
                flags = parent.trace_flags if parent.is_valid else trace.TraceFlags(1)
                ids = trace.SpanContext(trace_id, number, False, flags, parent.trace_state)
                self._span = _own_span_class()(ids, self._attributes)
        self._use = trace.use_span(self._span, end_on_exit=True)
        return self._use.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._use.__exit__(kind, error, traceback)
        if self._here is None or isinstance(error, ProcHalted):
            return
        probe, instance = self._here
        name, now_ns = self._name[: _fields.NAME_CHARACTERS_MAX], probe.now_ns()
        if probe.may_add("spans"):
            ids = self._span.get_span_context()
            ended = SpanEnded(
                now_ns // 1000,
                probe.member_of(instance),
                f"{ids.span_id:016x}",
                f"{self._parent.span_id:016x}" if self._parent.is_valid else None,
                f"{ids.trace_id:032x}",
                name,
                _fields.to_json({**self._attributes, **getattr(self._span, "attributes", {})}),
                self._started_ns // 1000,
                None if error is None else headline(error),
            )
            probe.add(ended)
        probe.time_span(instance, name, now_ns - self._started_ns, error is not None)


@functools.cache
def _own_span_class() -> Any:
    class OwnSpan(library("opentelemetry.trace").NonRecordingSpan):  # type: ignore[misc]
        def __init__(self, ids: object, attributes: Mapping[str, Any]) -> None:
            super().__init__(ids)
            self.attributes = dict(attributes)

        def is_recording(self) -> bool:
            return True

        def set_attribute(self, key: str, value: object) -> None:
            self.attributes[key] = value

        def set_attributes(self, attributes: Mapping[str, Any]) -> None:
            self.attributes.update(attributes)

    return OwnSpan

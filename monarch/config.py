"""Timeouts and limits. A change applies to this process and to the procs that it starts later."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from monarch.runtime.proc import context
from monarch.runtime.settings import TABLE, ChannelTransport

__all__ = [
    "ChannelTransport",
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
    "parametrize_config",
    "parametrize_config_pointwise",
]

Test = TypeVar("Test", bound=Callable[..., Any])


def configure(**changes: Any) -> None:
    """Changes settings, for this process and for the procs that it starts afterwards.

    Args:
        **changes: The new values by name, such as `stop_timeout="1m"`. docs/configuration.md lists
            the settings. An unknown name is stored, with a warning.

    Raises:
        ValueError: A value is bad, in which case nothing is changed.
    """
    context.settings().update(changes)


@contextlib.contextmanager
def configured(**changes: Any) -> Iterator[dict[str, Any]]:
    """Changes settings as `configure` does, until the end of a `with` block.

    Args:
        **changes: The new values by name.

    Yields:
        Every setting, as `get_global_config` gives them.

    Raises:
        ValueError: A value is bad, in which case nothing is changed.
    """
    before = context.settings().overrides
    try:
        context.settings().update(changes, stacklevel=4)
        yield get_global_config()
    finally:
        context.settings().reset(before)


def get_global_config() -> dict[str, Any]:
    """Returns a dict of every setting, with its default or the value that it was given."""
    return {key: default for key, (default, _) in TABLE.items()} | context.settings().overrides


def get_runtime_config() -> dict[str, Any]:
    """Returns a dict of only the settings that have been given a value."""
    return dict(context.settings().overrides)


def clear_runtime_config() -> None:
    """Puts every setting back to its default."""
    context.settings().reset({})


def parametrize_config(**options: Iterable[Any]) -> Callable[[Test], Test]:
    """Returns a decorator that runs a pytest test under every combination of some settings.

    The settings hold while the test's body runs, and not while its fixtures are set up.

    Args:
        **options: For each setting, the values to try, as in `actor_queue_dispatch=[True, False]`.

    Raises:
        ValueError: There is no setting, or one has no values.
    """
    return _under_each(list(options), itertools.product(*_values_to_try(options)))


def parametrize_config_pointwise(**options: Iterable[Any]) -> Callable[[Test], Test]:
    """Returns a decorator that runs a pytest test with the first value of every setting, then with
    the second of each, and so on.

    Args:
        **options: For each setting, the values to try.

    Raises:
        ValueError: There is no setting, or their numbers of values are zero or differ.
    """
    columns = _values_to_try(options)
    if len(set(map(len, columns))) > 1:
        lengths = dict(zip(options, map(len, columns), strict=True))
        raise ValueError(f"every setting needs the same number of values, but they have {lengths}")
    return _under_each(list(options), zip(*columns, strict=True))


def _values_to_try(options: dict[str, Iterable[Any]]) -> list[list[Any]]:
    if not options:
        raise ValueError("give at least one setting, with the values to try")
    columns = []
    for key, values in options.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"{key} needs a list of the values to try, such as [{values!r}]")
        # Every process of a parallel run must collect the tests in the same order.
        columns.append(sorted(values, key=repr) if isinstance(values, set) else list(values))
        if not columns[-1]:
            raise ValueError(f"{key} has no values to try")
    return columns


def _under_each(keys: list[str], rows: Iterable[Iterable[Any]]) -> Callable[[Test], Test]:
    cases = [dict(zip(keys, row, strict=True)) for row in rows]
    ids = ["-".join(f"{key}={value}" for key, value in case.items()) for case in cases]
    name = "_".join(["_config", *keys])  # the parameter by which pytest passes a case

    def decorate(test: Test) -> Test:
        import pytest

        def run(*args: Any, **kwargs: Any) -> Any:
            with configured(**kwargs.pop(name)):
                return test(*args, **kwargs)

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            with configured(**kwargs.pop(name)):
                return await test(*args, **kwargs)

        wrapper: Any = functools.wraps(test)(
            run_async if inspect.iscoroutinefunction(test) else run
        )
        parameters = [*inspect.signature(test).parameters.values()]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY))
        wrapper.__signature__ = inspect.Signature(sorted(parameters, key=lambda it: it.kind))
        decorated: Test = pytest.mark.parametrize(name, cases, ids=ids)(wrapper)
        return decorated

    return decorate

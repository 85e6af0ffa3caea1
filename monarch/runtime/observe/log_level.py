"""Writes a proc's log records to its stderr, from the level that `logging_option` gave it.

Procs may share the `logging` module, so this cannot be a handler or a level on the root logger.
"""

import contextlib
import logging
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any, Final

from monarch.runtime.observe.shared_output import is_console
from monarch.runtime.proc import Proc, context

_PLAIN: Final = logging.Formatter(logging.BASIC_FORMAT)


def set_level(proc: Proc, level: int) -> None:
    _install()
    proc.log_level = level


def _level() -> int | None:
    instance = context.running()
    return None if instance is None else instance.proc.log_level


def _lineage(logger: Any) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent


def _handlers(logger: logging.Logger) -> Iterator[logging.Handler]:
    for each in _lineage(logger):
        yield from each.handlers
        if not each.propagate:
            return


@cache
def _install() -> None:
    was_enabled, call_handlers = logging.Logger.isEnabledFor, logging.Logger.callHandlers

    def is_enabled(logger: logging.Logger, level: int) -> bool:
        if was_enabled(logger, level):
            return True
        wanted = _level()
        if wanted is None or level < wanted or logger.disabled or logger.manager.disable >= level:
            return False
        # A library that has turned itself down stays down.
        return not any(each.level for each in _lineage(logger) if each is not logging.root)

    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        if (wanted := _level()) is None:
            return call_handlers(logger, record)
        console = None
        for handler in _handlers(logger):
            if isinstance(handler, logging.StreamHandler) and is_console(handler.stream):
                console = console or handler  # it lends its format, so that a record shows once
            elif record.levelno >= handler.level and was_enabled(logger, record.levelno):
                handler.handle(record)
        if record.levelno >= wanted and (console is None or console.filter(record)):
            try:
                sys.stderr.write(f"{(console or _PLAIN).format(record)}\n")
            except Exception:
                with contextlib.suppress(ValueError):  # stderr is closed
                    logging.Handler().handleError(record)

    logging.Logger.isEnabledFor = is_enabled  # type: ignore[method-assign,assignment]
    logging.Logger.callHandlers = handle  # type: ignore[method-assign,assignment]

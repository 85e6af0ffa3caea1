"""Starts each log record that an actor or the controller makes with its name."""

import logging
import sys
from functools import cache
from typing import Any

from monarch.runtime.proc import context


@cache
def install() -> None:
    make_record = logging.getLogRecordFactory()

    def make_prefixed_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        actor = context.running()
        if actor is None:
            return record
        if actor.creator is None and (actor.name != "root" or record.name == "monarch"):
            return record  # of a launched proc outside its actors, or of the runtime itself
        # Any other message is data for some handler, which text would spoil.
        is_text = isinstance(record.msg, str | BaseException)
        is_wanted = actor.proc.settings.prefix_python_logs_with_actor
        if is_wanted and is_text and record.msg != "" and _is_for_people(record.name):
            prefix = f"[actor={actor}] "
            record.msg = (prefix.replace("%", "%%") if record.args else prefix) + str(record.msg)
        return record

    logging.setLogRecordFactory(make_prefixed_record)


def _is_for_people(name: str) -> bool:
    """A logger that reaches neither the root nor the console writes data, as TORCH_TRACE's does."""
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    logger = logging.root.manager.loggerDict.get(name)
    while isinstance(logger, logging.Logger):
        if any(getattr(handler, "stream", False) in consoles for handler in logger.handlers):
            return True
        if not logger.propagate:
            return False
        logger = logger.parent
    return True

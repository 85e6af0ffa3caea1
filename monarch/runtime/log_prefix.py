"""Starts each log record that an actor makes with that actor's name."""

import logging
from functools import cache
from typing import Any

from monarch.runtime import context
from monarch.runtime.settings import settings


@cache
def install() -> None:
    make_record = logging.getLogRecordFactory()

    def make_prefixed_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        actor = context.instance_var.get()
        in_actor = actor is not None and actor.creator is not None
        # Any other message is data for some handler, which text would spoil.
        if in_actor and settings.prefix_python_logs_with_actor and isinstance(record.msg, str):
            prefix = f"[actor={actor}] "
            record.msg = (prefix.replace("%", "%%") if record.args else prefix) + record.msg
        return record

    logging.setLogRecordFactory(make_prefixed_record)

"""Starts each log record that an actor makes with that actor's name."""

import logging
from functools import cache
from typing import Any

from monarch.runtime.proc import context


@cache
def install() -> None:
    make_record = logging.getLogRecordFactory()

    def make_prefixed_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        actor = context.instance_var.get()
        if actor is None or actor.creator is None:
            return record
        # Any other message is data for some handler, which text would spoil.
        is_text = isinstance(record.msg, str | BaseException)
        if is_text and actor.proc.settings.prefix_python_logs_with_actor:
            prefix = f"[actor={actor}] "
            record.msg = (prefix.replace("%", "%%") if record.args else prefix) + str(record.msg)
        return record

    logging.setLogRecordFactory(make_prefixed_record)

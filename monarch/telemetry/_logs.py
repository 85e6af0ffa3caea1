"""Log records as rows of `events`."""

import logging
import traceback
from functools import cache
from typing import Any, Final
from weakref import WeakSet

from monarch._public import public
from monarch.telemetry import _carrying, _fields, _probe
from monarch.telemetry._records import Logged

_KEPT_UNASKED: Final = logging.INFO  # below it, libraries log data and not messages
_seen: WeakSet[logging.LogRecord] = WeakSet()


@public("monarch.telemetry")
class TracingForwarder(logging.Handler):
    """A logging handler that sends records to the `events` table, while telemetry is on.

    Records of level INFO and above get there without it, so it adds those below, and those that
    come from another process. No record is kept twice.

    Args:
        level: The least level that it passes on.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if record not in _seen:
            _keep(record)


@cache
def capture() -> None:
    """Not by a handler on the root logger, which would silence warnings and `basicConfig`."""
    make_record = logging.getLogRecordFactory()

    def make_kept_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if (record.levelno or 0) >= _KEPT_UNASKED:
            _keep(record)
        return record

    logging.setLogRecordFactory(make_kept_record)


def _keep(record: logging.LogRecord) -> None:
    if (here := _probe.here()) is None:
        return
    probe, instance = here
    _seen.add(record)
    if not probe.may_add("events"):
        return
    try:
        fields = {"message": record.getMessage().removeprefix(f"[actor={instance}] ")}
    except Exception:  # a handler will say what is wrong with it
        fields = {"message": record.msg}
    if isinstance(record.exc_info, tuple) and (error := record.exc_info[1]) is not None:
        fields["traceback"] = "".join(traceback.format_exception(error))
    logged = Logged(
        probe.now_ns() // 1000,
        probe.member_of(instance),
        str(record.name),
        str(record.levelname),
        _fields.to_json(fields),
        _carrying.current_span_id(),
        str(record.pathname),
        int(record.lineno or 0),
    )
    (probe.add_in_haste if record.levelno >= logging.WARNING else probe.add)(logged)

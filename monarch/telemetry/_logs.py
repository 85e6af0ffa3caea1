"""Log records and forwarded output as rows of `events`."""

import logging
import traceback
from functools import cache
from typing import Any, Final
from weakref import WeakSet

from monarch._public import public
from monarch.runtime.observe import LINES, Line, ProcQuestions
from monarch.runtime.proc import Proc
from monarch.telemetry import _carrying, _fields, _probe
from monarch.telemetry._records import Logged, Printed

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


def keep_forwarded_lines(proc: Proc, probe: _probe.Probe) -> None:
    topics = proc.feature(ProcQuestions).topics
    print_lines = topics[LINES]

    def keep(answer: Any, lines: Any, *rest: Any) -> None:
        for line in map(Line._make, lines):
            if probe.may_add("events"):
                text = _fields.to_json({"message": line.text})
                probe.add(Printed(probe.now_ns() // 1000, line.mesh, line.rank, line.stream, text))
        print_lines(answer, lines, *rest)

    topics[LINES] = keep

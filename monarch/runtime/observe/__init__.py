"""Looking inside a running job: status, forwarded output and traces.

`questions` carries requests that a node answers whatever its actors are doing, and `status` and the
`log_` modules are built on it. `recorder` and `trace` keep events, and `timeline` draws them.

Threads: questions are answered on the I/O thread. The controller prints forwarded lines on a thread
of its own, and a recorder is called on whichever thread sends or runs a call.

Lock: hold it to ask a question. Answers and recorders take it for themselves.
"""

from monarch.runtime.observe import stacks
from monarch.runtime.observe.event import Event
from monarch.runtime.observe.log_forwarding import LINES, LOGGING, Line, LogForwarder
from monarch.runtime.observe.log_printer import rank_list
from monarch.runtime.observe.proc_questions import TELEMETRY, ProcQuestions, answer_questions
from monarch.runtime.observe.questions import Questions
from monarch.runtime.observe.recorder import Collector, record_if_asked
from monarch.runtime.observe.shared_output import SharedProcessInspector, write_to_pipe
from monarch.runtime.observe.status import (
    STATUS,
    ActorReport,
    HostSurvey,
    ProcReport,
    Sighting,
    hosts_used_by,
)
from monarch.runtime.observe.trace import BATCH_EVENTS, Record, Trace

__all__ = [
    "BATCH_EVENTS",
    "LINES",
    "LOGGING",
    "STATUS",
    "TELEMETRY",
    "ActorReport",
    "Collector",
    "Event",
    "HostSurvey",
    "Line",
    "LogForwarder",
    "ProcQuestions",
    "ProcReport",
    "Questions",
    "Record",
    "SharedProcessInspector",
    "Sighting",
    "Trace",
    "answer_questions",
    "hosts_used_by",
    "rank_list",
    "record_if_asked",
    "stacks",
    "write_to_pipe",
]

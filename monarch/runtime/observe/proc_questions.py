"""The questions that a proc answers. Most are never asked any, so this is made on demand."""

from functools import partial
from typing import Final

from monarch.runtime.messages import Question
from monarch.runtime.observe import log_level
from monarch.runtime.observe.log_forwarding import LINES, LOGGING, STARTED
from monarch.runtime.observe.log_printer import LogPrinter
from monarch.runtime.observe.questions import Answer, Questions
from monarch.runtime.observe.status import STATUS, describe_proc
from monarch.runtime.proc import Proc

TELEMETRY: Final = "telemetry"


class ProcQuestions(Questions):
    def __init__(self, proc: Proc) -> None:
        super().__init__(proc.mailbox)
        self._proc = proc
        self.topics |= {
            STATUS: partial(describe_proc, proc),
            STARTED: lambda answer: answer(None),
            LOGGING: self._set_logging,
            LINES: lambda *batch: proc.feature(LogPrinter).accept(*batch),
            TELEMETRY: lambda answer, *_: answer(None),  # until this proc has some
        }

    def _set_logging(self, answer: Answer, level: int, pipe: str | None, stream: bool) -> None:
        """Answers with the problem, if any."""
        log_level.set_level(self._proc, level)
        try:
            if pipe is not None:
                self._proc.backend.inspector.redirect_output(pipe, stream)
        except OSError as error:
            answer(str(error))
        else:
            answer(None)


def answer_questions(proc: Proc) -> None:
    """Makes a proc answer questions. Call it before its mailbox opens."""

    def on_first_question(asker: str, question: Question) -> None:
        proc.feature(ProcQuestions).on_question(asker, question)

    proc.mailbox.on(Question, on_first_question)

"""Questions between nodes. They are answered on the I/O thread, whatever the actors are doing."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

from monarch.runtime import ids
from monarch.runtime.errors import Cause
from monarch.runtime.messages import Question, QuestionAnswered
from monarch.runtime.proc.pickling import INLINE_BYTES_MAX
from monarch.runtime.seam import Cancellable
from monarch.runtime.transport import Mailbox
from monarch.runtime.util import Payload, unpack

Answer = Callable[[Any], None]
_LANE: Final = "questions"


@dataclass
class _Round:
    silent: dict[str, None]
    then: Callable[[dict[str, Any]], None]
    answers: dict[str, Any] = field(default_factory=dict)
    timer: Cancellable | None = None


class Questions:
    """Questions and answers are what msgpack can carry. Hold the mailbox's lock."""

    def __init__(self, mailbox: Mailbox) -> None:
        # Each gets an `Answer`, to call once, and then the question's arguments.
        self.topics: dict[str, Callable[..., None]] = {}
        self._mailbox = mailbox
        self._numbers = itertools.count()
        self._rounds: dict[int, _Round] = {}
        mailbox.on(Question, self.on_question)
        mailbox.on(QuestionAnswered, self._on_answer)
        mailbox.on_gone.append(self._on_gone)

    def ask(
        self,
        topic: str,
        arguments: Mapping[str, tuple[Any, ...]],
        then: Callable[[dict[str, Any]], None],
        timeout_s: float | None = None,
    ) -> None:
        """Asks each peer. `then` gets the answers, with none from a peer that is gone or late."""
        assert self._mailbox.is_locked()
        number = next(self._numbers)
        round = self._rounds[number] = _Round({}, then)
        for peer, its in arguments.items():
            if self._mailbox.send(peer, Question(number, topic, self._pack(its)), _LANE):
                round.silent[peer] = None
        if not round.silent:
            self._finish(number)
        elif timeout_s is not None:
            round.timer = self._mailbox.call_later(timeout_s, partial(self._finish, number))

    def on_question(self, asker: str, question: Question) -> None:
        number, topic, arguments = question

        def answer(value: object) -> None:
            with self._mailbox.lock:
                self._mailbox.send(asker, QuestionAnswered(number, self._pack(value)), _LANE)

        self.topics[topic](answer, *_unpack(arguments))

    def _on_answer(self, peer: str, answered: QuestionAnswered) -> None:
        number, value = answered
        if round := self._rounds.get(number):
            round.answers[peer] = _unpack(value)
            round.silent.pop(peer, None)
            if not round.silent:
                self._finish(number)

    def _on_gone(self, id: str, cause: Cause) -> None:
        for number, round in list(self._rounds.items()):
            round.silent = {peer: None for peer in round.silent if not ids.contains(id, peer)}
            if not round.silent:
                self._finish(number)

    def _finish(self, number: int) -> None:
        if round := self._rounds.pop(number, None):
            if round.timer is not None:
                round.timer.cancel()
            round.then(round.answers)

    def _pack(self, value: object) -> Payload:
        data = self._mailbox.pack(value)
        return data if len(data) <= INLINE_BYTES_MAX else [data]


def _unpack(payload: Payload) -> Any:
    return unpack(payload if isinstance(payload, bytes) else payload[0])

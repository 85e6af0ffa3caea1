"""A receiving proc's part: replies through its agent, and keeps a copy in case that is lost."""

from typing import Final

from monarch.runtime import ids, messages
from monarch.runtime.messages import AnswerAgain, Envelope, Pooled
from monarch.runtime.transport import Mailbox

POOLED_REPLY_BYTES_MAX: Final = 16 << 10


class Answers:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        # By origin and port: None until it is answered, then the reply and its lane.
        self._pooled: dict[str, dict[int, tuple[Envelope, str] | None]] = {}
        mailbox.on(AnswerAgain, lambda _, again: self._send_again(again.origin, again.id))
        mailbox.on_gone.append(self._on_gone)

    def send(self, origin: str, reply: Envelope, lane: str) -> bool:
        """False if the origin is gone. Errors and large values go directly."""
        _, port, position, status, payload = reply
        mailbox, by_port = self._mailbox, self._pooled.get(origin)
        if by_port is None or by_port.get(port, True) is not None:
            return mailbox.send(origin, reply, lane)
        is_small = isinstance(payload, bytes) and len(payload) <= POOLED_REPLY_BYTES_MAX
        if status == messages.VALUE and is_small:
            by_port[port] = (reply, lane)
            return mailbox.send(mailbox.host, Pooled(origin, port, 1, ((position, payload),)))
        del by_port[port]
        mailbox.send(mailbox.host, Pooled(origin, port, 1, ()))
        return mailbox.send(origin, reply, lane)

    def before_ending(self, key: str) -> None:
        """News of that actor's end goes directly, and must not overtake its replies."""
        for origin, by_port in list(self._pooled.items()):
            for port in [port for port, kept in by_port.items() if kept and kept[1] == key]:
                self._send_again(origin, port)

    def expect(self, origin: str, port: int, floor: int) -> None:
        """That call's reply is to be pooled, and the origin has those of all below `floor`."""
        by_port = self._pooled.setdefault(origin, {})
        while by_port and (oldest := next(iter(by_port))) < floor:
            del by_port[oldest]
        by_port[port] = None

    def _on_gone(self, gone: str, cause: object) -> None:
        for origin in [origin for origin in self._pooled if ids.contains(gone, origin)]:
            del self._pooled[origin]

    def _send_again(self, origin: str, port: int) -> None:
        if kept := self._pooled.get(origin, {}).pop(port, None):
            self._mailbox.send(origin, *kept)

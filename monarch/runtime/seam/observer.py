"""The hooks through which traces and fault injection see what actors do."""

from typing import Protocol

from monarch.runtime.errors import Cause
from monarch.runtime.messages import Envelope
from monarch.runtime.roster import ProcRoster


class Observer(Protocol):
    """Sees what actors do, for tracing and fault injection."""

    def sent(self, sender: str, what: str) -> int:
        """Returns a tag, which travels with the call."""

    def answered(self, sender: str, what: str, tag: int) -> None: ...

    def delivered(self, actor: str, call: Envelope) -> None: ...

    def call_started(self, actor: str, call: Envelope) -> None:
        """Runs on the actor's thread, as part of the call: it may block or raise."""

    def call_finished(self, actor: str, call: Envelope, raised: bool) -> None: ...

    def op_started(self, name: str) -> None:
        """Runs on a stream's thread, as part of a tensor op: it may block or raise."""

    def actor_spawned(self, actor: str, proc: str) -> None: ...

    def actor_ended(self, actor: str, cause: Cause) -> None: ...

    def procs_changed(self, roster: ProcRoster, running: bool) -> None:
        """A proc mesh was launched, had ranks replaced, or was told to stop."""

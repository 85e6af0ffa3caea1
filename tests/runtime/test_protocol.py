"""A worker of another release must be refused, so the banner changes whenever the messages do."""

from typing import NamedTuple

from monarch.backends.trust.banner import BANNER
from monarch.runtime import messages
from runtime import protocol


def test_the_protocol_is_the_one_recorded_for_the_banner():
    assert protocol.RECORD.name == f"protocol_v{BANNER[-1]}.txt"
    remedy = "raise PROTOCOL_VERSION in messages.py, then run `python tests/runtime/protocol.py`"
    assert protocol.describe() == protocol.RECORD.read_text(), remedy


def test_a_new_field_is_noticed(monkeypatch):
    class Listening(NamedTuple):
        address: str
        pid: int
        colour: str

    before = protocol.describe()
    Listening.__module__ = messages.__name__
    monkeypatch.setitem(messages.KINDS, Listening, messages.KINDS[messages.Listening])
    monkeypatch.setattr(messages, "Listening", Listening)
    assert (
        protocol.describe() == before.replace("(address, pid)", "(address, pid, colour)") != before
    )

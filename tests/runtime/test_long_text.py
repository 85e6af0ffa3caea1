"""Users' text is parsed in linear time. Otherwise these inputs would take hours."""

import pytest

from monarch.debugger._selection import BadInput, parse_cast
from monarch.runtime.settings import Settings, parse_seconds
from monarch.runtime.util.proc_bind import parse_list

LONG = 1_000_000


def test_a_long_duration_or_size_is_added_up():
    assert parse_seconds("1s " * LONG) == LONG
    assert parse_seconds("0" * LONG + "2" + " " * LONG + "m") == 120
    assert Settings({"max_queued_bytes": " 1 KiB" * LONG}).max_queued_bytes == LONG << 10


@pytest.mark.parametrize("setting", ["stop_timeout", "max_queued_bytes"])
@pytest.mark.parametrize(
    ("start", "piece"), [("", "1"), ("", "1s "), ("", "11b"), ("1s", " "), ("1", "s"), ("1.", "1")]
)
def test_a_long_mistake_is_refused_briefly(setting, start, piece):
    with pytest.raises(ValueError, match=f"setting {setting}: expected a") as caught:
        Settings({setting: f"{start}{piece * LONG}!"})
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    "make",
    [
        lambda: f"ranks({'a' * LONG},=) where",
        lambda: f"ranks(0){' ' * LONG}where\n",
        lambda: f"0{' ' * LONG}where\n",
        lambda: f"{'0 ,' * LONG}0 where\n",
    ],
    ids=["selection", "ranks", "number", "numbers"],
)
def test_a_long_mistake_in_the_debugger_is_refused(make):
    with pytest.raises(BadInput):
        parse_cast(make())


def test_a_list_of_cpus_cannot_fill_the_memory():
    with pytest.raises(ValueError, match="is not a list such as"):
        parse_list("0-1000000")

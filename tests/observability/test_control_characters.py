"""Text that is not ours cannot act on a terminal, or forge a line, where we print it."""

import io
import re
import sys
import time
import unicodedata

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from lifecycle.actors import Worker, logged
from lifecycle.support import lost, values

from monarch.actor import ActorError, Channel, current_rank, debug_client, proc_mesh, this_host
from monarch.backends.control.discovery import RunningJob
from monarch.cli import main
from monarch.job import JobError, _console
from monarch.runtime.util.terminal import colours_only, one_line, printable
from monarch.sim import Counterexample, Deadlock, Simulation, explore

TEXT = "a\x1b[2J\x07\b\r\x9b\u202eb"
SHOWN = r"a\x1b[2J\x07\x08\r\x9b\u202eb"
NAME, NAME_SHOWN = f"{TEXT}\nforged", rf"{SHOWN}\nforged"
BIDI = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def acts(character):
    is_control = unicodedata.category(character) in ("Cc", "Zl", "Zp")
    return is_control or unicodedata.bidirectional(character) in BIDI


def assert_inert(text, *shown):
    assert set(filter(acts, text)) <= {"\n", "\t"}
    assert not re.search(r"^\s*forged", text, re.MULTILINE)
    assert all(each in text for each in shown), text


def fail():
    raise ValueError(TEXT)


@pytest.fixture
def sim():
    with Simulation() as sim:
        yield sim


def test_every_control_is_spelled_out_and_other_text_is_kept():
    everything = "".join(map(chr, range(0xD800)))
    assert set(filter(acts, printable(everything))) == {"\n", "\t"}
    assert set(filter(acts, one_line(everything))) == {"\t"}
    assert printable("é\t日本 שלום 👩‍💻 C:\\x\r\n\udc9b") == "é\t日本 שלום 👩‍💻 C:\\x\n\\udc9b"


@given(st.lists(st.sampled_from([*"\x1b[]\\\x07\r\b1;mAK", "\x1b[", "\x1b[31m", "\x1b[2K"])))
def test_no_mixture_of_sequences_leaves_more_than_colours(pieces):
    assert not any(map(acts, re.sub(r"\x1b\[[\d;]*m", "", colours_only("".join(pieces)))))


def test_errors_show_it_as_text_and_keep_the_original(sim):
    actor = proc_mesh(gpus=1).spawn(NAME, Worker)
    with pytest.raises(ActorError) as caught:
        actor.run.call_one(fail).get()
    assert_inert(str(caught.value), f"ValueError: {SHOWN}", NAME_SHOWN)
    assert caught.value.exception.args == (TEXT,)
    assert TEXT in caught.value.remote_traceback
    assert_inert(str(JobError(TEXT)), SHOWN)


def test_failure_reports_and_status(sim, faults):
    procs = this_host().spawn_procs({"gpus": 1}, name=NAME)
    actor = procs.spawn(NAME, Worker)
    assert_inert(values(actor.run, logged, "hello")[0][0], NAME_SHOWN)
    actor.run.broadcast(fail)
    error = lost(actor.pid.call_one())
    assert error.mesh_name.startswith(NAME)
    failure = faults.take()
    status = procs.status().get()
    assert (status.procs[0].name, status.actors[0].name) == (NAME, NAME)
    for each in (error, failure, status, procs, actor, actor.run):
        assert_inert(str(each), NAME_SHOWN)
    assert_inert(repr(RunningJob("", 1, NAME, 0, "", "", {})), NAME_SHOWN)


def test_a_report_on_stderr(sim, capsys):
    class Untidy(Worker):
        def __cleanup__(self, error):
            fail()

    proc_mesh(gpus=1).spawn(NAME, Untidy).stop().get()
    assert_inert(capsys.readouterr().err, f"ValueError: {SHOWN}", NAME_SHOWN)


def test_a_deadlock_and_a_search():
    def hang():
        actor = proc_mesh(gpus=1).spawn(NAME, Worker)
        actor.run.call_one(lambda: Channel.open()[1].recv().get()).get()

    with pytest.raises(Deadlock) as deadlock:
        Simulation().run(hang)
    assert_inert(str(deadlock.value), NAME_SHOWN)
    with pytest.raises(Counterexample) as found:
        explore(lambda: (print("\x1b]0;title\x07"), fail()))
    assert_inert(str(found.value), SHOWN, r"\x1b]0;title\x07")


def test_the_debugger(sim, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("list\nattach 0\ndetach\nattach x 0\ncontinue\n"))
    call = proc_mesh(gpus=1).spawn(NAME, Worker).run.call_one(lambda: breakpoint())
    debug_client().wait_pending_session.call_one().get()
    debug_client().enter.call_one().get()
    call.get()
    assert_inert("".join(capsys.readouterr()), f"| {NAME_SHOWN} |", f"from {NAME_SHOWN} rank 0")


@pytest.mark.parametrize(
    "arguments",
    [
        ["sim", "fail.py"],
        ["explore", "fail.py"],
        ["sim", "--trace", f"{TEXT}/a.html", "fail.py"],
        ["kill", TEXT],
        [f"--{TEXT}"],
    ],
)
def test_the_command(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "last_value", None, raising=False)
    (tmp_path / "fail.py").write_text(f"raise ValueError({TEXT!a})")
    assert_inert(CliRunner().invoke(main, arguments, color=True).output, SHOWN)


def test_forwarded_lines_keep_only_their_colours(sim, capsys):
    def speak():
        rank = current_rank().rank
        print(f"\x1b[32mloss {rank}\x1b[0m\x1b[K\x1b[1A\x1b]0;title\x07\b")
        print(f"\x1b[3{rank}mown colour")

    procs = this_host().spawn_procs({"gpus": 2}, name=NAME)
    procs.logging_option(stream_to_client=True, aggregate_window_sec=1).get()
    values(procs.spawn("workers", Worker).run, speak)
    time.sleep(2)  # in virtual time
    assert sorted(line.partition(" ")[2] for line in capsys.readouterr().out.splitlines()) == [
        f"{NAME_SHOWN} 0-1] \x1b[32mloss {{0..1}}\x1b[0m\\x08",
        f"{NAME_SHOWN} 0] \x1b[30mown colour\x1b[0m",
        f"{NAME_SHOWN} 1] \x1b[31mown colour\x1b[0m",
    ]


def test_so_do_the_lines_of_a_command_on_several_hosts(capsysbinary):
    _console._Lines("[a/0] ").show(_console.STDOUT, b"\r1%\r\x1b[1m2%\x1b[G\r\ncaf\xe9\n")
    assert capsysbinary.readouterr().out == b"[a/0] 1%\n[a/0] \x1b[1m2%\x1b[0m\n[a/0] caf\xe9\n"

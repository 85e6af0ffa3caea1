"""`logging_option`."""

import io
import logging
import re
import sys
import threading
import time

import pytest
from lifecycle.actors import PATIENCE_S, Worker
from lifecycle.support import lost, until, values, wait_for_output

from monarch.actor import current_rank, proc_mesh
from monarch.runtime.observe import log_forwarding
from monarch.runtime.util.reporting import report
from monarch.sim import Simulation
from observability.actors import below_python, flood_and_die, log_some, speak


def untimed(text):
    return re.sub(r"^\[\S+ ", "[", text, flags=re.MULTILINE).splitlines()


def wait_for_lines(backend, *counts):
    """Of the standard output and error."""
    wait_for_output(backend, lambda *texts: all(map(has_lines, texts, counts)))


def has_lines(text, count):
    return text.count("\n") >= count


def streaming(procs, **options):
    procs.logging_option(stream_to_client=True, **options).get(PATIENCE_S)
    return procs.spawn("workers", Worker)


def test_output_from_any_host_is_tagged_by_rank(backend, capfd):
    procs = backend.proc_mesh(hosts=2, gpus=1)
    values(streaming(procs).run, speak)
    print("the controller's own")
    procs.stop().get()
    wait_for_lines(backend, 5, 2)
    out, err = capfd.readouterr()
    assert sorted(untimed(out)) == [
        "[procs 0] hello from 0",
        "[procs 0] no end",
        "[procs 1] hello from 1",
        "[procs 1] no end",
        "the controller's own",
    ]
    assert sorted(untimed(err)) == ["[procs 0] oh", "[procs 1] oh"]


def test_records_follow_the_level_and_streaming_can_be_turned_off(backend, capfd):
    procs = backend.proc_mesh(gpus=1)
    workers = streaming(procs)
    values(workers.run, log_some)
    logging.getLogger("train").info("the controller keeps its own level")
    procs.logging_option(level=logging.DEBUG).get(PATIENCE_S)
    values(workers.run, log_some)
    procs.logging_option(stream_to_client=True, level=logging.ERROR).get(PATIENCE_S)
    values(workers.run, log_some)
    values(workers.run, print, "on again")
    procs.stop().get()
    wait_for_lines(backend, 1, 3)
    out, err = capfd.readouterr()
    assert untimed(out) == ["[procs 0] on again"]
    assert sorted(re.sub(r"\[actor=.*\] ", "", line) for line in untimed(err)) == [
        "DEBUG:train:too low",
        "INFO:train:step 7",
        "[procs 0] INFO:train:step 7",
    ]


def log_with_own_handlers():
    logger, kept = logging.Logger("own", logging.DEBUG), io.StringIO()
    console = logging.StreamHandler()
    console.setFormatter(logging.Formatter("my format %(levelname)s"))
    logger.handlers = [console, logging.StreamHandler(kept)]
    logger.debug("low")
    logger.info("high")
    return kept.getvalue().count("\n")


def test_a_procs_own_handlers_are_kept_and_double_nothing(capsys):
    with Simulation():
        assert values(streaming(proc_mesh(gpus=1)).run, log_with_own_handlers) == [2]
    assert untimed(capsys.readouterr().err) == ["[procs 0] my format INFO"]


def train():
    rank = current_rank().rank
    for step in range(2):
        print(f"step {step} loss {'nan' if (step, rank) == (1, 2) else 0.5 + rank}")


def test_like_lines_merge_per_window_and_carry_virtual_time(capsys):
    with Simulation() as sim:
        workers = streaming(proc_mesh(hosts=2, gpus=2), aggregate_window_sec=3)
        sim.sleep(100)
        values(workers.run, train)
        sim.sleep(2)
        assert capsys.readouterr().out == ""
        sim.sleep(2)
        out = capsys.readouterr().out
    assert sorted(untimed(out)) == [
        "[procs 0-1,3] step 1 loss {0.5..3.5}",
        "[procs 0-3] step 0 loss {0.5..3.5}",
        "[procs 2] step 1 loss nan",
    ]
    assert re.match(r"\[100\.\d{6}s ", out)
    assert type(sys.stdout).__name__ != "_Switch"


def test_a_failing_simulation_still_prints_its_window(capsys):
    with pytest.raises(KeyError), Simulation() as sim:
        values(streaming(proc_mesh(gpus=2), aggregate_window_sec=60).run, print, "a clue")
        sim.sleep(1)
        raise KeyError
    assert untimed(capsys.readouterr().out) == ["[procs 0-1] a clue"]


def test_a_flood_is_bounded_and_its_last_lines_precede_the_death(isolated_backend, capfd):
    lost(streaming(proc_mesh(gpus=1), aggregate_window_sec=600).run.call(flood_and_die))
    wait_for_output(isolated_backend, lambda out, _: out.endswith(" 49999\n"))
    seen = capfd.readouterr()
    assert seen.out.endswith(" 49999\n")
    numbers = [int(line.split()[-1]) for line in seen.out.splitlines()]
    skipped = sum(map(int, re.findall(r"skipped (\d+) lines", seen.err)))
    assert numbers == sorted(numbers)
    assert numbers[:1000] == list(range(1000))
    assert skipped > 0
    assert len(numbers) + skipped == 50_000


def test_a_client_that_is_behind_holds_up_no_proc_and_fills_no_memory(capsys):
    def chatter():
        for _ in range(20):
            print("x\n" * 2000, end="")
            time.sleep(1)

    with Simulation() as sim:
        procs = proc_mesh(gpus=1)
        call = streaming(procs).run.call(chatter)
        sim.sleep(0.5)
        sim.partition(procs)
        sim.sleep(20)
        sim.heal()
        call.get()
    out, err = capsys.readouterr()
    assert out.count("\n") < 4000
    assert out.count("\n") + sum(map(int, re.findall(r"skipped (\d+)", err))) == 40_000


def test_output_from_below_python_is_forwarded_too(real_backend, capfd):
    procs = proc_mesh(gpus=1)
    values(streaming(procs).run, below_python)
    procs.stop().get()
    wait_for_lines(real_backend, 2, 0)
    assert untimed(capfd.readouterr().out) == ["[procs 0] from C \ufffd", "[procs 0] from a child"]


def test_progress_bars_and_long_lines_are_cut_into_lines():
    allowance = log_forwarding.Allowance()
    for data in (b"\r10%", b"\r20%", b"\n\none\r\n", b"x" * (log_forwarding.LINE_BYTES_MAX + 1)):
        allowance.feed("", "stdout", data)
    allowance.end_period()
    assert len(allowance.ready) == 5  # the last piece may yet be finished
    allowance.end_period()
    lines = [text.lstrip(b"\r") for _, _, text in allowance.ready]
    assert lines == [b"10%", b"20%", b"", b"one", b"x" * log_forwarding.LINE_BYTES_MAX, b"x"]


def test_bad_options_are_refused():
    with Simulation():
        procs = proc_mesh(gpus=1)
        with pytest.raises(ValueError, match="without stream_to_client"):
            procs.logging_option(aggregate_window_sec=1)
        with pytest.raises(ValueError, match="number of seconds, not -1"):
            procs.logging_option(True, -1)
        with pytest.raises(ValueError, match=r"such as logging\.INFO, not 'info'"):
            procs.logging_option(level="info")
        procs.stop().get()
        with pytest.raises(RuntimeError, match="already been stopped"):
            procs.logging_option()


def test_a_blocked_stderr_stalls_no_reporter_and_loses_nothing(monkeypatch):
    class Blocked(io.StringIO):
        def write(self, text):
            assert released.wait(PATIENCE_S)
            return super().write(text)

    released, stderr = threading.Event(), Blocked()
    monkeypatch.setattr(sys, "stderr", stderr)
    for number in range(1005):
        report(str(number))
    assert stderr.getvalue() == ""
    released.set()
    until(lambda: "skipped 5 reports" in stderr.getvalue())
    assert stderr.getvalue().splitlines()[:-1] == list(map(str, range(1000)))

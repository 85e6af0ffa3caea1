"""The demo in examples/: a run in which workers die ends exactly like one in which none does."""

import dataclasses
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest
import torch
import train_lm
import train_on_cluster
from byte_lm import TEXT_BYTES_MIN
from data_parallel import Config, Restart, Result, train

from monarch.actor import Actor, SupervisionError, endpoint, proc_mesh
from monarch.sim import HostLoss, InCall, Simulation

pytestmark = pytest.mark.long

TEXT = train_lm.read_text(None)
TINY = Config(
    steps=3, checkpoint_every_steps=2, width=8, windows_per_batch=1, windows_to_evaluate=1
)
SHORT = Config(steps=30, checkpoint_every_steps=10, width=32, windows_per_batch=8)
CALL_TIME_S = 0.01


def outcome(result):
    return result.losses, result.final_loss


def test_a_killed_run_redoes_steps_and_ends_like_an_undisturbed_one(
    isolated_backend, monkeypatch, capsys
):
    shown = []
    monkeypatch.setattr(train_lm.Display, "step", lambda _, step, loss: shown.append(step))

    undisturbed, killed = train_lm.run_both_ways(isolated_backend.proc_mesh(gpus=2), TEXT, SHORT)

    assert undisturbed.restarts == []
    [restart] = killed.restarts
    assert "SIGKILL" in str(restart.error)
    assert (restart.steps_done, restart.resumed_from) == (15, 10)
    assert shown == [*range(1, 31), *range(1, 16), *range(11, 31)]
    assert killed.final_loss < 0.6 * killed.losses[0]
    assert outcome(killed) == outcome(undisturbed)
    assert train_lm.report(undisturbed, killed)
    assert "5 steps were redone" in capsys.readouterr().out


# Simulated procs share this module, so the assassin sees replacements as soon as they boot.
booted_pids = []


def note_pid(_context):
    booted_pids.append(os.getpid())
    time.sleep(CALL_TIME_S)


class Assassin(Actor):
    @endpoint
    def kill(self, plan):
        for delay_s, victim in plan:
            time.sleep(delay_s)
            with suppress(ProcessLookupError, IndexError):
                os.kill(sorted(booted_pids)[victim], signal.SIGKILL)


def train_under_fire(directory, plan, seed=0):
    """The plan holds (delay, victim), a victim being an index into the procs in launch order."""
    booted_pids.clear()
    path = directory / "checkpoint.pt"
    path.unlink(missing_ok=True)
    with Simulation(seed, call_time=CALL_TIME_S, max_time=3600) as sim:
        assassin = proc_mesh(gpus=1).spawn("assassin", Assassin).get()
        assassin.kill.broadcast(plan)
        started_s = sim.now
        result = train(proc_mesh(gpus=2, setup=note_pid), TEXT, path, TINY)
        return result, sim.now - started_s


def interrupted_calls(result):
    return [re.search(r"trainers\.(\w+)\(|$", str(r.error))[1] for r in result.restarts]


def test_a_kill_at_any_time_changes_nothing(tmp_path):
    expected, duration_s = train_under_fire(tmp_path, [])
    interrupted, resumed_from = set(), set()
    for tick in range(int(duration_s / CALL_TIME_S * 2) + 2):
        plan = [(tick * CALL_TIME_S / 2, tick % 2)]  # each rank, once in each call
        result, _ = train_under_fire(tmp_path, plan, seed=tick)
        assert outcome(result) == outcome(expected), plan
        assert len(result.restarts) <= 1, plan
        interrupted.update(interrupted_calls(result))
        resumed_from.update(restart.resumed_from for restart in result.restarts)
    assert interrupted == {"restore", "compute_gradient", "apply_gradient", "snapshot", "evaluate"}
    assert resumed_from == {0, 2, 3}


@pytest.mark.parametrize("second_victim", [1, -1], ids=["survivor", "replacement"])
def test_a_second_kill_during_recovery_changes_nothing(tmp_path, second_victim):
    expected, duration_s = train_under_fire(tmp_path, [])
    second_interruptions = set()
    for tick in range(8):
        plan = [(duration_s * 0.7, 0), (tick * CALL_TIME_S / 2, second_victim)]
        result, _ = train_under_fire(tmp_path, plan, seed=tick)
        assert outcome(result) == outcome(expected), plan
        second_interruptions.update(interrupted_calls(result)[1:])
    assert "restore" in second_interruptions
    if second_victim == -1:
        assert None in second_interruptions, "no kill landed inside replace_failed()"


@pytest.mark.parametrize(
    "where", ["--slurm 3", "--ssh a.invalid b.invalid c.invalid", "--kubernetes 2 --image a"]
)
def test_on_a_cluster_another_host_takes_over_from_a_lost_one(where, monkeypatch, capsys):
    monkeypatch.setattr(train_on_cluster, "Config", lambda: TINY)
    endings = []
    for faults in ([], [HostLoss({"hosts": 1}, at=InCall("compute_gradient", 2))]):
        with Simulation(faults=faults, max_time=3600):
            train_on_cluster.main(where.split())
        endings.append(capsys.readouterr().out.splitlines()[-1])
    assert endings[0].endswith("after 0 restarts")
    assert endings[1] == endings[0].replace("after 0", "after 1")


def test_restarts_are_bounded(tmp_path):
    kill_each_newcomer = [(CALL_TIME_S, -1)] * 50
    with pytest.raises(SupervisionError, match="gave up after 3 restarts"):
        train_under_fire(tmp_path, kill_each_newcomer)
    assert len(booted_pids) <= 2 * (1 + TINY.restarts_max)


def test_a_save_that_is_cut_short_leaves_a_checkpoint_to_continue_from(tmp_path, monkeypatch):
    def write_half(_checkpoint, file):
        file.write(b"half a checkpoint")
        raise OSError("disk full")

    def fill_disk(step, _loss):
        if step == 2:
            monkeypatch.setattr(torch, "save", write_half)

    steps = []
    with Simulation():
        procs = proc_mesh(gpus=2)
        expected = train(procs, TEXT, tmp_path / "undisturbed.pt", TINY)
        with pytest.raises(OSError, match="disk full"):
            train(procs, TEXT, tmp_path / "cut.pt", TINY, fill_disk)
        monkeypatch.undo()
        result = train(procs, TEXT, tmp_path / "cut.pt", TINY, lambda step, _: steps.append(step))
    assert steps == [3]
    assert outcome(result) == outcome(expected)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_only_on_a_terminal(terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    threads = set(threading.enumerate())
    with train_lm.display("title", steps=4) as progress:
        progress.step(4, 1.5)
        assert set(threading.enumerate()) <= threads
    output = capsys.readouterr().out
    assert "loss 1.500" in output
    assert ("\x1b[" in output) == ("4/4" in output) == terminal


@pytest.mark.parametrize(
    ("change", "status"),
    [({}, 0), ({"final_loss": 1 + 1e-15}, 1), ({"losses": [2.5]}, 1), ({"restarts": []}, 1)],
)
def test_the_exit_status_says_whether_the_runs_match(change, status, monkeypatch, real_backend):
    undisturbed = Result([2.0], 1.0, [])
    killed = Result([2.0], 1.0, [Restart(SupervisionError("killed"), 1, 0)])
    # Only the first backend is off, which a later success must not hide.
    runs = iter([(undisturbed, dataclasses.replace(killed, **change)), (undisturbed, killed)])
    monkeypatch.setattr(train_lm, "run_both_ways", lambda *_: next(runs))
    assert train_lm.main([]) == status


def test_the_shortest_text_trains_whatever_its_bytes(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(bytes(range(256))[-TEXT_BYTES_MIN:])
    with Simulation():
        result = train(proc_mesh(gpus=2), train_lm.read_text(str(path)), tmp_path / "c.pt", TINY)
    assert result.final_loss < result.losses[0]


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.touch(), "too short: it has 0 bytes"),
        (lambda path: path.write_bytes(b"x" * (TEXT_BYTES_MIN - 1)), "too short"),
        pytest.param(
            lambda path: path.touch(mode=0),
            "Permission denied",
            marks=pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file"),
        ),
    ],
)
def test_a_bad_text_file_gets_one_line(make, complaint, tmp_path, capsys):
    path = tmp_path / "book.txt"
    make(path)
    assert train_lm.main([str(path)]) == 2
    output, errors = capsys.readouterr()
    [line] = errors.splitlines()
    assert complaint in line and str(path) in line
    assert output == ""


def test_the_script_exits_with_that_line(tmp_path):
    command = [sys.executable, train_lm.__file__, "missing.txt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert done.stderr == (
        "train_lm.py: error: cannot read 'missing.txt': No such file or directory\n"
    )

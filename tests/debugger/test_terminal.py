"""Whole programs at a real terminal."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import pexpect
import pytest

PROGRAM = """\
import sys, time
from monarch.actor import Actor, current_rank, debug_client, endpoint, this_host

class Trainer(Actor):
    @endpoint
    def step(self):
        loss = 10 * current_rank().rank
        breakpoint()
        loss += 1  # the line after
        return loss

trainers = this_host().spawn_procs({"gpus": 2}).spawn("trainer", Trainer)
losses = trainers.step.call()
if "enter" in sys.argv:
    while len(debug_client().list.call_one().get()) < 2:
        time.sleep(0.01)
    debug_client().enter.call_one().get()
print("losses", losses.get().values())
if "linger" in sys.argv:
    input("done?")
"""
CONSOLE, PDB = "monarch_dbg> ", "(Pdb) "


class Terminal(pexpect.spawn):
    def __init__(self, *arguments, **variables):
        env = os.environ | {"TERM": "dumb"} | variables
        super().__init__(sys.executable, [*arguments], env=env, encoding="utf-8", timeout=90)
        self.delaybeforesend = None

    def ask(self, line, prompt):
        self.sendline(line)
        self.expect_exact(prompt)
        return self.before

    def finish(self):
        self.expect(pexpect.EOF)
        self.wait()
        return self.exitstatus


@pytest.fixture
def terminal():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **variables: stack.enter_context(Terminal(*args, **variables))


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    return str(tmp_path / "train.py")


def test_monarch_debug_from_another_terminal(terminal, script):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        taken = str(squatter.getsockname()[1])
        job = terminal(script, "linger", MONARCH_DEBUG_SERVER_PORT=taken)
        job.expect(r"trainer rank \d is parked in __main__.step .*: monarch debug --port (\d+)\s")
    port = job.match[1]
    assert port != taken

    stranger = terminal("-m", "monarch", "debug", "--port", port, MONARCH_TOKEN="another")
    assert stranger.finish() == 1 and "not a job that has your token" in stranger.before

    first = terminal("-m", "monarch", "debug", "--port", port)
    first.expect_exact(CONSOLE)
    while first.ask("wait 0.05", CONSOLE).count("__main__.step |") < 2:
        pass
    assert "no command `lst`" in first.ask("lst", CONSOLE)
    assert "-> loss += 1  # the line after" in first.ask("attach trainer 1", PDB)
    first.ask("loss = 40", PDB)

    second = terminal("-m", "monarch", "debug")
    second.expect_exact(CONSOLE)
    assert "another console is attached" in second.ask("a 1", CONSOLE)
    first.sendeof()
    assert first.finish() == 0
    while second.sendline("a 1") and second.expect_exact([PDB, CONSOLE]):
        pass
    second.ask("detach", CONSOLE)

    second.ask("wait 1000", "Waiting")
    second.sendintr()
    second.expect_exact(CONSOLE)
    second.ask("continue", CONSOLE)
    job.expect_exact("losses [1, 41]")
    assert "No rank is parked" in second.ask("list", CONSOLE)
    job.sendline()
    assert job.finish() == second.finish() == 0
    assert "The job has ended" in second.before


def test_the_console_in_the_programs_own_terminal_shows_the_source_of_dash_c(terminal):
    job = terminal("-c", PROGRAM, "enter")
    job.expect_exact(CONSOLE)
    assert "-> loss += 1  # the line after" in job.ask("a 0", PDB)
    assert re.search(r"7\s+loss = 10 \* current_rank", job.ask("ll", PDB))
    job.ask("detach", CONSOLE)
    job.sendline("c")
    assert job.finish() == 0 and "losses [1, 11]" in job.before


def test_ctrl_c_at_the_console_ends_the_program(terminal, script):
    job = terminal(script, "enter")
    job.expect_exact(CONSOLE)
    job.sendintr()
    job.expect(pexpect.EOF)
    assert "KeyboardInterrupt" in job.before
    assert "losses [" not in job.before and "Fatal" not in job.before and job.getecho()


def test_ctrl_c_is_as_clean_when_the_input_is_a_pipe(terminal):
    pipe = "import os, sys; os.dup2(os.pipe()[0], 0); exec(sys.argv[1])"
    job = terminal("-c", pipe, PROGRAM, "enter")
    job.expect_exact(CONSOLE)
    job.sendintr()
    job.expect(pexpect.EOF)
    assert "KeyboardInterrupt" in job.before and "Fatal" not in job.before


def test_monarch_sim_stops_at_the_breakpoint(terminal, script):
    job = terminal("-m", "monarch", "sim", "--seed", "3", script)
    job.expect_exact(PDB)
    assert "-> loss += 1  # the line after" in job.before
    now = job.ask("p __import__('time').monotonic()", PDB)
    job.ask("detach", CONSOLE)
    rank = re.search(r"trainer +\| (\d)", job.ask("list", CONSOLE))[1]
    job.ask(f"attach {rank}", PDB)
    assert job.ask("p __import__('time').monotonic()", PDB) == now
    job.ask("detach", CONSOLE)
    job.ask("quit", PDB)  # the other rank
    job.ask("detach", CONSOLE)
    job.ask("quit", "cannot go on")
    job.expect_exact(CONSOLE)
    job.ask("cast * loss = 5", CONSOLE)
    job.sendline("continue")
    assert job.finish() == 0 and "losses [6, 6]" in job.before


def test_monarch_debug_says_when_there_is_nothing_to_debug():
    command = [sys.executable, "-m", "monarch", "debug"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == 1 and "no job of yours has reached a breakpoint" in done.stderr

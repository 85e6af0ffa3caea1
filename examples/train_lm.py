"""Trains a small language model, kills a worker midway, and checks that the result is unchanged.

The same `train` (in data_parallel.py) runs in the simulator and then on real processes. The exit
status is 1 if a run that was disturbed ends differently from one that was not.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from pydoc_data.topics import topics

from byte_lm import TEXT_BYTES_MIN
from data_parallel import Config, Restart, Result, train
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from monarch.actor import Actor, ProcMesh, endpoint, proc_mesh
from monarch.sim import Simulation

WORKERS = 2


class Saboteur(Actor):
    @endpoint
    def kill_own_process(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)


def kill_worker(procs: ProcMesh, rank: int) -> None:
    """Kills from the inside, which works on any host. Returns once the process is dead."""
    saboteur = procs.flatten("rank").slice(rank=rank).spawn("saboteur", Saboteur)
    saboteur.kill_own_process.call_one().exception()


def step_to_kill_after(config: Config) -> int:
    """Near the middle of the run, and halfway between checkpoints so that work is lost."""
    every = config.checkpoint_every_steps
    return config.steps // 2 // every * every + every // 2


class Display:
    """One run's progress: a bar on a terminal, and otherwise a few plain lines."""

    def __init__(self, bar: Progress, title: str, steps: int) -> None:
        self._bar = bar
        self._title = title
        self._line_every_steps = max(1, steps // 4)
        self._task = bar.add_task(title, total=steps, status="starting")

    def step(self, step: int, loss: float) -> None:
        if self._bar.console.is_interactive:
            self._bar.update(self._task, completed=step, status=f"loss {loss:.3f}", refresh=True)
        elif step == 1 or step % self._line_every_steps == 0:
            self.say(f"step {step:3}  loss {loss:.3f}")

    def restart(self, restart: Restart) -> None:
        for line in f"caught SupervisionError: {restart.error}".splitlines():
            self.say(line)
        self.say(f"replacing the worker and resuming from step {restart.resumed_from}")
        self._bar.update(
            self._task, completed=restart.resumed_from, status="recovering", refresh=True
        )

    def say(self, message: str) -> None:
        self._bar.console.out(f"  {self._title:11}  {message}", highlight=False)


@contextmanager
def display(title: str, steps: int) -> Iterator[Display]:
    console = Console()
    columns = "  {task.description:11} ", BarColumn(), MofNCompleteColumn(), "{task.fields[status]}"
    # No refresh thread: it would run outside the simulator's control.
    bar = Progress(
        *columns, console=console, auto_refresh=False, disable=not console.is_interactive
    )
    with bar if console.is_interactive else nullcontext():
        yield Display(bar, title, steps)


def run(procs: ProcMesh, text: bytes, config: Config, kill_after_step: int | None) -> Result:
    title = "undisturbed" if kill_after_step is None else "with a kill"
    with tempfile.TemporaryDirectory() as directory, display(title, config.steps) as progress:

        def on_step(step: int, loss: float) -> None:
            nonlocal kill_after_step
            progress.step(step, loss)
            if step == kill_after_step:
                kill_after_step = None  # this step will come round again
                victim = procs.size() - 1
                progress.say(f"killing worker {victim} with SIGKILL after step {step}")
                kill_worker(procs, victim)

        checkpoint_path = Path(directory, "checkpoint.pt")
        return train(procs, text, checkpoint_path, config, on_step, progress.restart)


def run_both_ways(procs: ProcMesh, text: bytes, config: Config) -> tuple[Result, Result]:
    """An undisturbed run, then one with a kill."""
    return run(procs, text, config, None), run(procs, text, config, step_to_kill_after(config))


def report(undisturbed: Result, killed: Result) -> bool:
    """True if the kill landed and changed nothing."""
    redone = sum(restart.steps_done - restart.resumed_from for restart in killed.restarts)
    print(f"  final loss {killed.final_loss!r} with a kill, {undisturbed.final_loss!r} undisturbed")
    if not killed.restarts:
        print("  FAILED: no worker died")
        return False
    if (killed.losses, killed.final_loss) != (undisturbed.losses, undisturbed.final_loss):
        print("  FAILED: the losses of the two runs differ")
        return False
    print(f"  equal bit for bit, as is the loss at every step; {redone} steps were redone")
    return True


def read_text(path: str | None) -> bytes:
    """Raises ValueError, with a message for the user."""
    if path is None:
        return "\n".join(topics.values()).encode()
    try:
        with open(path, "rb") as file:
            text = file.read()
    except OSError as error:
        raise ValueError(f"cannot read {path!r}: {error.strerror}") from None
    if len(text) < TEXT_BYTES_MIN:
        raise ValueError(
            f"{path!r} is too short: it has {len(text)} bytes, and training needs {TEXT_BYTES_MIN}"
        )
    return text


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="train_lm.py", description=__doc__)
    parser.add_argument("text", nargs="?", help="a file to learn (default: Python's help topics)")
    path = parser.parse_args(argv).text
    try:
        text = read_text(path)
    except ValueError as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 2
    config = Config()
    source = "Python's help topics" if path is None else repr(path)
    print(f"Training on {source} ({len(text):,} bytes): {WORKERS} workers, {config.steps} steps")

    passed = True
    for title, backend in ("In the simulator", Simulation), ("On real processes", nullcontext):
        print(f"\n{title}")
        started_s = time.monotonic()
        with backend():
            procs = proc_mesh(gpus=WORKERS)
            try:
                passed &= report(*run_both_ways(procs, text, config))
            finally:
                procs.stop().get()
        print(f"  took {time.monotonic() - started_s:.1f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

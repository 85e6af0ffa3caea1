"""`monarch status`."""

import sys
from typing import Final

import click

from monarch.cli._output import echo

_PATIENCE_S: Final = 30.0  # beyond the time that the job gives its own procs


@click.command()
@click.argument("pid", type=int, required=False)
@click.option("--stacks", is_flag=True, help="Also show where each thread and task is.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=2.0,
    show_default=True,
    help="Seconds that a proc has to answer.",
)
def status(pid: int | None, stacks: bool, timeout: float) -> None:
    """Shows the hosts, procs and actors of your running jobs, or of the one with that PID."""
    from monarch.backends.control import ControlError, running_jobs, visit

    try:
        running = running_jobs()
    except OSError as error:
        raise click.ClickException(str(error)) from None
    if not running:
        raise click.ClickException("you have no job whose controller runs on this machine")
    jobs = [job for job in running if pid in (None, job.pid)]
    if not jobs:
        others = "".join(f"\n  {job}" for job in running)
        raise click.ClickException(f"no job's controller has pid {pid}. These are running:{others}")
    failed = False
    for job in jobs:
        echo(f"job {job}" if job is jobs[0] else f"\njob {job}")
        try:
            entered = visit(job, "status")
            entered.send((stacks, timeout))
            echo(entered.receive(timeout + _PATIENCE_S))
            entered.close()
        except (ControlError, TimeoutError, EOFError) as error:
            echo(f"monarch: pid {job.pid} gave no status: {error}", err=True)
            failed = True
    sys.exit(int(failed))


COMMANDS: list[click.Command] = [status]

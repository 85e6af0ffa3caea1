"""`monarch debug`: the debugger's console, for a job that runs in another terminal."""

import contextlib
import os
import signal
import sys
import threading
from queue import SimpleQueue

import click

from monarch.runtime.seam import Visit


@click.command()
@click.option("--host", help="Default: MONARCH_DEBUG_SERVER_HOST, or localhost.")
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    help="Default: MONARCH_DEBUG_SERVER_PORT, or that of your job on this machine, or 27000.",
)
def debug(host: str | None, port: int | None) -> None:
    """Opens the debugger's console on a job whose ranks have reached a breakpoint."""
    from monarch.backends.control import visit_address
    from monarch.backends.trust import user_token
    from monarch.debugger._terminals import SERVICE

    try:
        with contextlib.closing(visit_address(_address(host, port), SERVICE, user_token())) as job:
            _Screen(job).run()
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None


def _address(host: str | None, port: int | None) -> str:
    from monarch.backends.control import running_jobs
    from monarch.backends.net import addresses
    from monarch.debugger import _server
    from monarch.debugger._terminals import SERVICE

    if port is None and os.environ.get(_server.PORT_VARIABLE):
        port = _server.configured_port()
    if host is None and not port:
        jobs = running_jobs()
        ready = {job.ports[SERVICE]: job for job in jobs if SERVICE in job.ports}
        if len(ready) == 1:
            return next(iter(ready))
        if ready:
            choices = (f"\n  --port {at.rpartition(':')[2]}  {job!r}" for at, job in ready.items())
            raise ValueError(f"several jobs have reached a breakpoint. Choose:{''.join(choices)}")
        if jobs or port == 0:
            running = ", ".join(map(repr, jobs)) or "none"
            raise ValueError(f"no job of yours has reached a breakpoint yet. Running: {running}")
    return addresses.tcp(host or _server.configured_host(), port or _server.DEFAULT_PORT)


class _JobLeft(Exception):
    pass


class _Screen:
    """Another thread listens, so that the job's end also ends a prompt that is waiting."""

    def __init__(self, job: Visit) -> None:
        self._job = job
        self._inbox: SimpleQueue[tuple[int, str] | Exception] = SimpleQueue()
        self._reading = False
        self._left = False

    def run(self) -> None:
        from monarch.debugger._terminals import INTERRUPT, LINE, WRITE

        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (it gives `input` editing and history)
        signal.signal(signal.SIGUSR1, self._on_job_left)
        threading.Thread(target=self._listen, daemon=True).start()
        interrupted = False
        while True:
            try:
                message = self._inbox.get()
                interrupted = False
                if isinstance(message, EOFError):
                    return
                if isinstance(message, Exception):
                    raise message
                if message[0] == WRITE:
                    click.echo(message[1], nl=False)
                else:
                    self._job.send((LINE, self._read(message[1])))
            except KeyboardInterrupt:
                if interrupted:
                    raise  # the job did not answer the first
                interrupted = True
                self._job.send((INTERRUPT, ""))
            except EOFError:
                click.echo()
                return
            except _JobLeft:
                click.echo("\nThe job has ended.")
                return

    def _read(self, prompt: str) -> str:
        while True:
            try:
                self._reading = True
                self._on_job_left()
                return input(prompt)
            except KeyboardInterrupt:
                click.echo()
            except UnicodeDecodeError as error:
                click.echo(f"Error: that line is not text: {error}")
            finally:
                self._reading = False

    def _on_job_left(self, *_: object) -> None:
        if self._reading and self._left:
            self._reading = False
            raise _JobLeft

    def _listen(self) -> None:
        try:
            while True:
                self._inbox.put(self._job.receive())
        except (EOFError, OSError) as error:
            self._left = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
            self._inbox.put(error)


COMMANDS: list[click.Command] = [debug]

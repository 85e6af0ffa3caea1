"""torchrun's part in a job: it starts the ranks, watches them end, and starts them all again.

A rank is a proc with two actors. One runs the script and then ends the process, so its last call
never returns, and the `SupervisionError` of that call has the exit status. The other is there to
be free when the ranks must be told to stop.
"""

import contextlib
import os
import signal
import sys
import tempfile
import time
import traceback
import uuid
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from monarch.actor import Actor, ActorError, Future, ProcMesh, SupervisionError, endpoint, proc_mesh
from monarch.runtime.errors import clip, headline
from monarch.runtime.util import author_of, printable, script
from monarch.spmd._actor import SPMDActor

_GRACE_S: Final = 30.0  # between SIGTERM and SIGKILL, as torchrun has it


class _Failure(NamedTuple):
    summary: str
    traceback: str = ""
    signature: tuple[str, str, int] | None = None  # by which a search tells failures apart


class _Rank(SPMDActor):
    _status = 1
    _namespace: dict[str, Any] | None = None

    @endpoint
    def _monarch_script(
        self, master: tuple[str, int], argv: list[str], folder: str
    ) -> _Failure | None:
        return self._run_script(master, argv, folder)

    def _run_script(self, master: tuple[str, int], argv: list[str], folder: str) -> _Failure | None:
        """Returns what the script raised."""
        self._set_environment(*master)
        os.environ["ROLE_NAME"] = "default"
        os.environ["TORCHELASTIC_ERROR_FILE"] = os.path.join(folder, f"error-{self.rank}.json")
        pid = os.getpid()
        try:
            self._namespace = script.run_as_main(argv)
            self._status = 0
        except SystemExit as exit:
            if os.getpid() != pid:  # a fork of the script, which the runtime ends with that status
                raise
            self._namespace = _main_namespace(exit)
            if exit.code is None or isinstance(exit.code, int):
                self._status = (exit.code or 0) & 0xFF
            else:
                print(exit.code, file=sys.stderr)
        except Exception as error:
            if os.getpid() != pid:
                raise
            self._namespace = _main_namespace(error)
            failure = _describe(error)
            sys.stderr.write(failure.traceback)
            return failure
        return None

    @endpoint
    def _monarch_exit(self) -> None:
        script.exit_as_python(self._status, self._namespace or {})


class _Terminator(Actor):
    @endpoint
    def _monarch_terminate(self) -> None:
        os.kill(os.getpid(), signal.SIGTERM)


def _main_namespace(error: BaseException) -> dict[str, Any] | None:
    namespaces = (frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((it for it in namespaces if it.get("__name__") == "__main__"), None)


def _describe(error: Exception) -> _Failure:
    start = error.__traceback__
    while start and not author_of(start.tb_frame.f_code.co_filename).is_program:
        start = start.tb_next
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(start)]
    path, line = next((it for it in reversed(places) if author_of(it[0]).is_program), ("", 0))
    text = clip("".join(traceback.format_exception(type(error), error, start)))
    return _Failure(f"raised {headline(error)}", text, (type(error).__name__, path, line))


def torchrun(
    script_args: Sequence[str | os.PathLike[str]],
    *,
    nproc_per_node: int = 1,
    nnodes: int = 1,
    max_restarts: int = 0,
) -> int:
    """Runs a script that knows nothing of Monarch on several ranks, as the `torchrun` command does.

    The ranks are simulated inside a `Simulation`, and are otherwise processes on this machine. When
    one dies or exits with a status other than 0, the others get SIGTERM, and all start again.

    Args:
        script_args: `[path, *arguments]` or `["-m", module, *arguments]`.
        nproc_per_node: The number of ranks on each host, which faults know as "gpus".
        nnodes: The number of hosts, which faults know as "hosts".
        max_restarts: How many times the ranks may start again.

    Returns:
        The number of restarts, once every rank has exited with 0.

    Raises:
        RuntimeError: A rank failed, and no restart was left. The text has its traceback.
        ValueError: `script_args` is not such a list, or a number is out of range.
        FileNotFoundError: There is no such script.
    """
    argv = script.checked_argv("torchrun", script_args)
    counts = {"nproc_per_node": nproc_per_node, "nnodes": nnodes, "max_restarts": max_restarts}
    for (name, count), least in zip(counts.items(), (1, 1, 0), strict=True):
        if type(count) is not int or count < least:
            raise ValueError(f"{name} must be a whole number from {least} up, not {count!r}")
    if argv[0] != "-m" and not os.path.exists(argv[0]):
        raise FileNotFoundError(f"there is no script {argv[0]}")
    environment = _environment(nproc_per_node, max_restarts)
    for restarts in range(max_restarts + 1):
        environment["TORCHELASTIC_RESTART_COUNT"] = str(restarts)
        with tempfile.TemporaryDirectory(prefix="torchelastic_") as folder:
            procs = proc_mesh(hosts=nnodes, gpus=nproc_per_node, env=environment)
            try:
                failure = _attempt(procs, argv, folder)
            finally:
                procs.stop().get()
        if failure is None:
            return restarts
        if restarts < max_restarts:
            news = f"monarch: {failure.summary}; restart {restarts + 1} of {max_restarts}"
            print(printable(news), file=sys.stderr)
    assert failure is not None
    text = f"after {max_restarts} restart(s), {failure.summary}\n{failure.traceback}"
    error = RuntimeError(printable(text).rstrip())
    vars(error)["_monarch_signature"] = failure.signature
    raise error


def _environment(nproc_per_node: int, max_restarts: int) -> dict[str, str]:
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if nproc_per_node > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # so rank 0 serves the store
    }


def _attempt(procs: ProcMesh, argv: list[str], folder: str) -> _Failure | None:
    """Returns the first failure."""
    try:
        procs.monitor().get()  # or a rank that just ends first would be printed as a failure
        ranks: Any = procs.spawn("ranks", _Rank).flatten("rank")
        terminators: Any = procs.spawn("terminators", _Terminator).flatten("rank")
        master = ranks.slice(rank=0).get_host_port.call_one().get()
        size = procs.extent.nelements
        scripts = [
            ranks.slice(rank=rank)._monarch_script.call_one(master, argv, folder)
            for rank in range(size)
        ]
        exits = list(ranks._monarch_exit.stream())
    except (ActorError, SupervisionError) as error:
        return _Failure(f"the ranks could not start: {headline(error)}", str(error))
    try:
        for exit in exits:
            ending = exit.exception()
            assert isinstance(ending, SupervisionError), ending
            if ending.exit_code != 0:
                assert ending.rank is not None
                return _failure(ending, scripts[ending.rank])
        return None
    except Exception:
        exits.clear()  # a simulation at a dead end cannot be waited for
        raise
    finally:
        for rank in range(size):
            terminators.slice(rank=rank)._monarch_terminate.call_one()
        deadline_s = time.monotonic() + _GRACE_S
        with contextlib.suppress(TimeoutError):
            for exit in exits:
                exit.exception(max(0.0, deadline_s - time.monotonic()))


def _failure(ending: SupervisionError, ran: Future[_Failure | None]) -> _Failure:
    if ran.exception() is None and (raised := ran.get()):
        return raised._replace(summary=f"rank {ending.rank} {raised.summary}")
    if ending.exit_code is not None:
        return _Failure(f"rank {ending.rank} exited with {ending.exit_code}")
    how = "was lost" if ending.signal is None else f"was killed by signal {ending.signal}"
    return _Failure(f"rank {ending.rank} {how}", str(ending))

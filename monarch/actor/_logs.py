"""`ProcMesh.logging_option`."""

import math
from typing import TYPE_CHECKING, Any

from monarch.runtime import ids
from monarch.runtime.observe import LOGGING, ProcQuestions
from monarch.runtime.proc import Future, Promise, context, raising

if TYPE_CHECKING:
    from monarch.actor._proc_mesh import ProcMesh


def logging_option(
    mesh: "ProcMesh", stream_to_client: bool, aggregate_window_sec: float | None, level: int
) -> Future[None]:
    window_s = aggregate_window_sec
    if not isinstance(stream_to_client, bool):
        raise TypeError(f"stream_to_client must be True or False, not {stream_to_client!r}")
    if window_s is not None and not stream_to_client:
        raise ValueError("cannot set aggregate_window_sec without stream_to_client=True")
    if window_s is not None and not (
        isinstance(window_s, int | float) and 0 <= window_s < math.inf
    ):
        raise ValueError(f"aggregate_window_sec must be a number of seconds, not {window_s!r}")
    if not isinstance(level, int) or not 0 <= level <= 255:
        raise ValueError(f"level must be from 0 to 255, such as logging.INFO, not {level!r}")

    proc = context.speaker(mesh._home).proc
    by_host: dict[str, list[str]] = {}
    for id in mesh._node_ids():
        by_host.setdefault(ids.host_of(id), []).append(id)
    options = (proc.controller, mesh._roster.name, stream_to_client, window_s or None, level)
    done: Promise[None] = Promise(proc.backend, f"{mesh!r} to take its logging options")

    def finish(answers: dict[str, Any]) -> None:
        for host, problems in answers.items():
            if problems:
                text = f"cannot forward output from host {ids.host_name(host)}: {problems[0]}"
                done.resolve(raising(OSError(text)))
        done.resolve()

    with proc.mailbox.lock:
        mesh._require_running()
        questions = {host: (procs, *options) for host, procs in by_host.items()}
        proc.feature(ProcQuestions).ask(LOGGING, questions, finish)
    return done

"""The start of a proc that a host agent launched."""

import asyncio
import inspect
from types import ModuleType

from monarch.runtime import ids
from monarch.runtime.errors import (
    BOOTSTRAP,
    DIED,
    STOPPED,
    Cause,
    MeshFailure,
    ProcHalted,
    format_traceback,
    headline,
)
from monarch.runtime.messages import Dying
from monarch.runtime.observe import answer_questions, record_if_asked
from monarch.runtime.proc import Instance, Proc, context, unhandled
from monarch.runtime.proc.pickling import INLINE_BYTES_MAX, send_script_to_children
from monarch.runtime.seam import Backend, LaunchSpec, ProcOptions
from monarch.runtime.transport import LAST_WORDS_S
from monarch.runtime.util import Payload, chosen_gpu, end_fork
from monarch.shape import Extent, Point


class LaunchedRoot(Instance):
    """A launched proc's code outside its actors. When it fails, the proc does."""

    def __init__(self, proc: Proc, spec: LaunchSpec) -> None:
        super().__init__(proc, proc.id, spec["name"])
        self.point = Point(ids.rank_of(proc.id), Extent(spec["labels"], spec["sizes"]))

    def __str__(self) -> str:
        return f"<proc {self.name}{self.point}>"

    def supervise(self, failure: MeshFailure, escalate: bool) -> bool:
        if escalate:
            self.end(Cause(DIED, *unhandled(failure)))
        return escalate

    def end(self, cause: Cause, error: BaseException | None = None) -> None:
        proc = self.proc
        kind = BOOTSTRAP if cause.kind == BOOTSTRAP else DIED
        summary = f"its proc stopped itself: {cause.summary}" if cause.kind == STOPPED else None
        cause = cause._replace(
            kind=kind,
            summary=summary or cause.summary,
            host=ids.host_name(proc.id),
            pid=proc.backend.pid,
        )
        with proc.mailbox.lock:
            proc.exit(cause, proc.settings.stop_timeout)


def own_variables(id: str, spec: LaunchSpec, options: ProcOptions) -> dict[str, str]:
    """What a proc's environment has on top of its launch's."""
    return {"LOCAL_RANK": str(ids.rank_of(id) % spec["per_host"])} | options.get("env", {})


def boot(backend: Backend, id: str, spec: LaunchSpec) -> Proc:
    """Joins the job. The launcher calls `run_bootstrap` next, on the proc's first thread."""
    proc = Proc(
        backend, id, spec["controller"], spec["launcher"], lambda proc: LaunchedRoot(proc, spec)
    )

    def on_gone(id: str, cause: Cause) -> None:
        if id == proc.mailbox.host:
            backend.exit(1)

    def on_broken(cause: Cause) -> None:
        proc.mailbox.send(proc.mailbox.host, Dying(cause, budget_s=0.0))
        proc.mailbox.call_later(LAST_WORDS_S, lambda: backend.exit(1))

    proc.mailbox.on_gone.append(on_gone)
    proc.mailbox.on_broken = on_broken
    send_script_to_children()
    answer_questions(proc)
    if spec["settings"].get("telemetry"):  # a proc in its owner's process has that one's settings
        proc.passed_on["telemetry"] = True
    with proc.mailbox.lock:  # so that nothing is recorded late, or sent early
        record_if_asked(proc)
        proc.mailbox.open()
    return proc


def main_module(proc: Proc) -> ModuleType:
    """What the launcher must make that proc see as `__main__`, before it runs any user code."""
    module = proc.serializer.scripts.main_module
    assert module is not None
    return module


def run_bootstrap(proc: Proc, bootstrap: Payload) -> None:
    """An empty payload stands for no bootstrap, and runs no user code."""
    token = context.instance_var.set(proc.root)
    try:
        if bootstrap:
            if not isinstance(bootstrap, bytes):
                bootstrap = [*map(bytearray, bootstrap)]  # writable, and not shared among procs
            result = proc.serializer.loads(bootstrap)()
            if inspect.iscoroutine(result):
                with asyncio.Runner(loop_factory=proc.backend.new_event_loop) as runner:
                    runner.run(result)
            proc.gpu = chosen_gpu()
    except ProcHalted:
        raise
    except BaseException as error:
        if proc.is_inherited:
            end_fork(error)
        message = f"Bootstrap of {proc.root} failed."
        packed = proc.serializer.pack_error(error, message, INLINE_BYTES_MAX)
        summary = f"its bootstrap raised {headline(error)}"
        proc.root.end(Cause(BOOTSTRAP, summary, format_traceback(error), error=packed))
    else:
        if proc.is_inherited:
            end_fork(None)
        proc.become_ready()
    finally:
        context.instance_var.reset(token)

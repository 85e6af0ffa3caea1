"""The controller's proc: the root of the ownership tree."""

import sys
from collections import deque
from collections.abc import Callable
from functools import partial

from monarch.runtime import ids
from monarch.runtime.errors import STOPPED, Cause, MeshFailure, ProcHalted, format_traceback
from monarch.runtime.messages import TraceBatch
from monarch.runtime.observe import Collector, answer_questions
from monarch.runtime.proc import Future, Instance, Proc, Promise, context, on_done
from monarch.runtime.proc.pickling import Scripts
from monarch.runtime.proc.serving import log_prefix
from monarch.runtime.seam import Backend
from monarch.runtime.util import report

_BURST_S = 5.0


class UnhandledFault(Exception):
    """What the default fault hook raises."""


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Decides what happens when a rank fails in a mesh that the script itself owns.

    Assign your own function to `monarch.actor.unhandled_fault_hook`. It runs on another thread. If
    it returns, the failure is dropped. If it raises, as this default does, the failure is printed
    and the main thread gets KeyboardInterrupt.

    Args:
        failure: Which rank failed, and why.
    """
    raise UnhandledFault(failure.report())


def _current_hook() -> Callable[[MeshFailure], object]:
    return getattr(sys.modules.get("monarch.actor"), "unhandled_fault_hook", unhandled_fault_hook)


class Controller(Instance):
    """Also the root of a process that has joined the job, which is not its `proc.controller`."""

    def __init__(self, proc: Proc) -> None:
        self.has_joined = proc.id != proc.controller
        super().__init__(proc, proc.id if self.has_joined else "root", "root")
        self._faults: deque[MeshFailure] = deque()  # the first is with the hook
        self._last_interrupt: tuple[object, float] = (None, 0.0)  # for which mesh, and when
        self._script_died_of_it = False  # so its traceback is all the report that is needed
        self._shutdown: Promise[None] | None = None
        self._hook_idle: Callable[[], None] = lambda: None
        proc.mailbox.on(TraceBatch, lambda id, it: proc.feature(Collector).add(id, it.records))

    def supervise(self, failure: MeshFailure, escalate: bool) -> bool:
        if escalate:
            self._faults.append(failure)
            if len(self._faults) == 1:
                try:
                    self.proc.backend.start_thread("unhandled_fault_hook", self._run_hook)
                except RuntimeError as error:
                    self._interrupt(self._faults.pop(), error)
        return escalate

    def end(self, cause: Cause, error: BaseException | None = None) -> None:
        with self.proc.mailbox.lock:
            if self.ending is None:
                self.supervise(MeshFailure("root", 0, f"actor {self}", cause), escalate=True)

    def shut_down(self, budget_s: float) -> Future[None]:
        proc = self.proc
        cause = Cause(STOPPED, "the controller shut down")

        def finish() -> None:
            for callback in proc.before_exit:
                callback()
            done.resolve()

        def end_host() -> None:
            proc.mailbox.close(cause)
            proc.backend.end_host(proc.mailbox.host, finish)

        def hear_faults() -> None:
            # What a process that joined has sent must arrive, since its receivers live on.
            drain = partial(proc.mailbox.when_drained, budget_s, end_host)
            last_step = drain if self.has_joined else end_host
            self._hook_idle = proc.mailbox.once_within(budget_s, last_step)
            if not self._faults:
                self._hook_idle()

        with proc.mailbox.lock:
            if self._shutdown is None:
                done = self._shutdown = Promise(proc.backend, "the controller to shut down")
                on_done(proc.wind_down(cause, budget_s), hear_faults)
            return self._shutdown

    def _run_hook(self) -> None:
        context.instance_var.set(self)
        while True:
            failure = self._faults[0]
            try:
                _current_hook()(failure)
            except ProcHalted:
                raise
            except BaseException as error:
                self._interrupt(failure, error)
            with self.proc.mailbox.lock:
                self._faults.popleft()
                if not self._faults:
                    self._hook_idle()
                    return

    def _interrupt(self, failure: MeshFailure, error: BaseException) -> None:
        backend = self.proc.backend
        # Ranks tend to fail together, and more interrupts would only break the user's `finally`.
        mesh, (last_mesh, last_s) = (failure.mesh_name, failure._generation), self._last_interrupt
        is_news = mesh != last_mesh or backend.now() - last_s > _BURST_S
        if is_news and not self.proc.mailbox.is_locked():
            self._script_died_of_it = backend.let_script_meet_failure(lambda: bool(self.ending))
        if not isinstance(error, UnhandledFault):
            raised = f"unhandled_fault_hook raised:\n{format_traceback(error).rstrip()}"
            report(f"Unhandled failure: {failure.report()}\n{raised}")
        elif not self._script_died_of_it:
            report(f"Unhandled failure: {failure.report()}")
        if is_news:
            self._last_interrupt = (mesh, backend.now())
            backend.interrupt_controller(failure, is_over=self.ending is not None)


def start_controller(
    backend: Backend, host: str, joining: str = "", inherited: Scripts | None = None
) -> Controller:
    """`joining` is the controller of a job that is running, and `inherited` a parent's code."""
    id = ids.client_of(host)
    proc = Proc(backend, id, joining or id, joining or id, Controller)
    if inherited is not None:
        proc.serializer.scripts = inherited.inherited_by(id)
    log_prefix.install()
    answer_questions(proc)
    proc.mailbox.open()
    proc.become_ready()
    assert isinstance(proc.root, Controller)
    context.job_roots[proc.job] = proc.root
    return proc.root

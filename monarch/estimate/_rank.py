"""A rank of an estimate: it runs the script until enough optimizer steps have ended."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from monarch import config
from monarch.actor import Port, endpoint
from monarch.estimate._guard import guard_files
from monarch.estimate._recording import Recording
from monarch.estimate._result import RankEstimate
from monarch.estimate._shortcuts import take_shortcuts
from monarch.sim._carriers import here
from monarch.sim._torch.cuda import gpus_of
from monarch.spmd._torchrun import _Rank

_BACKWARDS_MAX: Final = 1024  # in one step
_FIRST_OP_CPU_S: Final = 90.0


class Report(NamedTuple):
    rank: int
    estimate: RankEstimate | None
    notes: dict[str, str]  # by kind
    problem: str | None
    is_own: bool  # the problem says nothing of the other ranks


class EstimatedRank(_Rank):
    """Its proc is a process of its own, so it may change torch for good."""

    def __init__(
        self, live: list[int], nnodes: int, nproc_per_node: int, steps: int, checks: set[int]
    ) -> None:
        super().__init__()
        self.rank, self.world_size = live[self.rank], nnodes * nproc_per_node
        self.group_rank, self.local_rank = divmod(self.rank, nproc_per_node)
        self.group_world_size, self.local_world_size = nnodes, nproc_per_node
        self._steps = steps
        self._first_optimizer: object = None
        self._backwards = 0
        proc = here.proc
        assert proc is not None
        config.configure(prefix_python_logs_with_actor=False)
        proc.procs_per_host = nproc_per_node
        proc.world.has_read_fake_data = True  # the recording says which reads matter
        gpus = gpus_of(proc)
        assert gpus.meter is not None
        self._recording = gpus.meter.recorder = Recording(
            self.rank, gpus, gpus.meter, self.rank in checks
        )

    @endpoint(explicit_response_port=True)
    def _monarch_estimate(
        self,
        port: Port[Report],
        master: tuple[str, int],
        argv: list[str],
        folder: str,
        started_s: float,
    ) -> None:
        self._port = port
        recording = self._recording
        register_optimizer_step_pre_hook(lambda optimizer, *_: recording.before_step(optimizer))
        register_optimizer_step_post_hook(self._stepped)
        _before(torch.autograd, "backward", self._count_backward)
        _before(torch.serialization, "_save", lambda: recording.guessed("saved"))
        take_shortcuts()
        guard_files(started_s, recording.refuse)
        recording.expect_progress(_FIRST_OP_CPU_S)
        if failure := self._run_script(master, argv, folder):
            is_own = not (failure.signature and failure.signature[0].startswith("Dist"))
            self._report(
                f"rank {self.rank} {failure.summary}\n{failure.traceback}".rstrip(), is_own
            )
        if self._status:
            self._report(f"rank {self.rank} exited with {self._status}")
        self._report()

    def _stepped(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """A step ends when the first optimizer has stepped, however many others there are."""
        self._recording.after_step(optimizer)
        if self._first_optimizer is None:
            self._first_optimizer = optimizer
        if optimizer is self._first_optimizer:
            self._backwards = 0
            self._recording.end_step()
            if len(self._recording.step_ends_ns) == self._steps or self._recording.refusal:
                self._report()

    def _count_backward(self) -> None:
        self._backwards += torch._C._current_graph_task_id() == -1
        if self._backwards > _BACKWARDS_MAX:
            self._report(_no_step(f"rank {self.rank} ran {_BACKWARDS_MAX} backward passes"))

    def _report(self, problem: str | None = None, is_own: bool = True) -> None:
        """It does not return, since the script's `finally` might save a checkpoint."""
        recording, estimate = self._recording, None
        recording.expect_progress(0)
        steps, notes = len(recording.step_ends_ns), dict(recording.guesses)
        problem = recording.refusal or problem
        if problem is None and not steps:
            problem = _no_step(f"rank {self.rank}'s script ended")
        if problem is None and (estimate := recording.result()) is None:
            problem = (
                f'rank {self.rank} put no tensor on "cuda", and only work on GPUs is estimated'
            )
        if problem is None and steps == 1:
            notes["short"] = "The script took one step, so its time includes building the model."
        self._port.send(
            Report(self.rank, estimate, notes, problem, is_own and not recording.refusal)
        )
        threading.Event().wait()


def _no_step(what: str) -> str:
    return f"{what} with no step of a torch.optim.Optimizer, by which an estimate finds the steps"


def _before(owner: Any, name: str, action: Callable[[], None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    setattr(owner, name, stand_in)

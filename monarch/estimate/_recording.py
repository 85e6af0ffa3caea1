"""What one rank's GPU does, from the start of its script to the end of its last measured step."""

import gc
import linecache
import signal
import sys
import traceback
from collections import Counter
from collections.abc import Iterable
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import SyncBatchNorm
from torch.utils._pytree import tree_leaves

from monarch.estimate._result import RankEstimate
from monarch.sim._torch import labels
from monarch.sim._torch.cuda import Gpus
from monarch.sim._torch.memory import Owner, owner_of
from monarch.sim._torch.meter import Meter, Span
from monarch.sim._torch.stream_order import users_line

_USES: Final = ("parameters", "gradients", "optimizer", "activations")
_WARM_UP_STEPS: Final = 2  # the first makes the optimizer's state, and DDP settles in the second
_NEXT_OP_CPU_S: Final = 15.0
_NOTES: Final = {
    "shape": "A tensor's shape depends on values that fake tensors lack, and is likely too small,",
    "counts": "The script read integers that fake tensors lack, and got zeros,",
    "choice": "The script read a flag or an integer that fake tensors lack, and got 0,",
    "compiled": "torch.compile is not modelled, so this is for the eager code. It is called",
    "saved": "The script saved fake tensors, so that checkpoint holds no real weights,",
}


class Recording:
    def __init__(self, rank: int, gpus: Gpus, meter: Meter, is_a_check: bool) -> None:
        self.guesses: dict[str, str] = {}  # a sentence for each kind
        self.refusal: str | None = None
        self.step_ends_ns: list[int] = []
        self._rank = rank
        self._is_a_check = is_a_check
        self._gpus = gpus
        self._meter = meter
        self._spans: list[Span] = []
        self._changes: list[tuple[int, Owner, int]] = []  # when, whose memory, and by how much
        self._overflow: str | None = None
        self._peak_bytes: Counter[int] = Counter()  # by GPU

    def expect_progress(self, cpu_s: float) -> None:
        """A rank that runs only as a check is killed if it spins, as on too small a dataset."""
        if self._is_a_check:
            signal.setitimer(signal.ITIMER_VIRTUAL, cpu_s)

    def ran(self, span: Span) -> None:
        self.expect_progress(_NEXT_OP_CPU_S)
        self._spans.append(span)

    def changed(self, owner: Owner, by_bytes: int, reserved_bytes: int) -> None:
        index = owner.memory.index
        self._changes.append((self._spans[-1].end_ns if self._spans else 0, owner, by_bytes))
        self._peak_bytes[index] = max(self._peak_bytes[index], reserved_bytes)

    def overflowed(self, message: str) -> None:
        self._overflow = self._overflow or f"{place()}\n{message}"

    def refuse(self, problem: str) -> None:
        self.refusal = self.refusal or problem

    def guessed(self, what: str) -> None:
        if what == "choice" and not self.step_ends_ns:
            return  # it is setting up, as when `trunc_normal_` asks whether to draw again
        if _is_under(SyncBatchNorm.forward):
            return  # it leaves out ranks with empty batches, which changes no later shape
        if what not in self.guesses:
            self.guesses[what] = f"{_NOTES[what]} {place()}"
        if (
            what in ("shape", "counts")
            and self.refusal is None
            and _is_under(torch.nn.Module._call_impl)
        ):
            self.refuse(
                f"the model's work depends on values that fake tensors lack, {place()}\n"
                "They read as zeros, so the estimate would be far too low. For routing to experts,"
                " estimate a version that gives each a fixed share."
            )

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = [it for group in optimizer.param_groups for it in group["params"]]
        _mark(parameters, "parameters")
        with torch._C.DisableTorchFunction():
            _mark((it.grad for it in parameters), "gradients")

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        _mark(tree_leaves(list(optimizer.state.values())), "optimizer")

    def end_step(self) -> None:
        self.step_ends_ns.append(self._meter.ready_ns(self._gpus.queue(self._gpus.current)))

    def result(self) -> RankEstimate | None:
        """None if it has used no GPU. It needs at least one step."""
        if not self._peak_bytes:
            return None
        # Those that no optimizer has: frozen ones, and FSDP's gathered copies.
        _mark((it for it in gc.get_objects() if type(it) is torch.nn.Parameter), "parameters")
        ends_ns = self.step_ends_ns
        if len(ends_ns) == 1:
            ends_ns = [min((it.start_ns for it in self._spans), default=0), *ends_ns]
        ends_ns = ends_ns[min(_WARM_UP_STEPS, len(ends_ns) - 1) - 1 :]
        start_ns, end_ns, scale = ends_ns[0], ends_ns[-1], 1e9 * (len(ends_ns) - 1)
        spans = [it for it in self._spans if it.end_ns > start_ns and it.start_ns < end_ns]
        compute_ns = _covered_ns((it for it in spans if not it.is_communication), start_ns, end_ns)
        busy_ns = _covered_ns(spans, start_ns, end_ns)
        seconds = {
            "compute": compute_ns / scale,
            "communication": (busy_ns - compute_ns) / scale,
            "idle": (end_ns - start_ns - busy_ns) / scale,
        }
        [(index, peak_bytes)] = self._peak_bytes.most_common(1)
        uses, held = self._memory(index, start_ns, end_ns)
        uses["cache"] = peak_bytes - sum(uses.values())
        step_s = (end_ns - start_ns) / scale
        return RankEstimate(
            self._rank, step_s, seconds, peak_bytes, uses, self._overflow, spans, held
        )

    def _memory(
        self, index: int, start_ns: int, end_ns: int
    ) -> tuple[dict[str, int], list[tuple[int, int]]]:
        """The uses at the moment when tensors held most, and what they held between those times."""
        uses = dict.fromkeys(_USES, 0)
        peak, held_bytes, peak_bytes, now_ns, held = dict(uses), 0, 0, 0, {}
        for time_ns, owner, by_bytes in self._changes:
            if owner.memory.index == index:
                uses[owner.use or "activations"] += by_bytes
                held_bytes += by_bytes
                if by_bytes > 0 and held_bytes >= peak_bytes:
                    peak, peak_bytes = dict(uses), held_bytes
                if start_ns <= (now_ns := max(now_ns, time_ns)) <= end_ns:
                    held[now_ns] = held_bytes
        return peak, list(held.items())


def place() -> str:
    line = users_line()
    if line is None:
        return "inside torch"
    return f"at {line[0]}:{line[1]}: {linecache.getline(*line).strip()}"


def _is_under(function: Any) -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is function.__code__ for frame, _ in frames)


def _mark(values: Iterable[Any], use: str) -> None:
    for value in values:
        if isinstance(value, Tensor) and (owner := owner_of(labels.memory_of(value))) is not None:
            owner.use = owner.use or use


def _covered_ns(spans: Iterable[Span], start_ns: int, end_ns: int) -> int:
    covered_ns, reached_ns = 0, start_ns
    for span in sorted(spans, key=lambda it: it.start_ns):
        if (stop_ns := min(span.end_ns, end_ns)) > reached_ns:
            covered_ns += stop_ns - max(span.start_ns, reached_ns)
            reached_ns = stop_ns
    return covered_ns

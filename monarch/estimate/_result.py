"""An estimate, as numbers, as text and as a timeline."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from monarch._public import public
from monarch.estimate._failures import Goodput
from monarch.sim._costs.allocator import in_units
from monarch.sim._costs.device import Device

if TYPE_CHECKING:
    from monarch.sim._torch.meter import Span

_JSON_VERSION: Final = 1


@public("monarch.estimate")
class EstimateError(RuntimeError):
    """The script failed, or an estimate of it would be wrong. The message says why."""


@public("monarch.estimate")
@dataclasses.dataclass(frozen=True)
class RankEstimate:
    """The estimate for one of the ranks that ran.

    Attributes:
        rank: Its `RANK`.
        step_seconds: The time of one optimizer step, once the job has warmed up.
        seconds: That time, split into "compute", "communication" that no compute hides, and "idle".
        peak_bytes: The most that torch's allocator reserves on its GPU.
        bytes: That memory, split into "parameters", "gradients", "optimizer" and "activations" at
            the moment when tensors hold most, and the allocator's "cache".
        out_of_memory: Where and how it first runs out of memory, or None if it fits.
    """

    rank: int
    step_seconds: float
    seconds: dict[str, float]
    peak_bytes: int
    bytes: dict[str, int]
    out_of_memory: str | None
    _spans: "Sequence[Span]" = dataclasses.field(default=(), repr=False, compare=False)
    _held: Sequence[tuple[int, int]] = dataclasses.field(default=(), repr=False, compare=False)


@public("monarch.estimate")
@dataclasses.dataclass(frozen=True)
class Estimate:
    """The step time and memory of a job. Its `str` is the report that `monarch estimate` prints.

    Attributes:
        device: The kind of GPU.
        nnodes: The number of hosts.
        nproc_per_node: The number of ranks on each.
        ranks: A `RankEstimate` for each rank that ran.
        notes: Reasons to doubt this estimate, as sentences.
        goodput: What failures cost, if an `mtbf` was given.
    """

    device: Device
    nnodes: int
    nproc_per_node: int
    ranks: tuple[RankEstimate, ...]
    notes: tuple[str, ...] = ()
    goodput: Goodput | None = None

    @property
    def step_seconds(self) -> float:
        """The time of one optimizer step, on the slowest rank."""
        return max(it.step_seconds for it in self.ranks)

    @property
    def peak_bytes(self) -> int:
        """The most memory that any rank reserves. If the job does not fit, it is what it needs."""
        return self._fullest.peak_bytes

    @property
    def fits(self) -> bool:
        """Whether no rank runs out of memory."""
        return all(it.out_of_memory is None for it in self.ranks)

    def as_dict(self) -> dict[str, Any]:
        """Returns what `monarch estimate --json` prints."""
        return {
            "version": _JSON_VERSION,
            "device": self.device.name,
            "nnodes": self.nnodes,
            "nproc_per_node": self.nproc_per_node,
            "step_seconds": self.step_seconds,
            "seconds": self._busiest.seconds,
            "peak_bytes": self.peak_bytes,
            "bytes": self._fullest.bytes,
            "capacity_bytes": self.device.memory,
            "fits": self.fits,
            "out_of_memory": self._fullest.out_of_memory,
            **(self.goodput._asdict() if self.goodput else {}),
            "ranks": [
                {name: value for name, value in vars(it).items() if not name.startswith("_")}
                for it in self.ranks
            ],
            "notes": list(self.notes),
        }

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the measured steps as a Chrome trace, which ui.perfetto.dev opens.

        Args:
            path: A name that ends in `.json`.

        Raises:
            ValueError: The name has another ending.
        """
        check_trace_path(path)
        start_ns = min((span.start_ns for it in self.ranks for span in it._spans), default=0)
        events = [event for it in self.ranks for event in _events(it, start_ns)]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __str__(self) -> str:
        busiest, fullest = self._busiest, self._fullest
        size, ran = self.nnodes * self.nproc_per_node, [it.rank for it in self.ranks]
        lines = [
            f"{size:,} x {self.device.name}, on {self.nnodes:,} host{'s' * (self.nnodes > 1)}."
            f" Rank{'s' * (len(ran) > 1)} {', '.join(map(str, ran))} ran"
            + (", and the rest answered as their likes do." if len(ran) < size else "."),
            "",
            _row("Step time", in_time(self.step_seconds), f"rank {busiest.rank}"),
            *(
                _row(f"  {label}", in_time(seconds), f"{seconds / (self.step_seconds or 1):.0%}")
                for label, seconds in zip(
                    ("compute", "exposed communication", "idle"),
                    busiest.seconds.values(),
                    strict=True,
                )
            ),
            _row("Peak memory", in_units(self.peak_bytes), f"rank {fullest.rank}"),
            *(
                _row(f"  {use}".replace("cache", "allocator's cache"), in_units(size_bytes))
                for use, size_bytes in fullest.bytes.items()
            ),
            "",
        ]
        capacity = in_units(self.device.memory)
        if self.fits:
            lines.append(f"It fits in {capacity}.")
        else:
            lines.append(f"It does not fit in {capacity}. Rank {fullest.rank} runs out")
            lines[-1] += f" {fullest.out_of_memory}"
        if self.goodput is not None:
            share, interval_s = self.goodput
            steps = interval_s / (self.step_seconds or 1)
            lines.append(
                f"With failures, {share:.1%} of the time is useful, at the best checkpoint"
                f" interval: {in_time(interval_s)}, or {steps:,.0f} steps."
            )
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    @property
    def _busiest(self) -> RankEstimate:
        """The others wait for it."""
        return min(self.ranks, key=lambda it: it.seconds["idle"] - it.step_seconds)

    @property
    def _fullest(self) -> RankEstimate:
        return max(self.ranks, key=lambda it: (it.out_of_memory is not None, it.peak_bytes))


def check_trace_path(path: str | os.PathLike[str]) -> None:
    if not os.fspath(path).lower().endswith(".json"):
        raise ValueError(
            f"an estimate's trace is for Perfetto, so its name must end in .json: {path}"
        )


def in_time(seconds: float) -> str:
    for unit, length_s in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length_s * (2 if length_s > 1 else 1):
            return f"{seconds / length_s:,.{3 if length_s == 1 else 1}f} {unit}"
    return f"{seconds * 1e3:.3f} ms"


def _row(label: str, figure: str, remark: str = "") -> str:
    return f"{label:<24}{figure:>14}  {remark}".rstrip()


def _events(rank: RankEstimate, start_ns: int) -> list[dict[str, Any]]:
    def title(kind: str, tid: int, name: str) -> dict[str, Any]:
        return {"name": f"{kind}_name", "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}

    pid = rank.rank + 1
    rows = {name: tid for tid, name in enumerate(dict.fromkeys(it.stream for it in rank._spans))}
    events = [title("process", 0, f"rank {rank.rank}")]
    events += [title("thread", tid, name) for name, tid in rows.items()]
    for span in rank._spans:
        times = {"ts": (span.start_ns - start_ns) / 1e3, "dur": (span.end_ns - span.start_ns) / 1e3}
        events.append({"name": span.name, "ph": "X", "pid": pid, "tid": rows[span.stream], **times})
    for time_ns, held_bytes in rank._held:
        when = {"pid": pid, "ts": max(0, time_ns - start_ns) / 1e3}
        events.append({"name": "GPU bytes", "ph": "C", **when, "args": {"held": held_bytes}})
    return events

"""`estimate`: runs a few ranks of a torchrun job in a simulation with a device."""

import contextlib
import dataclasses
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Final, NoReturn

from monarch.actor import SupervisionError, proc_mesh
from monarch.estimate._failures import Goodput, goodput
from monarch.estimate._result import Estimate, EstimateError
from monarch.estimate._roles import LIVE_MAX, Roles
from monarch.runtime.util import printable, script
from monarch.sim import Deadlock, Network, Simulation
from monarch.sim._costs.device import AnyDevice, Device, find
from monarch.spmd._torchrun import _environment

if TYPE_CHECKING:
    from monarch.estimate._rank import Report
    from monarch.sim._torch.sample import Sample

_MASTER: Final = ("127.0.0.1", 29500)  # of the simulated network
_STEP_MAX_S: Final = 3600
_FILE_TICK_S: Final = 0.02  # by which the times of files can lag


class _Over(Exception):
    """Ends a simulation at once, with its ranks where they are."""


@dataclasses.dataclass
class _Failed(Exception):
    problem: str
    rank: int | None = None  # if the others could have gone on
    notes: Sequence[str] = ()

    def explained(self, sample: "Sample") -> EstimateError:
        notes = list(self.notes)
        if len(sample.live) < sample.world_size:
            ran = ", ".join(map(str, sample.live))
            notes.append(f"Of {sample.world_size:,} ranks, only these ran: {ran}.")
        return EstimateError(printable("\n".join([self.problem, *(f"Note: {it}" for it in notes)])))


def estimate(
    script_args: Sequence[str | os.PathLike[str]],
    *,
    device: AnyDevice,
    nnodes: int = 1,
    nproc_per_node: int = 1,
    steps: int = 3,
    ranks: Collection[int] | None = None,
    mtbf: float | None = None,
    checkpoint_time: float | None = None,
    restart_time: float | None = None,
) -> Estimate:
    """Estimates the step time and memory of a torchrun job, without a GPU.

    It runs the unmodified script with fake tensors, on one rank for each role, and stops it after a
    few optimizer steps. It may start the script several times to find the roles. What the script
    prints goes to stderr, and the files that it writes are real.

    Args:
        script_args: `[path, *arguments]` or `["-m", module, *arguments]`.
        device: The kind of GPU: a name such as "H100", a file, or a `monarch.simulator.Device`.
        nnodes: The number of hosts.
        nproc_per_node: The number of ranks on each.
        steps: How many optimizer steps to run. The time is the mean of those after the second, or
            else that of the last.
        ranks: One rank for each role, if you know them. Rank 0 runs too, and any that these need.
        mtbf: The mean seconds between failures of the whole job, for the result's `goodput`.
        checkpoint_time: The seconds for which a checkpoint holds the job up. `mtbf` needs it.
        restart_time: The seconds from a failure until the job is running again. The default is 0.

    Returns:
        An `Estimate`. A job that runs out of memory has one too, whose `fits` is false.

    Raises:
        EstimateError: The script failed, or an estimate of it would be wrong.
        ValueError: An argument is out of range, or the device is unknown.
        FileNotFoundError: There is no such script.
    """
    failures = checked_goodput(mtbf, checkpoint_time, restart_time)
    return run(script_args, device, nnodes, nproc_per_node, steps, ranks, failures, lambda: None)


def checked_goodput(
    mtbf: float | None, checkpoint_time: float | None, restart_time: float | None
) -> Goodput | None:
    times = {"mtbf": mtbf, "checkpoint_time": checkpoint_time, "restart_time": restart_time}
    for name, seconds in times.items():
        if seconds is not None and not (
            isinstance(seconds, int | float) and 0 <= seconds < math.inf
        ):
            raise ValueError(
                f"{name} takes seconds, a finite number of at least 0; got {seconds!r}"
            )
    if mtbf is None and checkpoint_time is None and restart_time is None:
        return None
    if not mtbf or checkpoint_time is None:
        raise ValueError("the cost of failures needs both an mtbf above 0 and a checkpoint time")
    return goodput(mtbf, checkpoint_time, restart_time or 0.0)


def run(
    script_args: Sequence[str | os.PathLike[str]],
    device: AnyDevice,
    nnodes: int,
    nproc_per_node: int,
    steps: int,
    ranks: Collection[int] | None,
    failures: Goodput | None,
    before_attempt: Callable[[], None],
) -> Estimate:
    argv, device = script.checked_argv("estimate", script_args), find(device)
    for name, count, least in (
        ("nnodes", nnodes, 1),
        ("nproc_per_node", nproc_per_node, 1),
        ("steps", steps, 2),
    ):
        if type(count) is not int or count < least:
            raise ValueError(f"{name} must be a whole number from {least} up, not {count!r}")
    size = nnodes * nproc_per_node
    if ranks is not None and (
        len(ranks) > LIVE_MAX or not all(type(it) is int and 0 <= it < size for it in ranks)
    ):
        raise ValueError(
            f"ranks takes up to {LIVE_MAX} numbers from 0 to {size - 1}, not {ranks!r}"
        )
    if argv[0] != "-m" and not os.path.exists(argv[0]):
        raise FileNotFoundError(f"there is no script {argv[0]}")

    from monarch.sim._torch.sample import Sample

    roles, started_s = Roles(size, ranks), time.time() - _FILE_TICK_S
    while True:
        before_attempt()
        sample = Sample(roles.live, size, nproc_per_node)
        try:
            reports = _attempt(argv, device, sample, steps, roles.checks, started_s)
        except _Failed as failed:
            if roles.add_needed(sample):
                pass
            elif failed.rank in roles.checks:
                roles.drop_checks(failed.problem.partition("\n")[0])
            else:
                raise failed.explained(sample) from None
        else:
            found = [it.estimate for it in reports if it.estimate is not None]
            if not (roles.add_needed(sample) or roles.add_unlike(found)):
                break
        names = ", ".join(map(str, roles.live))
        print(f"monarch: starting again, with these ranks: {names}", file=sys.stderr)
    by_kind = {kind: note for it in reversed(reports) for kind, note in it.notes.items()}
    notes = filter(None, [*by_kind.values(), roles.note])
    return Estimate(device, nnodes, nproc_per_node, tuple(found), tuple(notes), failures)


def _attempt(
    argv: list[str],
    device: Device,
    sample: "Sample",
    steps: int,
    checks: set[int],
    started_s: float,
) -> "list[Report]":
    from monarch.estimate._rank import EstimatedRank
    from monarch.sim._torch.sample import Incomplete

    reports: list[Report] = []
    shape = sample.world_size // sample.per_host, sample.per_host

    def program() -> NoReturn:
        procs = proc_mesh(
            hosts=len(sample.live),
            gpus=1,
            env=_environment(sample.per_host, 0) | {"TORCHELASTIC_RESTART_COUNT": "0"},
        )
        procs.monitor().get()  # a death is an error of the call, and not for the fault hook
        ranks: Any = procs.spawn("ranks", EstimatedRank, sample.live, *shape, steps, checks)
        for reply in ranks._monarch_estimate.stream(_MASTER, argv, folder, started_s):
            reports.append(reply.get())
            if reports[-1].problem is not None:
                break
        raise _Over

    simulation = Simulation(
        tensors="fake",
        isolation="process",
        device=device,
        network=Network(latency=device.network_latency, jitter=0),
        max_time=(steps + 1) * _STEP_MAX_S,
    )
    simulation._world.sample = sample
    try:
        with (
            tempfile.TemporaryDirectory(prefix="torchelastic_") as folder,
            contextlib.redirect_stdout(sys.stderr),
            contextlib.suppress(_Over),
        ):
            simulation.run(program)
    except (Deadlock, TimeoutError, Incomplete) as error:
        raise _Failed(f"the job could not go on: {error}") from None
    except SupervisionError as error:
        rank = sample.live[error.rank or 0]
        if error.signal == signal.SIGVTALRM:
            raise _Failed(f"rank {rank} ran on without using its GPU", rank) from None
        raise _Failed(f"rank {rank} died: {error}") from None
    for report in reports:
        if report.problem is not None:
            raise _Failed(
                report.problem, report.rank if report.is_own else None, [*report.notes.values()]
            )
    return sorted(reports, key=lambda it: it.rank)

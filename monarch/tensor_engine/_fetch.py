"""Calls whose results come back to the controller."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from monarch.actor._endpoint import ValueStream
from monarch.runtime.proc import future as runtime
from monarch.tensor_engine import _stacks
from monarch.tensor_engine._cargo import Cargo
from monarch.tensor_engine._commands import ALIAS, CALL, PROBE, RETURN, detached
from monarch.tensor_engine._engine import Engine, entry
from monarch.tensor_engine._handles import Handle, Lane
from monarch.tensor_engine._history import Failure, Fate
from monarch.tensor_engine._link import Reply, block_on, wait_for
from monarch.tensor_engine._mesh import DeviceMesh

T = TypeVar("T")


class Future(runtime.Mapped[T]):
    """A value on its way from the workers: `result(timeout)`, `get`, `exception` or `await`."""

    def _block(self, timeout: float | None) -> None:
        wait_for(self._source, timeout)
        self._ready()


def _call(lane: Lane, cargo: Cargo, mutated: Sequence[int], purpose: int) -> tuple[int, Fate]:
    """Goes straight to the engine. Returns its seq, which is its result's ref too."""
    engine, fate = lane.engine, Fate()
    seq = next(engine.numbers)
    inputs = cargo.handles
    task, refs = cargo.task(mutated=mutated), [handle.ref for handle in inputs]
    read = () if purpose == PROBE else inputs
    _, stack, reads, writes = entry(seq, read, (), [inputs[index] for index in mutated])
    command = (CALL, seq, refs, [seq], task, purpose, detached(cargo.payload))
    engine.submit(lane, command, (seq, stack, reads, [*writes, fate]))
    return seq, fate


def _raise_any(engine: Engine, replies: Sequence[Reply], fate: Fate) -> None:
    with engine.lock:
        for reports, _ in replies:
            engine.history.learn(reports)
        failure = engine.history.failure_of(fate)
    if failure is not None:
        raise failure.exception(engine.link.serializer)


def gather(
    lane: Lane,
    cargo: Cargo,
    mutated: Sequence[int],
    build: Callable[[list[Any]], T],
    fails_fast: bool = False,
    purpose: int = RETURN,
) -> Future[T]:
    """Calls on the lane's ranks, and gives `build` their results."""
    engine = lane.engine
    ref, fate = _call(lane, cargo, mutated, purpose)

    def finish(source: runtime.Future[dict[int, Reply]]) -> T:
        replies = source.get()
        _raise_any(engine, list(replies.values()), fate)
        return build([replies[rank][1][0] for rank in lane.mesh._shape.ndslice])

    future = Future(engine.fence(lane, ref, fails_fast, cargo.handles), finish)
    engine.keep_pace()
    return future


def input_guard(lane: Lane, cargo: Cargo) -> Callable[[runtime.Future[T]], runtime.Future[T]]:
    """Makes a Future fail if any input has. Only the controller knows of other ranks' failures."""
    if not cargo.handles:
        return lambda future: future
    engine, inputs = lane.engine, Handle(lane, None)
    engine.issue(lane, (ALIAS, next(engine.numbers), (), ()), cargo.handles, [inputs], ())
    fence, fate = engine.fence(lane, None, inputs=cargo.handles), inputs.storage

    def guard(future: runtime.Future[T]) -> runtime.Future[T]:
        def finish(_: object) -> T:
            if fence.exception() is not None:
                future.get()  # a caller expects its own error for a dead actor
            _raise_any(engine, list(fence.get().values()), fate)
            return future.get()

        with engine.lock:
            both = runtime.all_done(future._threads, future._reason, [fence, future])
        both._holdup = lambda: (future if fence._ready() else fence)._holdup()  # type: ignore[method-assign]
        return Future(both, finish)

    return guard


def stream(lane: Lane, cargo: Cargo, mutated: Sequence[int]) -> ValueStream[Any]:
    engine, stack = lane.engine, _stacks.capture()
    guard: Any = input_guard(lane, cargo)
    seq, fate = _call(lane, cargo, mutated, RETURN)

    def finish(arrival: runtime.Future[Reply]) -> Any:
        reports, values = arrival.get()
        for report in reports:
            if report.seq == seq:
                with engine.lock:
                    engine.history.learn([report])
                    if known := engine.history.failure_of(fate):
                        known.seen = True
                failure = Failure(report)
                failure.stack = stack
                raise failure.exception(engine.link.serializer)
        return values[0]

    return ValueStream([guard(Future(it, finish)) for it in engine.fence_each(lane, seq)])


def probe(lane: Lane, cargo: Cargo) -> Any:
    first = lane.mesh.slice(**dict.fromkeys(lane.mesh.names, 0))
    return block_on(gather(first._lane(lane.stream), cargo, (), only, purpose=PROBE))


def only(values: list[Any]) -> Any:
    return values[0]


def shard_of(mesh: DeviceMesh, coordinates: dict[str, int]) -> DeviceMesh:
    if extra := coordinates.keys() - set(mesh.names):
        raise KeyError(f"{mesh} has no dimension {sorted(extra)[0]!r}")
    if coordinates and (missing := [dim for dim in mesh.names if dim not in coordinates]):
        raise ValueError(f"a shard of {mesh} also needs a coordinate for {', '.join(missing)}")
    return mesh._new_with_shape(mesh._shape.index(**coordinates or dict.fromkeys(mesh.names, 0)))

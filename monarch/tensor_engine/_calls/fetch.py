"""Calls whose results come back to the controller.

A fetch is a call that leaves its result under a ref, and then a fence that sends it. All ranks
answer the fence, so a failure on any of them that the value depends on is raised, whichever is
read.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from monarch._public import public
from monarch.actor._endpoint import ValueStream
from monarch.runtime.proc import future as runtime
from monarch.tensor_engine import _stacks
from monarch.tensor_engine._calls.arguments import Arguments
from monarch.tensor_engine._sending.client import Replies, block_on, wait_for
from monarch.tensor_engine._sending.engine import Engine
from monarch.tensor_engine._sending.history import Fate, OpFailure
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.issuing import entry, send
from monarch.tensor_engine._values.sites import EngineMesh, Site
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._wire.commands import PROBE, RETURN, Alias, CallFunction, Reply, detached

T = TypeVar("T")


@public("monarch")
class Future(runtime.Mapped[T]):
    """A value on its way from the ranks of a tensor mesh. Wait for it with `result(timeout)`,
    `get`, `exception` or `await`.

    Waiting raises `RemoteException` if the value depends on an op that failed, and
    `DeviceException` if the engine has lost a worker.
    """

    def _block(self, timeout: float | None) -> None:
        wait_for(self._source, timeout)
        self._ready()


def _call(
    site: Site, arguments: Arguments, mutated: Sequence[int], purpose: int
) -> tuple[int, Fate]:
    """Goes straight to the engine. Returns its seq, which is its result's ref too."""
    engine, fate = site.engine, Fate()
    seq = next(engine.numbers)
    inputs = arguments.handles
    task, refs = arguments.task(mutated=mutated), [handle.ref for handle in inputs]
    read = () if purpose == PROBE else inputs
    _, stack, reads, writes = entry(seq, read, (), [inputs[index] for index in mutated])
    command = CallFunction(seq, refs, [seq], task, purpose, detached(arguments.payload))
    engine.submit(site, command, (seq, stack, reads, [*writes, fate]))
    return seq, fate


def _fence(
    site: Site, arguments: Arguments, result: int | None = None, fails_fast: bool = False
) -> Replies:
    inputs = arguments.handles
    holders = inputs[0].storage.site.mesh._shape if inputs else None
    return site.engine.fence(site, result, fails_fast, [it.ref for it in inputs], holders)


def _raise_any(engine: Engine, replies: Sequence[Reply], fate: Fate) -> None:
    with engine.lock:
        for reply in replies:
            engine.history.learn(reply.reports)
        failure = engine.history.failure_of(fate)
    if failure is not None:
        raise failure.exception(engine.client.serializer)


def gather(
    site: Site,
    arguments: Arguments,
    mutated: Sequence[int],
    build: Callable[[list[Any]], T],
    fails_fast: bool = False,
    purpose: int = RETURN,
) -> Future[T]:
    """Calls on the site's ranks, and gives `build` their results."""
    engine = site.engine
    ref, fate = _call(site, arguments, mutated, purpose)

    def finish(source: runtime.Future[dict[int, Reply]]) -> T:
        replies = source.get()
        _raise_any(engine, list(replies.values()), fate)
        return build([replies[rank].values[0] for rank in site.mesh._shape.ndslice])

    future = Future(_fence(site, arguments, ref, fails_fast), finish)
    engine.keep_pace()
    return future


def input_guard(
    site: Site, arguments: Arguments
) -> Callable[[runtime.Future[T]], runtime.Future[T]]:
    """Makes a Future fail if any input has. Only the controller knows of other ranks' failures."""
    if not arguments.handles:
        return lambda future: future
    engine, inputs = site.engine, Handle(site, None, state.recording)
    seq = next(engine.numbers)
    send(site, seq, Alias(seq, (), ()), arguments.handles, [inputs], ())
    fence, fate = _fence(site, arguments), inputs.storage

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


def stream(site: Site, arguments: Arguments, mutated: Sequence[int]) -> ValueStream[Any]:
    engine, stack = site.engine, _stacks.capture()
    guard: Any = input_guard(site, arguments)
    seq, fate = _call(site, arguments, mutated, RETURN)

    def finish(arrival: runtime.Future[Reply]) -> Any:
        reports, values = arrival.get()
        for report in reports:
            if report.seq == seq:
                with engine.lock:
                    engine.history.learn([report])
                    if known := engine.history.failure_of(fate):
                        known.seen = True
                failure = OpFailure(report)
                failure.stack = stack
                raise failure.exception(engine.client.serializer)
        return values[0]

    return ValueStream([guard(Future(it, finish)) for it in engine.fence_each(site, seq)])


def probe(site: Site, arguments: Arguments) -> Any:
    first = site.mesh.slice(**dict.fromkeys(site.mesh._shape.labels, 0))
    return block_on(gather(first._site(site.stream), arguments, (), only, purpose=PROBE))


def only(values: list[Any]) -> Any:
    return values[0]


def shard_of(mesh: EngineMesh, coordinates: dict[str, int]) -> EngineMesh:
    if extra := coordinates.keys() - set(mesh._shape.labels):
        raise KeyError(f"{mesh} has no dimension {sorted(extra)[0]!r}")
    if coordinates and (missing := [dim for dim in mesh._shape.labels if dim not in coordinates]):
        raise ValueError(f"a shard of {mesh} also needs a coordinate for {', '.join(missing)}")
    return mesh._new_with_shape(
        mesh._shape.index(**coordinates or dict.fromkeys(mesh._shape.labels, 0))
    )

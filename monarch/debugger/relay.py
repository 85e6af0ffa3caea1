"""For the tensor engine: a wait during which paused remote functions get the terminal."""

from typing import TypeVar

from monarch.debugger._parked_ranks import Pause
from monarch.debugger._reception import Reception
from monarch.runtime.proc import Future, Promise, context

T = TypeVar("T")


def wait(future: Future[T], timeout: float | None = None) -> T:
    """As `future.get(timeout)`. The timeout starts again after each rank that was relayed."""
    running = None if future._ready() else context.running()
    if running is None or running.proc.id != running.proc.controller:
        return future.get(timeout)
    reception = running.proc.feature(Reception)
    if reception.opens_unasked:
        return future.get(timeout)
    relayed: set[Pause] = set()
    while pause := _next_pause(reception, future, timeout, relayed):
        reception.relay(pause)
        relayed.update([pause] if pause.ended else reception.ranks.pauses())  # the user quit
    return future.get()


def _next_pause(
    reception: Reception, future: Future[T], timeout: float | None, relayed: set[Pause]
) -> Pause | None:
    """None once the future is done."""
    ranks = reception.ranks
    either: Promise[Pause | None] = Promise(future._threads, future._reason)
    either._holdup = future._holdup  # type: ignore[method-assign]

    def check() -> None:
        if future._worth_asking():
            either.resolve()
        for pause in ranks.pauses():
            if pause.report.relayed and pause.parked and not (pause.attached or pause in relayed):
                either.resolve(lambda: pause)  # noqa: B023
                return

    with ranks.lock:
        future._add_waker(check, None)
        ranks.watchers.append(check)
        reception.relays += 1
        check()
    try:
        return either.get(timeout)
    finally:
        with ranks.lock:
            future._remove_waker(check, None)
            ranks.watchers.remove(check)
            reception.relays -= 1

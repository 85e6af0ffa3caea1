"""Issuing a command: to the recording that is in force on this thread, or else to the engine."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec

from monarch.tensor_engine import _stacks
from monarch.tensor_engine._sending.history import Entry, Fate
from monarch.tensor_engine._values.handles import Handle, Storage
from monarch.tensor_engine._values.recording import Recording
from monarch.tensor_engine._values.sites import Site
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._wire.commands import Command, Refs, Work
from monarch.tensor_engine._wire.layout import Predicted

P = ParamSpec("P")


def issue(
    site: Site,
    kind: Callable[Concatenate[int, Refs, Refs, P], Work],
    inputs: Sequence[Handle],
    outputs: Sequence[Handle],
    mutated: Sequence[Handle],
    *details: P.args,
    **named: P.kwargs,
) -> None:
    """Makes a command of that kind, from a new seq, the handles' refs and its other fields."""
    seq = next(site.engine.numbers)
    reads, makes = [handle.ref for handle in inputs], [handle.ref for handle in outputs]
    send(site, seq, kind(seq, reads, makes, *details, **named), inputs, outputs, mutated)


def send(
    site: Site,
    seq: int,
    command: Command,
    inputs: Sequence[Handle],
    outputs: Sequence[Handle],
    mutated: Sequence[Handle],
) -> None:
    """A failure spreads by the handles, which need not be those whose refs the command has."""
    its_entry = entry(seq, inputs, outputs, mutated)
    if (recording := state.recording) is None:
        site.engine.submit(site, command, its_entry, True)
    else:
        recording.submit(site, command, its_entry)
        recording.note_use(inputs, mutated)


def entry(
    seq: int, inputs: Sequence[Handle], outputs: Sequence[Handle], mutated: Sequence[Handle]
) -> Entry:
    reads: list[Fate] = []
    writes: list[Fate] = []
    for handle in inputs:
        reads += handle.fates
    for handle in outputs:
        writes.append(handle.fates[0])
    for handle in mutated:
        writes.append(handle.storage)
    return seq, state.stack or _stacks.capture(), reads, writes


def make_handles(
    site: Site,
    predictions: Sequence[Predicted],
    inputs: Sequence[Handle],
    fresh: dict[int, Storage] | None = None,
) -> list[Handle]:
    handles = []
    fresh = {} if fresh is None else fresh
    for layout, source, number in predictions:
        storage = inputs[source].storage if source >= 0 else fresh.get(number)
        handle = Handle(site, layout, state.recording, storage)
        fresh[number] = handle.storage
        handles.append(handle)
    return handles


@contextlib.contextmanager
def in_force(recording: Recording) -> Iterator[None]:
    outer, state.recording = state.recording, recording
    try:
        yield
        if unended := [loan for loan in recording.loans if not loan.ended]:
            raise RuntimeError(
                "a borrow that begins inside a coalescing block or compiled function must end"
                f" there. This one did not:\n{_stacks.describe(unended[0].stack)}"
            )
    except BaseException:
        recording.disown()
        raise
    finally:
        state.recording = outer


def refuse_fetch(what: str) -> None:
    if state.recording is not None:
        raise NotImplementedError(
            f"{what} cannot be used inside coalescing, compile or a propagator, where ops are held."
            " Do it before or after."
        )

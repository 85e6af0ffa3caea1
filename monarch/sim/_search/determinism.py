"""`check_determinism`: does one seed really give one run?"""

import contextlib
import itertools
import os
from functools import partial
from typing import Any

import msgpack

from monarch.runtime.observe import Event
from monarch.sim import _simulation
from monarch.sim._errors import Nondeterminism
from monarch.sim._search.fresh import FreshInterpreter
from monarch.sim._search.trial import Program
from monarch.sim._simulation import Simulation


def check_determinism(program: Program, seed: int = 0, **options: Any) -> None:
    """Checks that a seed fixes a program's run, by simulating it both here and in a fresh
    interpreter with another hash seed.

    The runs are compared event by event, and then by result, as far as that is plain data. If both
    fail alike, the program's own error is raised.

    Args:
        program: A function of no arguments, sync or async, that cloudpickle can pickle.
        seed: The seed of both runs.
        **options: More arguments for `Simulation`, such as `faults`.

    Raises:
        Nondeterminism: The runs differ. The text shows the first difference.
    """
    _simulation.require_outside()
    other_hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    work = partial(_there, program, options)
    with contextlib.closing(FreshInterpreter(work, {"PYTHONHASHSEED": other_hash_seed})) as other:
        other.send(seed)
        our_events, our_result, error = _run(program, seed, options)
        their_events, their_result = other.receive()
    for index, (ours, theirs) in enumerate(itertools.zip_longest(our_events, their_events)):
        if ours != theirs:
            before = "".join(f"\n  before: {event}" for event in our_events[:index][-3:])
            raise Nondeterminism(
                f"seed {seed} gave two runs, which first differ at event {index}:{before}\n"
                f"  here:   {ours or 'the run ended'}\n  there:  {theirs or 'the run ended'}"
            ) from error
    if error is not None:
        raise error
    if our_result != their_result:
        ours, theirs = (
            msgpack.unpackb(r, strict_map_key=False) for r in (our_result, their_result)
        )
        raise Nondeterminism(
            f"seed {seed} gave the same events but two results: {ours!r:.500} and {theirs!r:.500}"
        )


def _run(
    program: Program, seed: int, options: dict[str, Any]
) -> tuple[list[Event], bytes, Exception | None]:
    sim = Simulation(seed, **options)
    sim.trace._keep_all()
    result, error = None, None
    try:
        result = sim.run(program)
    except Exception as raised:
        error = raised
    try:
        plain = msgpack.packb(result, default=lambda _: None)
    except (ValueError, OverflowError):
        plain = msgpack.packb(None)
    return sim.trace.events, plain, error


def _there(program: Program, options: dict[str, Any], seed: int) -> tuple[list[Event], bytes]:
    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):
        return _run(program, seed, options)[:2]

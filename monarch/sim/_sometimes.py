"""`sometimes`: a state that a search must reach."""

from monarch.sim._carriers import here


def sometimes(name: str, condition: object = True) -> None:
    """Marks a state that `explore` must reach in at least one run, or else raise `Inconclusive`.

    Call it in the controller or in an actor, as in `sometimes("resumed from a checkpoint")`. A
    search also finds the calls that never run, if their names are written out in your source. It
    does nothing outside a search, and so on real processes.

    Args:
        name: What the state is called in the search's report.
        condition: The state is reached only if this is true. Only a simulation looks at it.

    Raises:
        TypeError: In a simulation, `name` is not a string.
    """
    if (proc := here.proc) is not None and not proc.dead:
        if not isinstance(name, str):
            raise TypeError(f"sometimes takes a name and then a condition, not {name!r} first")
        proc.world.mark(name, bool(condition))

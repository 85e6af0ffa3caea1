"""Pipeline schedules, as data: what each mesh does, and one order in which to issue it all."""

from collections.abc import Callable
from typing import Final, NamedTuple

FORWARD: Final = "F"
BACKWARD: Final = "B"
_USUAL_TIME: Final = {FORWARD: 1, BACKWARD: 2}


class Action(NamedTuple):
    direction: str
    stage: int
    microbatch: int


class Step(NamedTuple):
    action: Action
    is_send: bool  # of what the action made, to the stage that needs it


def _in_turns(
    mesh: int, meshes: int, depth: int, count: int, group: int, lead: int
) -> list[Action]:
    """`lead` forwards, then a forward and a backward in turn, then the backwards that are left.

    A mesh holds `depth` stages, and stays with each for `group` of the `count` microbatches.
    """

    def nth(direction: str, number: int) -> Action:
        round, within = divmod(number, group * depth)
        level = within // group if direction == FORWARD else depth - 1 - within // group
        return Action(direction, level * meshes + mesh, round * group + within % group)

    total = count * depth
    lead = min(lead, total)
    actions = [nth(FORWARD, number) for number in range(lead)]
    for number in range(total):
        if lead + number < total:
            actions.append(nth(FORWARD, lead + number))
        actions.append(nth(BACKWARD, number))
    return actions


def _interleaved(mesh: int, meshes: int, depth: int, count: int) -> list[Action]:
    rounds = max(count // meshes, 1)
    group, extra = divmod(count, rounds)
    if extra:
        raise ValueError(
            f'"dora-dfs" on {meshes} meshes takes {count} microbatches in {rounds} rounds, which'
            " does not divide them. Use a multiple of the number of meshes."
        )
    lead = (depth - 1) * group + 2 * (meshes - mesh - 1)
    return _in_turns(mesh, meshes, depth, count, group, lead)


def _gpipe(mesh: int, meshes: int, depth: int, count: int) -> list[Action]:
    return _in_turns(mesh, meshes, depth, count, group=count, lead=count * depth)


def _one_f_one_b(mesh: int, meshes: int, depth: int, count: int) -> list[Action]:
    if depth > 1:
        raise ValueError(f'"1f1b" takes one stage for each mesh, not {depth}; use "dora-dfs"')
    return _in_turns(mesh, meshes, depth, count, group=count, lead=meshes - mesh - 1)


SCHEDULES: Final[dict[str, Callable[[int, int, int, int], list[Action]]]] = {
    "dora-dfs": _interleaved,
    "gpipe": _gpipe,
    "1f1b": _one_f_one_b,
}


def actions_by_mesh(name: str, meshes: int, stages: int, microbatches: int) -> list[list[Action]]:
    if name not in SCHEDULES:
        raise ValueError(f"schedule {name!r} is not one of {', '.join(SCHEDULES)}")
    if not meshes or not stages or stages % meshes:
        raise ValueError(f"{stages} stages cannot be shared equally among {meshes} meshes")
    return [SCHEDULES[name](mesh, meshes, stages // meshes, microbatches) for mesh in range(meshes)]


def issue_order(by_mesh: list[list[Action]], stages: int) -> list[Step]:
    """By when each would happen. Streams keep this order, so any other would leave meshes idle."""
    ends: dict[Action, int] = {}
    timed: list[tuple[int, bool, Action]] = []
    done, free = [0] * len(by_mesh), [0] * len(by_mesh)
    while len(ends) < sum(map(len, by_mesh)):
        before = len(ends)
        for mesh, actions in enumerate(by_mesh):
            for action in actions[done[mesh] :]:
                needs = _needs(action, stages)
                if needs is not None and needs not in ends:
                    break
                start = max(free[mesh], 0 if needs is None else ends[needs])
                ends[action] = free[mesh] = start + _USUAL_TIME[action.direction]
                timed += [(start, True, action), (free[mesh], False, action)]
                done[mesh] += 1
        if len(ends) == before:
            raise ValueError("this schedule's meshes would wait for each other for ever")
    return [Step(action, not is_start) for _, is_start, action in sorted(timed)]


def _needs(action: Action, stages: int) -> Action | None:
    direction, stage, microbatch = action
    if direction == FORWARD:
        return Action(FORWARD, stage - 1, microbatch) if stage else None
    if stage == stages - 1:
        return Action(FORWARD, stage, microbatch)
    return Action(BACKWARD, stage + 1, microbatch)

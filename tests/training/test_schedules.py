"""The schedules as data, with no tensors."""

import itertools
from fractions import Fraction

from hypothesis import assume, given
from hypothesis import strategies as st

from monarch.parallel._schedules import SCHEDULES, actions_by_mesh, issue_order


def spelled(actions):
    return " ".join(f"{direction}{microbatch}" for direction, _, microbatch in actions)


def test_the_orders_that_the_manual_shows():
    assert spelled(actions_by_mesh("dora-dfs", 2, 2, 4)[0]) == "F0 F1 F2 B0 F3 B1 B2 B3"
    assert spelled(actions_by_mesh("1f1b", 2, 2, 4)[0]) == "F0 F1 B0 F2 B1 F3 B2 B3"
    assert spelled(actions_by_mesh("gpipe", 2, 2, 4)[0]) == "F0 F1 F2 F3 B0 B1 B2 B3"


@st.composite
def cases(draw, names=tuple(SCHEDULES)):
    name, meshes = draw(st.sampled_from(names)), draw(st.integers(1, 5))
    depth = 1 if name == "1f1b" else draw(st.integers(1, 3))
    count = draw(st.integers(1, 12))
    assume(name != "dora-dfs" or count % max(count // meshes, 1) == 0)
    return name, meshes, depth, count


def prerequisite(action, stages):
    direction, stage, microbatch = action
    path = [("F", it) for it in range(stages)] + [("B", it) for it in reversed(range(stages))]
    index = path.index((direction, stage))
    return (*path[index - 1], microbatch) if index else None


def most_in_flight(actions):
    return max(itertools.accumulate(1 if it.direction == "F" else -1 for it in actions))


@given(cases())
def test_every_action_is_issued_once_in_its_meshs_order_after_its_input_was_sent(case):
    name, meshes, depth, count = case
    stages = meshes * depth
    by_mesh = actions_by_mesh(name, meshes, stages, count)
    computed, sent = [], set()
    for action, is_send in issue_order(by_mesh, stages):
        if is_send:
            assert action in computed and action not in sent
            sent.add(action)
        else:
            assert (needed := prerequisite(action, stages)) is None or needed in sent
            computed.append(action)
    everything = sorted(itertools.product("BF", range(stages), range(count)))
    assert sorted(computed) == sorted(sent) == everything
    assert by_mesh == [[it for it in computed if it.stage % meshes == n] for n in range(meshes)]


@given(cases(["dora-dfs"]))
def test_the_interleaved_schedule_warms_up_alternates_and_drains(case):
    _, meshes, depth, count = case
    group, total = count // max(count // meshes, 1), count * depth
    for mesh, actions in enumerate(actions_by_mesh("dora-dfs", meshes, meshes * depth, count)):
        lead = min((depth - 1) * group + 2 * (meshes - mesh - 1), total)
        directions = "".join(it.direction for it in actions)
        assert directions == "F" * lead + "FB" * (total - lead) + "B" * lead
        own = range(mesh, meshes * depth, meshes)
        for direction, stages in (("F", own), ("B", own[::-1])):
            assert [it[1:] for it in actions if it.direction == direction] == [
                (stage, first + offset)
                for first in range(0, count, group)
                for stage in stages
                for offset in range(group)
            ]


@given(cases(["1f1b"]))
def test_1f1b_holds_no_more_microbatches_than_there_are_meshes_ahead(case):
    _, meshes, _, count = case
    held = [most_in_flight(it) for it in actions_by_mesh("1f1b", meshes, meshes, count)]
    assert held == [min(meshes - mesh, count) for mesh in range(meshes)]


@given(cases())
def test_the_idle_share_is_the_known_one(case):
    name, meshes, depth, count = case
    assume(depth == 1 or count >= meshes)
    stages = meshes * depth
    ends, free = {None: 0}, [0] * meshes
    for action, is_send in issue_order(actions_by_mesh(name, meshes, stages, count), stages):
        if not is_send:
            mesh = action.stage % meshes
            start = max(free[mesh], ends[prerequisite(action, stages)])
            ends[action] = free[mesh] = start + (1 if action.direction == "F" else 2)
    idle = 1 - Fraction(3 * count * depth, max(free))
    assert idle == Fraction(meshes - 1, count * depth + meshes - 1)

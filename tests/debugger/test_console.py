"""The console's language, in the simulator."""

import io

import pytest

from monarch.actor import ActorError, debug_controller, proc_mesh

from .support import Debuggee, line_of, parked


@pytest.fixture
def procs(sim):
    debug_controller()
    return proc_mesh(hosts=2, gpus=4)


@pytest.fixture
def result(procs):
    result = procs.spawn("debuggee", Debuggee).work.call()
    parked(8)
    return result


@pytest.mark.parametrize(
    ("selection", "ranks"),
    [
        ("0,2", [0, 2]),
        ("*", range(8)),
        ("ranks(3)", [3]),
        ("ranks(1, 4)", [1, 4]),
        ("ranks(2:7:2)", [2, 4, 6]),
        ("ranks(:2)", [0, 1]),
        ("ranks(5:)", [5, 6, 7]),
        ("ranks(::3)", [0, 3, 6]),
        ("ranks(gpus=1)", [1, 5]),
        ("ranks(gpus=0:2,hosts=1)", [4, 5]),
        ("debuggee ranks(hosts=(0, 2), gpus=(1,3))", [1, 3]),
        ("'debuggee' 7", [7]),
    ],
)
def test_cast_selects(result, console, selection, ranks):
    console(f"cast {selection} self.mark = max(1000, 0)", "c")
    assert [rank for rank, total in enumerate(result.get().values()) if total > 999] == list(ranks)


def test_bad_input_prompts_again_and_changes_nothing(result, console):
    complaints = {
        "atach 1": "no command `atach`",
        "attach": "usage: attach",
        "attach one": "usage: attach",
        "attach -1": "usage: attach",
        "attach 8": "no parked rank matches 8",
        "attach nobody 1": "no actor named nobody is parked; try debuggee",
        "cast 1": "usage: cast",
        "cast ranks(1 n": "usage: cast",
        "cast ranks() n": "neither an index nor a range",
        "cast ranks(::0) n": "neither an index nor a range",
        "cast ranks(gpus=x) n": "neither an index nor a range",
        "cast ranks(gpus=1,2) n": "not a selection",
        "cast ranks(cpus=0) n": "no parked rank matches cpus=0",
        "cast * detach": "attached to",
        "continue 3": "takes no arguments",
        "wait nan": "number of seconds",
    }
    before = parked(8)
    answers = console(*complaints, "", "h").split("monarch_dbg> ")[1:]
    for complaint, answer in zip(complaints.values(), answers, strict=False):
        assert answer.startswith("Error: ") and complaint in answer
    assert len(answers) == len(complaints) + 3 and "cast [ACTOR]" in answers[-2]
    assert parked(8) == before


def test_list_is_a_grid(result, console):
    rows = [line for line in console("l").split("monarch_dbg> ")[1].splitlines() if "|" in line]
    cells = [cell.strip() for cell in rows[6].split("|")[1:-1]]
    assert cells[:3] == ["debuggee", "5", "{'hosts': 1, 'gpus': 1}"]
    assert cells[4:] == ["debugger.support.work", str(line_of("total = rank + 100"))]
    assert len(rows) == 9 and len(set(map(len, rows))) == 1


def test_end_of_input_inside_pdb_leaves_the_rank_parked(result, console):
    console("a 1")
    assert "101" in console("a 1", "p rank + 100")


def test_a_broken_terminal_fails_enter_and_loses_no_rank(result, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="closed file"):
        patch.setattr("sys.stdout", closed := io.StringIO())
        closed.close()
        debug_controller().enter.call_one().get()
    parked(8)


def test_a_long_line_arrives_whole(result, console):
    assert "(Pdb) 300000\n" in console("a 1", f"p len('{'x' * 300_000}')")


def test_the_actor_is_needed_only_where_it_is_ambiguous(procs, console):
    procs.slice(hosts=0).spawn("actor", Debuggee).work.call()
    procs.spawn("critic", Debuggee).work.call()
    assert [record.actor_name for record in parked(12)] == ["actor"] * 4 + ["critic"] * 8
    output = console("a 0", "a 7", "detach", "a actor 0", "detach")
    assert "put the actor before it" in output
    assert "from critic rank 7" in output and "from actor rank 0" in output

    procs.slice(hosts=0).spawn("actor", Debuggee).work.call()
    mesh = parked(16)[1].actor_id.removesuffix("[0]")
    output = console("a actor 0", f"a {mesh} 0", "detach")
    assert f"| {mesh} " in output and "ambiguous" in output and "from actor rank 0" in output


def test_pdb_breakpoints_belong_to_one_rank_and_outlive_the_call(procs, console):
    actors = procs.slice(hosts=0, gpus=slice(2)).spawn("debuggee", Debuggee)
    result = actors.work.call()
    parked(2)
    output = console("a 0", "b halve", "c", "a 1", "c")
    assert output.count("Detached") == 2 and result.get().values() == [100, 101]
    result = actors.halve_unwatched.call(4)
    assert [record[::4] for record in parked(1)] == [(0, "debugger.support.halve")]
    console("continue")
    assert result.get().values() == actors.halve_unwatched.call(4).get().values() == [2, 2]


def test_quitting_pdb_fails_the_call_without_a_post_mortem(procs, console):
    actor = procs.slice(hosts=0, gpus=0).spawn("debuggee", Debuggee)
    result = actor.work.call_one()
    parked(1)
    assert console("a 0", "interact", "restart", "clear", "q").count("not available") == 2
    with pytest.raises(ActorError, match="BdbQuit"):
        result.get()
    assert actor.halve_unwatched.call_one(2).get() == 1


def test_stepping_into_a_wait_for_a_parked_rank_gives_the_prompt_back(procs, console):
    actors = procs.slice(hosts=0).spawn("debuggee", Debuggee)
    actors.slice(gpus=1).work.call_one()
    result = actors.slice(gpus=0).ask.call_one(actors.slice(gpus=1))
    parked(2)
    output = console("a 0", "n", "", "detach", "l", "cast 1 c", "a 0", "p answer", "c")
    assert output.count("(running) ") == 2 and "running a command: debuggee rank 0" in output
    assert "(Pdb) 4\n" in output and result.get() == 4

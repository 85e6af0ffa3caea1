"""All that an earlier release made public is still there, and takes what it took."""

import json
from pathlib import Path

import click
import pytest

from monarch import actor, config
from release import handed_out, surface
from release.narrowing import narrowings

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The first is named, so that losing the files cannot pass for success.
RECORDS = sorted({FIXTURES / "surface_e0ab8b4.json", *FIXTURES.glob("surface_*.json")})


@pytest.fixture(scope="module")
def live():
    return handed_out.objects()


@pytest.fixture(params=RECORDS, ids=lambda path: path.stem)
def recorded(request):
    return json.loads(request.param.read_text())


def lost(recorded, live):
    paths = [facts["import"] for facts in recorded.values() if "import" in facts]
    config.clear_runtime_config()
    return narrowings(recorded, surface.describe(paths, live))


def test_nothing_is_lost_or_narrowed(recorded, live):
    problems = lost(recorded, live)
    assert not problems, "\n".join(problems)


def test_the_paths_in_old_pickles_lead_to_the_same_objects(recorded, live):
    problems = []
    for name, facts in recorded.items():
        if path := facts.get("pickled_as"):
            public = facts.get("import")
            expected = surface.look_up(public) if public else type(live[name[1:-1]])
            if surface.importable([path]).get(path) is not expected:
                problems.append(f"{path} no longer leads to {name}")
    assert not problems, "\n".join(problems)


def test_damage_to_the_real_surface_is_named(live, monkeypatch):
    recorded = json.loads((FIXTURES / "surface_e0ab8b4.json").read_text())
    main = surface.look_up(surface.PROJECT["scripts"]["monarch"])
    command = main.get_command(click.Context(main), "sim")
    monkeypatch.setattr(command, "params", [it for it in command.params if "--seed" not in it.opts])
    monkeypatch.delattr(actor, "this_host")
    monkeypatch.setattr(actor.Port, "exception", lambda self, renamed: None)
    monkeypatch.setattr(type(live["Simulation.trace"]), "digest", None)
    assert {line.partition(": ")[0] for line in lost(recorded, live)} >= {
        "$ monarch sim --seed",
        "monarch.actor.this_host",
        "monarch.actor.Port.exception",
        "<Simulation.trace>.digest",
    }


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("(a, b)", "(a)", "b is gone"),
        ("(a=1)", "(b=1)", "a is gone"),
        ("(a, *args)", "(*args)", "a is gone"),
        ("(a, /)", "(*, a)", "a is gone"),
        ("(a, b)", "(b, a)", "a has lost its position"),
        ("(a, b=1)", "(a, c=1, b=1)", "b has lost its position"),
        ("(a)", "(*, a)", "a has lost its position"),
        ("(a)", "(a, /)", "a is no longer a keyword"),
        ("(*, a)", "(a, /)", "a is no longer a keyword"),
        ("(a)", "(a, b)", "b is new and required"),
        ("(a)", "(a, *, b)", "b is new and required"),
        ("(a=None)", "(a)", "a has lost its default"),
        ("(a=...)", "(a)", "a has lost its default"),
        ("(*, a=1)", "(*, a=2)", "a has another default"),
        ("(a=1)", "(a=...)", "a has another default"),
        ("(*args)", "()", "*args is gone"),
        ("(**kwargs)", "()", "**kwargs is gone"),
        ("(*args)", "(a=1, *args)", "a takes a position from *args"),
        ("(a, /, **kwargs)", "(a, **kwargs)", "a takes a keyword from **kwargs"),
    ],
)
def test_a_narrower_signature_is_caught(old, new, problem):
    found = narrowings({"f": {"signature": old}}, {"f": {"signature": new}})
    assert f"f: {problem}: was {old}, is {new}" in found


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a)", "(a, b=1, *args, c=2, **kwargs)"),
        ("(a)", "(a=1)"),
        ("(a, /)", "(b)"),
        ("(a, /, *args)", "(*args)"),
        ("(*, a=1)", "(a=1)"),
        ("(*, a, b)", "(*, b, a)"),
        ("(a=...)", "(a=None)"),
        ("(*args, **kwargs)", "(*values, a=1, **options)"),
    ],
)
def test_a_wider_signature_is_accepted(old, new):
    assert narrowings({"f": {"signature": old}}, {"f": {"signature": new}}) == []


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ({}, None, "it is gone"),
        ({"signature": "()"}, {}, '"signature" was (), and is None'),
        ({"bases": ["OSError", "Exception"]}, {"bases": ["Exception"]}, "lost OSError"),
        ({"is": ["y"]}, {"is": []}, "lost y"),
        ({"choices": ["a", "b"]}, {"choices": ["a"]}, "lost b"),
        ({"fields": ["a", "b"]}, {"fields": ["b", "a"]}, '"fields" was'),
        ({"fields": ["a"]}, {}, '"fields" was'),
        ({"length": 2}, {"length": 3}, '"length" was 2'),
        ({"default": "'3s'"}, {"default": "'5s'"}, '"default" was'),
        ({"values": 0}, {"values": 1}, '"values" was 0'),
        ({"static": True}, {}, '"static" was True'),
        ({}, {"requires": ["--token"]}, "it now requires --token"),
    ],
)
def test_another_narrowing_is_caught(old, new, problem):
    [line] = narrowings({"x": old}, {} if new is None else {"x": new})
    assert line.startswith("x: ")
    assert problem in line


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"settable": True}),
        ({"bases": ["Exception"]}, {"bases": ["OSError", "Exception"]}),
        ({"fields": ["a"]}, {"fields": ["a", "b"]}),
        ({"choices": ["a"]}, {}),
        ({"requires": ["_kill"]}, {}),
        ({"pickled_as": "a:X"}, {"pickled_as": "b:X"}),
    ],
)
def test_another_widening_is_accepted(old, new):
    assert narrowings({"x": old}, {"x": new, "y": {}}) == []

"""Each public name and parameter of Meta's Monarch is accepted, or the migration page lists it."""

import dis
import importlib
import inspect
import re
import sysconfig

import pytest
from black_box import PAGE, run
from names import member_parameters, parameters

from monarch import actor
from monarch._compat import not_offered

# Programs are handed these. Their constructors take parts of the implementation.
NEVER_CONSTRUCTED = {
    *("ActorMesh", "Context", "DeviceMesh", "Endpoint", "Future", "HostMesh", "MeshFailure"),
    *("Port", "PortReceiver", "ProcMesh", "RemoteProcessGroup", "Tensor"),
    *("AddrType", "ChannelTransport"),
}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_KEYWORD = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
MISSING = object()


@pytest.fixture(scope="module")
def theirs():
    return run("meta", "names.py", sysconfig.get_path("purelib"))  # which has torch


def listed():
    """What the first column of that section's table quotes."""
    section = PAGE.read_text().partition("\n## Names that are not offered\n")[2].partition("\n## ")
    return set(re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\|(.*?)\|", section[0], re.M))))


def gaps(exports):
    """What we lack, as the page writes it: `Name`, `Class.member`, `f(keyword=)`, `f(position)`."""
    found = set()
    for export in exports:
        name = export["name"]
        ours = look_up(export["module"], name)
        if ours is MISSING or getattr(ours, "__module__", "") == not_offered.__name__:
            found.add(name)
            continue
        if callable(ours) and name not in NEVER_CONSTRUCTED:
            found |= refused(name, export["parameters"], parameters(ours))
        for member, facts in export["members"].items():
            label = f"{facts['owner']}.{member}"
            # Meta's Actor declares the members of its mesh, for type checkers.
            is_of_mesh = facts["owner"] == "Actor" and not hasattr(ours, member)
            holder = actor.ActorMesh if is_of_mesh else ours
            if member in attributes(holder):
                found |= refused(label, facts["parameters"], member_parameters(holder, member))
            else:
                found.add(label)
    return found


def look_up(path, name):
    try:
        return getattr(importlib.import_module(path), name, MISSING)
    except ModuleNotFoundError:
        return MISSING


def attributes(cls):
    """With those that only its instances have."""
    names = set(dir(cls))
    for base in getattr(cls, "__mro__", ()):
        names |= inspect.get_annotations(base).keys()
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            steps = dis.get_instructions(constructor)
            names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return names


def refused(label, theirs, ours):
    """The parameters that a call which suits `theirs` might pass, and `ours` would not take so."""
    if theirs is None or ours is None:
        return set()
    kinds = {name: kind for name, kind, _ in ours}
    our_order = [name for name, kind, _ in ours if kind in POSITIONAL]
    their_order = [name for name, kind, _ in theirs if kind in POSITIONAL]
    problems = set()
    for name, kind, _ in theirs:
        if name.startswith("_"):
            continue
        if kind.startswith("VAR_"):
            is_taken = kind in kinds.values()
        else:
            is_taken = kinds.get(name) in BY_KEYWORD or "VAR_KEYWORD" in kinds.values()
            is_taken |= kind == "POSITIONAL_ONLY"
        if not is_taken:
            problems.add(f"{label}({name}=)")
        elif kind in POSITIONAL:
            position = their_order.index(name)
            has_room = position < len(our_order) or "VAR_POSITIONAL" in kinds.values()
            if not has_room or (name in our_order and our_order.index(name) != position):
                problems.add(f"{label}({name})")
    required = {name for name, kind, needed in theirs if needed and not kind.startswith("VAR_")}
    for name, kind, needed in ours:
        # One that they call otherwise is already reported, under their name.
        is_renamed = name in our_order[: len(required.intersection(their_order))]
        if needed and not kind.startswith("VAR_") and name not in required and not is_renamed:
            problems.add(f"{label}() without {name}")
    return problems


def test_the_listing_is_of_metas_package_and_is_whole(theirs):
    by_name = {(it["module"], it["name"]): it for it in theirs}
    assert ("monarch.actor", "Uid") in by_name
    assert by_name["monarch.actor", "HostMesh"]["members"]["spawn_procs"]["parameters"]
    assert len(theirs) > 120


def test_each_name_is_accepted_or_listed(theirs):
    unlisted = sorted(gaps(theirs) - listed())
    assert not unlisted, f"accept these, or list them in {PAGE.name}: {', '.join(unlisted)}"


def test_the_page_lists_nothing_that_is_offered(theirs):
    stale = sorted(listed() - gaps(theirs))
    assert not stale, f"take these out of the table in {PAGE.name}: {', '.join(stale)}"


def test_each_name_resolves_in_the_module_where_meta_defines_it(theirs):
    missing = gaps(theirs)
    astray = [
        f"{it['home']}.{it['name']}"
        for it in theirs
        if it["home"] and it["name"] not in missing
        if look_up(it["home"], it["name"]) is not look_up(it["module"], it["name"])
    ]
    assert not astray, f"add these to the table in _aliases.py: {', '.join(astray)}"


def test_a_loss_is_noticed(theirs, monkeypatch):
    before = gaps(theirs)
    monkeypatch.delattr(actor, "this_host")
    monkeypatch.delattr(actor.HostMesh, "region")
    monkeypatch.setattr(actor.Port, "exception", lambda self, obj: None)
    monkeypatch.setattr(actor.ProcMesh, "stop", lambda self, reason: None)
    monkeypatch.setattr(actor.Channel, "open", staticmethod(lambda *, once=False: None))
    assert gaps(theirs) - before == {
        "this_host",
        "HostMesh.region",
        "Port.exception(e=)",
        "ProcMesh.stop() without reason",
        "Channel.open(once)",
    }

"""Each public name says where it is imported from, and has a docstring that is enough to use it."""

import dataclasses
import inspect
import json
import pickle
import re
import subprocess
import sys
import time
import traceback
from enum import Enum

import api_page
import cloudpickle
import pytest
from monarch.common.remote import Remote

from monarch import actor, job, rdma, sim

# A value with several names is reported under its own.
EXPORTS = sorted(api_page.exports(), key=lambda it: getattr(it[2], "__name__", it[1]) != it[1])
WORDS_MIN = 4
# A first sentence that opens like this leans on something that the reader has not been told.
FRAGMENT = re.compile(r"(It|Its|They|Their|Like|As|Of|Has|The same|Only what)\b")


def require_none(problems):
    if problems := list(dict.fromkeys(problems)):
        pytest.fail("\n".join(problems), pytrace=False)


def test_each_public_class_names_a_module_that_exports_it():
    places = {(path, name, id(value)) for path, name, value in EXPORTS}
    require_none(
        f"{path}.{name}: it calls itself {value.__module__}.{value.__qualname__}"
        for path, name, value in EXPORTS
        if inspect.isclass(value)
        and (value.__module__, value.__qualname__, id(value)) not in places
    )


@pytest.mark.parametrize(
    "name",
    [
        "monarch.actor.QueueFullError",
        "monarch.actor.SupervisionError",
        "monarch.job.JobError",
        "monarch.rdma.RDMATcpFallbackWarning",
        "monarch.sim.Deadlock",
    ],
)
def test_a_saved_plan_names_an_error_by_its_public_module(name, tmp_path):
    _, module, kind = name.split(".")
    error = getattr({"actor": actor, "job": job, "rdma": rdma, "sim": sim}[module], kind)("why")
    plan, path = sim.FaultPlan([sim.Raise({}, error=error)]), tmp_path / "plan.json"
    plan.save(path)
    assert json.loads(path.read_text())["faults"][0]["error"]["type"] == name
    assert sim.FaultPlan.load(path) == plan


@pytest.mark.parametrize("name", ["Crashed", "Stopped"])
def test_a_proc_event_is_named_and_pickled_through_its_base(name):
    kind = getattr(actor.ProcEvent, name)
    assert repr(kind) == f"<class 'monarch.actor.ProcEvent.{name}'>"
    assert type(pickle.loads(pickle.dumps(kind(0, "why")))) is kind


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_an_unhandled_failure_keeps_its_public_name_outside_its_simulation(pickler):
    def lose_a_proc():
        sim.current().kill(actor.proc_mesh(gpus=1, escalate=True).get())
        time.sleep(60)

    with pytest.raises(sim.UnhandledFailure) as caught:
        sim.Simulation().run(lose_a_proc)
    error = caught.value
    assert traceback.format_exception_only(error)[0].startswith("monarch.sim.UnhandledFailure: ")
    error.add_note("a note")
    copy = pickle.loads(pickler.dumps(error))
    assert isinstance(copy, Exception)
    assert (type(copy), str(copy), copy.__notes__) == (type(error), str(error), error.__notes__)


class Echo(actor.Actor):
    @actor.endpoint
    def echo(self, value):
        return value


def test_hosts_that_were_attached_by_futures_travel_as_a_host_mesh():
    with sim.Simulation():
        echo = actor.proc_mesh(gpus=1).spawn("echo", Echo).echo
        hosts = actor.attach_to_workers(workers=[echo.call_one("tcp://node0:22222")]).get()
        assert type(echo.call_one(hosts).get()) is actor.HostMesh


def test_what_the_top_package_exports_is_pickled_by_name_before_any_other_import():
    """cloudpickle copies a class whose module has not been imported."""
    code = (
        "import cloudpickle, monarch, sys\n"
        "sys.stdout.buffer.write(cloudpickle.dumps(monarch.Shape.from_sizes({'gpus': 2}).extent))"
    )
    data = subprocess.check_output([sys.executable, "-c", code], timeout=60)
    assert type(pickle.loads(data)) is actor.Extent


def test_each_docstring_begins_with_a_full_sentence():
    require_none(
        f"{name}: {problem}" for name, text, _ in docstrings() if (problem := bad_opening(text))
    )


def test_each_docstring_names_every_parameter():
    require_none(
        f"{name}: it does not name {', '.join(missing)}"
        for name, text, parameters in docstrings()
        if (missing := unnamed(text, parameters))
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "In bytes.",
        "It can be used at once.",
        "Like `port`, but ranked.",
        "Network(latency=1, jitter=2, bandwidth=3)",
        "Returns the size of the mesh\n\nThat is all.",
    ],
)
def test_a_fragment_is_caught(text):
    assert bad_opening(text)


def test_a_parameter_is_named_by_an_entry_or_in_backticks():
    text = "Waits for the mesh, or for `other`.\n\nArgs:\n    *args: Any.\n    timeout: Seconds."
    assert unnamed(text, ["mesh", "other", "args", "timeout"]) == ["mesh"]


def bad_opening(text):
    """It cannot parse English, but it knows the usual shapes of a fragment."""
    if not text:
        return "it has no docstring"
    paragraph = " ".join(text.partition("\n\n")[0].split())
    sentence = re.match(r"[A-Z`].*?\.(?= |$)", paragraph)
    if not sentence or len(sentence[0].split()) < WORDS_MIN or FRAGMENT.match(paragraph):
        return f"it does not begin with a full sentence: {paragraph[:60]}"
    return None


def unnamed(text, parameters):
    entries = re.findall(r"^ +\**(\w+):", text, re.MULTILINE)
    quoted = re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", text)))
    return [name for name in parameters if name not in {*entries, *quoted}]


def docstrings():
    """The name, docstring and parameters of each export and of each member, once each."""
    found = {}
    for path, name, value in EXPORTS:
        is_torch_function = isinstance(value, Remote) and "__wrapped__" not in vars(value)
        if name in api_page.NOTES or is_torch_function:
            continue
        if not inspect.isclass(value):
            found.setdefault(id(value), (f"{path}.{name}", *described(value)))
            continue
        found.setdefault(id(value), (f"{path}.{name}", *described_class(value)))
        for member_name, member in members(value):
            label = f"{path}.{name}.{member_name}"
            found.setdefault(id(member), (label, *described_member(value, member_name, member)))
    return found.values()


def described(value, skip=0):
    return inspect.getdoc(value) or "", parameters_of(value, skip) if callable(value) else []


def parameters_of(function, skip=0):
    try:
        names = list(inspect.signature(function).parameters)[skip:]
    except ValueError:  # it has a built-in's constructor
        return []
    return [name for name in names if not name.startswith("_")]


def described_class(cls):
    """Its parameters count if docs/api.md shows them. `__init__` may be where they are named."""
    text = inspect.cleandoc(cls.__doc__ or "")
    if text and inspect.isfunction(cls.__init__):
        text += f"\n\n{inspect.cleandoc(cls.__init__.__doc__ or '')}"
    is_record = dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")
    is_made = is_record or api_page.is_called_in_manual(cls.__name__)
    return text, parameters_of(cls) if is_made and not issubclass(cls, Enum) else []


def described_member(cls, name, member):
    if isinstance(member, actor.EndpointProperty):
        return described(member._method, skip=1)
    if isinstance(member, staticmethod | classmethod):
        return described(getattr(cls, name))
    return described(member, skip=1)


def members(cls):
    """Methods and properties. One that overrides another library's is left to that library."""
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "monarch"]
    theirs = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    fields = getattr(cls, "_fields", ())
    found = {name: it for base in reversed(ours) for name, it in vars(base).items()}
    for name, member in sorted(found.items()):
        is_code = hasattr(type(member), "__get__") or isinstance(member, actor.EndpointProperty)
        if is_code and not (name.startswith("_") or name in theirs or name in fields):
            yield name, member

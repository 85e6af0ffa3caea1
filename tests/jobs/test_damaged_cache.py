"""However a cache is damaged, the error names it, and both it and its job are left alone."""

import copy
import functools
import json
import operator
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jobs.support import CACHE, Ledger, ledger
from monarch.cli import main
from monarch.job import JobError, job_load

pytestmark = pytest.mark.usefixtures("programs")  # a cache that is wrongly read runs no real ssh

FIXTURES = json.loads((Path(__file__).parents[1] / "fixtures/jobs_v1.json").read_text())
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, -1, 2**31, 1.5, "", "\0", "\ud800", "=", "AAAA"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
OPTIONAL_TEXT = {"log_dir", "partition", "mem", "account", "qos", "cluster"}
OPTIONAL_TEXT |= {"ntasks_per_node", "gpus_per_node", "cpus_per_task"}  # Slurm judges these
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


PLACES = [(kind, path) for kind in FIXTURES for path in paths(FIXTURES[kind])]


def at(value, path):
    return functools.reduce(operator.getitem, path, value)


def changed(kind, path, value=...):
    """With no value, that part is left out."""
    fields = copy.deepcopy(FIXTURES[kind])
    if value is ...:
        del at(fields, path[:-1])[path[-1]]
    else:
        at(fields, path[:-1])[path[-1]] = value
    return json.dumps(fields).encode()


def save(data, path=CACHE):
    path.parent.mkdir(exist_ok=True)
    path.touch(mode=0o600)
    path.write_bytes(data)


def assert_refused(data):
    save(data)
    for read in (job_load, Ledger(1).state):
        with pytest.raises(JobError, match=str(CACHE)):
            read()
    assert (CACHE.read_bytes(), ledger()) == (data, [])


@settings(in_one_folder, max_examples=max(500, settings().max_examples))
@given(st.sampled_from(PLACES), VALUES | st.just(...))
def test_any_change_is_refused_or_leaves_an_active_job(place, value):
    data = changed(*place, value)
    save(data)
    try:
        job = job_load()
    except JobError:
        assert_refused(data)
    else:
        # These two hold no allocation, so they read as jobs that were never applied.
        assert job.active or (place[0] in ("local", "custom") and place[1] == ("run",))
        job.dumps()


@pytest.mark.parametrize("kind", FIXTURES)
def test_a_value_of_the_wrong_type_is_refused_anywhere(kind):
    for path in paths(FIXTURES[kind]):
        right = at(FIXTURES[kind], path)
        for wrong in ([], [[]], {}, {"a": {}}, -1.5, "text"):
            text_will_do = wrong == "text" and path[-1] in OPTIONAL_TEXT
            if type(wrong) is not type(right) and not text_will_do:
                assert_refused(changed(kind, path, wrong))


@in_one_folder
@given(st.sampled_from(list(FIXTURES)), st.data())
def test_a_file_that_is_cut_short_or_is_not_text_is_refused(kind, data):
    whole = json.dumps(FIXTURES[kind]).encode()
    cut = data.draw(st.integers(0, len(whole) - 1))
    assert_refused(whole[:cut])
    assert_refused(whole[:cut] + b"\xff" + whole[cut:])


@pytest.mark.parametrize("path", [("version",), ("kind",), ("spec", "meshes"), ("allocation",)])
def test_nesting_of_any_depth_is_refused(path):
    for depth in (*range(900, 1000, 3), 100_000):
        assert_refused(changed("ssh", path, "?").replace(b'"?"', b"[" * depth + b"]" * depth))


@pytest.mark.parametrize(
    ("kind", "path", "value"),
    [
        ("custom", ("pickles",), []),
        ("custom", ("pickles",), ["not base64!"]),
        ("custom", ("pickles",), ["Ti4="]),  # of None
        ("process", ("run",), None),
        ("process", ("run",), ""),
        ("process", ("spec", "meshes", "trainers"), 2**31),
        ("process", ("allocation", "localhost", 0, "address"), "nowhere"),
        ("slurm", ("allocation", "hosts"), ["gpu1.invalid"]),
        ("slurm", ("allocation", "hosts", 0), ""),
        ("slurm", ("allocation", "log"), "\ud800"),
    ],
)
def test_what_would_fail_only_later_is_refused_at_once(kind, path, value):
    assert_refused(changed(kind, path, value))


def test_a_folder_is_refused():
    CACHE.mkdir(parents=True)
    for read in (job_load, Ledger(1).state):
        with pytest.raises(JobError, match=f"{CACHE}: Is a directory"):
            read()


def test_an_empty_file_of_the_users_choosing_is_a_new_cache():
    Path("mine").touch(mode=0o600)
    Ledger(1).state("mine")
    assert job_load("mine").active


@pytest.mark.parametrize(
    "command", ["apply damaged.job", "kill", "exec true", "shell", "context ls", "context rm other"]
)
@pytest.mark.parametrize(
    "data", [b"", b"[" * 100_000, changed("process", ("spec", "env"), [1])], ids=len
)
def test_each_command_names_the_file(command, data):
    Path("damaged.py").write_text("from jobs.support import Ledger\njob = Ledger(1)")
    for words in ("context create other", "context use other"):
        CliRunner().invoke(main, words)
    cache = Path(".monarch/contexts/other/job_state.pkl")
    save(data, cache)
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == (0 if command == "context ls" else 1)
    assert str(cache) in result.output
    assert (cache.read_bytes(), ledger()) == (data, [])

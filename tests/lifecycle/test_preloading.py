"""Procs that are forked from a warm template keep every promise that cold ones do."""

import os
import signal
import sys
import textwrap

import pytest

from lifecycle.actors import PATIENCE_S, Worker
from lifecycle.support import children, running, until, values
from monarch import config
from monarch.actor import _preloading, default_bootstrap_cmd, shutdown_context, this_host

LIBRARY = """
import os
import numpy.random
LOADED_IN = os.getpid()
SAW = os.environ.get("FLAVOUR"), os.environ["OMP_NUM_THREADS"]
os.environ["SET_BY_LIBRARY"] = "yes"
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(code):
        (tmp_path / "a_library.py").write_text(textwrap.dedent(code))
        config.configure(preload=["a_library"])

    return write


def look():
    import a_library
    import numpy

    variables = [os.environ.get(name) for name in ("LOCAL_RANK", "SET_BY_LIBRARY")]
    return {
        "loaded in": a_library.LOADED_IN,
        "is warm": os.getpid() != a_library.LOADED_IN,
        "saw": a_library.SAW,
        "variables": variables,
        "draw": numpy.random.random(),
    }


def start(count=2, env=None, **options):
    command = default_bootstrap_cmd().with_env(env or {})
    procs = this_host().spawn_procs({"gpus": count}, bootstrap_command=command, **options)
    return procs.spawn("workers", Worker)


def test_one_import_serves_each_environment_and_its_replacements(real_backend, library):
    library(LIBRARY)
    mesh = start(escalate=False)
    first, second = values(mesh.run, look), values(start().run, look)
    other = values(start(env={"FLAVOUR": "mint", "OMP_NUM_THREADS": "3"}).run, look)
    assert mesh.slice(gpus=1).run.call_one(os._exit, 1).exception(PATIENCE_S)
    replaced = values(mesh.replace_failed().get(PATIENCE_S).run, look)[1:]

    same = first + second + replaced
    assert all(it["is warm"] for it in same + other)
    assert len({it["loaded in"] for it in same}) == 1
    assert {it["saw"] for it in same} == {(None, "1")}
    assert {it["saw"] for it in other} == {("mint", "3")}
    assert [it["variables"] for it in first] == [["0", "yes"], ["1", "yes"]]
    assert len({it["draw"] for it in same}) == 5


def test_an_edited_module_is_loaded_afresh(real_backend, library):
    library(LIBRARY)
    assert values(start(1).run, look)[0]["is warm"]
    library(LIBRARY + "SAW = 'the edit'")
    assert [values(start(1).run, look)[0]["saw"] for _ in range(2)] == ["the edit"] * 2


def test_only_a_meshs_first_actor_decides_what_its_replacements_preload(real_backend):
    from monarch.tensor_engine._rank.actor import RankActor

    assert _preloading._needs_torch(RankActor)
    procs = this_host().spawn_procs()
    procs.spawn("first", Worker)
    _preloading.before_spawn(procs._home, procs._roster, RankActor)
    assert procs._deed.owned._spec["preload"] == []


def test_a_bootstrap_can_still_set_what_a_library_reads(real_backend, library):
    library(LIBRARY)
    mesh = start(1, bootstrap=lambda: os.environ.update(FLAVOUR="lime"))
    assert [(it["is warm"], it["saw"][0]) for it in values(mesh.run, look)] == [(False, "lime")]


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("threading.Thread(target=time.sleep, args=[99], daemon=True).start()", "started a thread"),
        ("os.environ['LOCAL_RANK']", "raised KeyError"),
        ("numpy.random.seed(0)", "set a random seed"),
        pytest.param(
            "import torch; torch.manual_seed(0)", "set a random seed", marks=pytest.mark.long
        ),
        pytest.param(
            "import torch; torch.set_num_threads(2); torch.ones(1 << 22).exp()",
            "started a thread",
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_library_that_cannot_be_preloaded_is_named(real_backend, library, capfd, code, why):
    library(f"import threading, time\n{LIBRARY}\n{code}")
    assert [it["is warm"] for it in values(start().run, look)] == [False, False]
    assert f"importing a_library {why}" in capfd.readouterr().err


def test_procs_outlive_their_warm_template_and_it_ends_with_the_host(real_backend, library):
    library(LIBRARY)
    mesh = start()
    warm = values(mesh.run, look)[0]["loaded in"]
    (template,) = set(values(mesh.run, os.getppid))
    assert warm in children(template)
    os.kill(warm, signal.SIGKILL)
    until(lambda: warm not in children(template))
    again = values(start().run, look)[0]
    assert again["is warm"] and values(mesh.bump) == [1, 1]
    shutdown_context().get()
    assert not running(again["loaded in"])


def test_procs_can_be_stopped_while_their_template_warms(real_backend, library):
    library("import time; time.sleep(1000)")
    config.configure(stop_timeout=0.2)
    procs = this_host().spawn_procs({"gpus": 2})
    pending = procs.spawn("workers", Worker).bump.call()
    procs.stop().get(3)
    assert "stop" in str(pending.exception(PATIENCE_S))


@pytest.mark.parametrize(
    ("code", "needs"),
    [
        ("import torch", True),
        ("from torch import nn", True),
        ("from torch.nn.functional import relu", True),
        ("import helper", True),
        ("import json, numpy, pytest", False),
        ("def later():\n import torch", False),
        ("import sets_variables, torch", False),
        ("import os; os.environ.get('OMP_NUM_THREADS'); import torch", False),
    ],
)
def test_which_modules_need_torch(tmp_path, monkeypatch, code, needs):
    import torch  # noqa: F401

    (tmp_path / "sets_variables.py").write_text("import os; os.environ.get('A')")
    (tmp_path / "helper.py").write_text("import torch")
    (tmp_path / "an_actor.py").write_text(
        f"from monarch.actor import Actor\n{code}\nclass A(Actor): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert _preloading._needs_torch(__import__("an_actor").A) is needs
    finally:
        for name in ("helper", "sets_variables", "an_actor"):
            sys.modules.pop(name, None)


def test_our_own_helpers_need_no_torch_though_the_script_has_used_the_tensor_engine():
    from monarch import remote  # noqa: F401
    from monarch.job._commands import Command
    from monarch.tensor_engine._rank.actor import RankActor

    assert [_preloading._leads_to_torch(cls) for cls in (Command, RankActor)] == [False, True]


@pytest.mark.long
def test_a_script_that_has_torch_preloads_it_only_for_actors_that_use_it(script):
    run = script("""
        import torch
        from monarch.actor import Actor, endpoint, this_host

        def draw():
            return torch.rand(1).item(), torch.get_num_threads()

        class Trainer(Actor):
            @endpoint
            def look(self):
                return *draw(), id(torch)

        class Plain(Actor):
            @endpoint
            def has_torch(self):
                return "torch" in sys.modules

        os.environ["OMP_NUM_THREADS"] = "2"
        spawn = lambda cls: this_host().spawn_procs({"gpus": 2}).spawn("it", cls)
        print(spawn(Plain).has_torch.call().get().values())
        seen = [it for _ in range(2) for it in spawn(Trainer).look.call().get().values()]
        draws, threads, addresses = map(set, zip(*seen))
        print(len(draws), threads, len(addresses))
    """)
    assert run.finish()[:2] == (0, "[False, False]\n4 {2} 1\n")

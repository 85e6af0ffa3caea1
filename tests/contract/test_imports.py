"""Every form of the API finds its names where it expects them."""

import importlib

import pytest
from probes import run_code

import monarch.actor

CORE = (
    "Actor endpoint ActorError Accumulator Future Point ValueMesh send current_rank current_size"
    " current_actor_name"
)
CONSTRUCTORS = "ProcMesh proc_mesh local_proc_mesh sim_proc_mesh"
CONFIG = "configure configured get_global_config get_runtime_config clear_runtime_config"
BINDINGS = "monarch._rust_bindings.monarch_hyperactor"


def test_monarch_actor_exports_the_union():
    names = f"""
        {CORE} {CONSTRUCTORS} port this_host this_proc HostMesh context Context Channel Port
        PortReceiver Endpoint Extent as_endpoint concurrent_endpoint returns_future MeshFailure
        unhandled_fault_hook get_or_spawn_controller shutdown_context enable_transport
        ChannelTransport default_bootstrap_cmd config SupervisionError ProcEvent ActorMesh
        EndpointProperty
    """
    exported = {}
    exec("from monarch.actor import *", exported)
    assert set(names.split()) - set(exported) == set()


@pytest.mark.parametrize(
    ("path", "home", "names"),
    [
        (
            "monarch.actor_mesh",
            "monarch.actor",
            f"{CORE} ActorMeshRef MonarchContext Endpoint Port PortReceiver port ranked_port",
        ),
        ("monarch.proc_mesh", "monarch.actor", CONSTRUCTORS),
        ("monarch.future", "monarch.actor", "ActorFuture"),
        ("monarch", "monarch.actor", "ActorFuture Extent"),
        ("monarch", "monarch.shape", "Shape NDSlice"),
        ("monarch", "monarch.config", CONFIG),
        (f"{BINDINGS}.supervision", "monarch.actor", "SupervisionError"),
        (f"{BINDINGS}.proc_mesh", "monarch.actor", "ProcEvent"),
        ("monarch._src.actor.actor_mesh", "monarch.actor", "ActorMesh"),
        ("monarch._src.actor.endpoint", "monarch.actor", "EndpointProperty"),
    ],
)
def test_an_alias_gives_the_same_objects(path, home, names):
    alias, home = importlib.import_module(path), importlib.import_module(home)
    for name in names.split():
        assert getattr(alias, name) is getattr(home, name), name


def test_renamed_and_missing_names():
    assert monarch.actor.ActorMeshRef is monarch.actor.ActorMesh
    with pytest.raises(ImportError, match="nonesuch"):
        from monarch.actor_mesh import nonesuch  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("monarch._src.nonesuch")


def test_importing_loads_no_heavy_library_and_starts_no_thread():
    output = run_code("""
        import sys, threading
        import monarch.actor
        from monarch import ActorFuture, Extent, NDSlice, Shape, configure
        from monarch.actor_mesh import Actor
        heavy = {"torch", "numpy", "hypothesis", "click", "rich"}
        print(sorted(heavy & sys.modules.keys()), threading.active_count())
    """)
    assert output == "[] 1\n"

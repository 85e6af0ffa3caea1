"""Random programs give on a mesh what plain torch gives for each rank, failures included."""

import contextlib
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st
from tensor_programs import STEPS, OnMesh, Plain

import monarch
from monarch.actor import local_proc_mesh, proc_mesh, shutdown_context
from monarch.sim import Simulation

# For a step that may fail, the last number is the rank that does, so most do not.
steps = st.tuples(st.sampled_from(STEPS), st.integers(0, 3), st.integers(0, 11))
programs = st.lists(steps, min_size=20, max_size=30)
EXAMPLES = settings().max_examples


def check(procs, program, window_ops):
    """A small window makes the controller forget its history in mid-program."""
    expected = Plain().run(program)
    mesh = monarch.spawn_tensor_engine(procs)
    sizes = {"WINDOW_OPS": window_ops, "BATCH_OPS": min(window_ops, 48)}
    try:
        with mock.patch.multiple("monarch.tensor_engine._sending.engine", **sizes), mesh.activate():
            assert OnMesh(mesh).run(program) == expected
    finally:
        with contextlib.suppress(monarch.RemoteException):  # of a value that was forgotten
            mesh.exit()


@settings(max_examples=EXAMPLES // 7)
@given(programs, st.sampled_from([1024, 3]), st.integers(0, 999))
def test_in_the_simulator(program, window_ops, seed):
    with Simulation(seed, max_time=3600):
        check(proc_mesh(hosts=2, gpus=2), program, window_ops)


def test_on_threads_with_gloo():
    @settings(max_examples=EXAMPLES // 25)
    @given(programs, st.sampled_from([1024, 3]))
    def run(program, window_ops):
        check(procs, program, window_ops)

    procs = local_proc_mesh(hosts=2, gpus=2)
    try:
        run()
    finally:
        shutdown_context().get()

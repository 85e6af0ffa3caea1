"""What takes another path on CUDA: NCCL, CUDA streams, its allocator, generators and profiler."""

import json

import pytest
import torch
from gpus import kept_procs, world  # noqa: F401

from monarch import profiler
from monarch.timer import ExecutionTimer

from .test_examples import check_averages
from .test_opaque import check_training
from .test_pipeline import KINDS, batch, build, check_step
from .test_utilities import check_cuda_seeds, check_snapshots, check_states


@pytest.fixture
def procs(world):
    return world.shared()


def test_snapshots_come_from_cudas_allocator(mesh, tmp_path):
    """It is first, so that nothing else holds memory yet."""
    check_snapshots(mesh, tmp_path, "cuda")


def test_an_opaque_module_trains(mesh):
    check_training("cuda")


def test_states_and_seeds_cover_cudas_generator(mesh):
    check_states(mesh, "cuda")
    check_cuda_seeds()


def test_a_profile_has_kernels(world, mesh, tmp_path):
    with profiler.profile(on_trace_ready=tmp_path):
        torch.ones(4, device="cuda").sin()
    events = json.loads((tmp_path / "trace_0.json").read_text())["traceEvents"]
    kernels = [it for it in events if it.get("cat") == "kernel" or not world.is_real]
    assert any("sin" in event["name"] for event in kernels)


def test_a_pipeline_matches_the_unsplit_model(idle_mesh):
    check_step(*build(idle_mesh, KINDS * 2, device="cuda"), *batch(), device="cuda")


def test_overlapped_reductions(mesh):
    check_averages(mesh, "cuda")


def test_the_kernels_are_timed_and_not_their_launch(world):
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with ExecutionTimer.time("kernel"):
        before.record()
        torch.cuda._sleep(100_000_000)
        after.record()
    assert ExecutionTimer.get_latest_measurement("kernel") >= before.elapsed_time(after)
    ExecutionTimer.reset()

"""What takes another path on CUDA: NCCL, CUDA streams, its allocator, generators and profiler."""

import json

import pytest
import torch

from monarch import profiler

from .test_examples import check_averages
from .test_opaque import check_training
from .test_pipeline import KINDS, batch, build, check_step
from .test_real_processes import procs  # noqa: F401
from .test_utilities import check_cuda_seeds, check_snapshots, check_states

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
two_gpus = pytest.mark.skipif(
    torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank"
)


def test_snapshots_come_from_cudas_allocator(mesh, tmp_path):
    """It is first, so that nothing else holds memory yet."""
    check_snapshots(mesh, tmp_path, "cuda")


def test_an_opaque_module_trains(mesh):
    check_training("cuda")


def test_states_and_seeds_cover_cudas_generator(mesh):
    check_states(mesh, "cuda")
    check_cuda_seeds()


def test_a_profile_has_kernels(mesh, tmp_path):
    with profiler.profile(on_trace_ready=tmp_path):
        torch.ones(4, device="cuda").sin()
    events = json.loads((tmp_path / "trace_0.json").read_text())["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in events)


@two_gpus
def test_a_pipeline_matches_the_unsplit_model(idle_mesh):
    check_step(*build(idle_mesh, KINDS * 2, device="cuda"), *batch(), device="cuda")


@two_gpus
def test_overlapped_reductions(mesh):
    check_averages(mesh, "cuda")

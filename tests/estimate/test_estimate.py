"""`monarch estimate`, on scripts whose costs are known."""

import json
import subprocess
import sys
import textwrap
import time

import pytest
import torch  # noqa: F401  (so that the ranks' template has it from the start)
from click.testing import CliRunner

from monarch.cli import main
from monarch.estimate import EstimateError, estimate

from .support import MIB, device

long = pytest.mark.long
START = """
import os, sys, torch, torch.distributed as dist
from torch import nn

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
rank, size = dist.get_rank(), dist.get_world_size()
layer = nn.Linear(4096, 4096, bias=False, device="cuda")
optimizer = torch.optim.Adam(layer.parameters(), fused=True)

def rows(count=4096):
    return torch.empty(count, 4096, device="cuda", requires_grad=True)

def step(count=4096):
    optimizer.zero_grad()
    layer(rows(count)).sum().backward()
    optimizer.step()
"""
SECOND_A_PRODUCT = device(flops_32=2 * 4096**3, link_bandwidth=128 * MIB)
LARGE = {"nnodes": 2048, "nproc_per_node": 8}


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "train.py").write_text(START + textwrap.dedent(body))
        return [str(tmp_path / "train.py")]

    return write


def ran(found):
    return [it.rank for it in found.ranks]


@long
def test_a_step_on_16384_gpus_and_the_parts_of_its_time_and_memory(script, tmp_path):
    job = script(f"""
        import time
        try:
            while True:
                layer(rows()).sum().backward()
                dist.all_reduce(layer.weight.grad)
                optimizer.step()
                assert torch.isfinite(layer.weight.grad.norm())
                time.sleep(0.5)
        finally:
            open({str(tmp_path / "checkpoint")!r}, "w").close()
    """)
    found = estimate(job, device=SECOND_A_PRODUCT, **LARGE)
    assert (ran(found), found.fits, found.notes) == ([0, 16383], True, ())
    assert found.step_seconds == pytest.approx(4.5, rel=1e-3)
    seconds = {"compute": 3, "communication": 1, "idle": 0.5}
    assert found.ranks[0].seconds == pytest.approx(seconds, rel=1e-3)
    # The activations are the input and its gradient, and the new gradient before it is added.
    uses = {"parameters": 64, "gradients": 64, "optimizer": 128, "activations": 192, "cache": 2}
    assert {use: round(it / MIB) for use, it in found.ranks[0].bytes.items()} == uses
    assert found.peak_bytes == 450 * MIB
    assert not (tmp_path / "checkpoint").exists()


@long
def test_absent_ranks_answer_collectives_as_their_likes_do(script):
    job = script("""
        def after(collective, value, *args, **options):
            collective(tensor := torch.tensor(value, device="cuda"), *args, **options)
            return tensor.tolist()

        assert (os.environ["WORLD_SIZE"], torch.cuda.device_count()) == ("64", 8)
        assert int(os.environ["GROUP_RANK"]) * 8 + torch.cuda.current_device() == rank
        assert after(dist.all_reduce, 2) == 128
        assert after(dist.all_reduce, int(rank == 0)) == 1
        assert after(dist.all_reduce, 64.0 * (rank == 0), dist.ReduceOp.AVG) == 1
        assert after(dist.all_reduce, rank, dist.ReduceOp.MAX) == 63
        assert after(dist.broadcast, rank + 5, 0) == 5
        ours = torch.full((1,), min(rank, 1), device="cuda")
        assert after(dist.all_gather_into_tensor, [9] * 64, ours) == [0] + [1] * 63
        assert after(dist.reduce_scatter_tensor, [9], torch.arange(64).cuda()) == [64 * rank]
        assert after(dist.all_to_all_single, [9] * 64, torch.arange(64).cuda()) == [rank] * 64
        dist.all_gather_object(names := [None] * 64, "others" if rank else "first")
        assert names == ["first"] + ["others"] * 63
        dist.broadcast(rows().detach(), 17)
        host, _ = dist.new_subgroups(8)
        dist.broadcast_object_list(words := [f"from {rank}"], rank // 8 * 8, host)
        assert words == [f"from {rank // 8 * 8}"]
        for _ in range(3):
            step()
    """)
    found = estimate(job, device="H100", nnodes=8, nproc_per_node=8)
    assert (ran(found), found.notes) == ([0, 56, 63], ())


PIPELINE = """
    stage = rank // STRIDE % 4
    while True:
        kept = []
        for _ in range(8):
            x = rows()
            if stage > 0:
                dist.recv(x.detach(), rank - STRIDE)
            kept.append((x, y := layer(x)))
            if stage < 3:
                dist.send(y.detach(), rank + STRIDE)
        for x, y in kept:
            gradient = torch.empty_like(y)
            if stage < 3:
                dist.recv(gradient, rank + STRIDE)
            y.backward(gradient)
            if stage > 0:
                dist.send(x.grad, rank - STRIDE)
        optimizer.step()
"""


@long
@pytest.mark.parametrize("stride", [1, 4096])
def test_each_stage_of_a_pipeline_runs_and_the_bubble_is_as_known(script, stride):
    job = script(PIPELINE.replace("STRIDE", str(stride)))
    found = estimate(job, device=device(flops_32=2 * 4096**3), **LARGE)
    assert ran(found) == [stage * stride for stage in range(4)]
    assert found.step_seconds == pytest.approx(3 * (8 + 4 - 1), rel=1e-3)
    assert found.ranks[2].seconds["idle"] == pytest.approx(3 * (4 - 1), rel=1e-3)


@long
def test_ranks_that_differ_are_looked_into_or_refused(script):
    job = script("while True: step(8192 if rank == 0 else 4096)")
    found = estimate(job, device=SECOND_A_PRODUCT, **LARGE)
    assert (ran(found), found.step_seconds) == ([0, 1, 8192, 16382, 16383], pytest.approx(6))
    assert "Ranks 0, 1 differ" in found.notes[0]
    job = script("while True: step(4096 + rank)")
    with pytest.raises(EstimateError, match=r"ranks 0, 8192, 16382 all differ.*--ranks"):
        estimate(job, device=SECOND_A_PRODUCT, **LARGE)
    found = estimate(job, device=SECOND_A_PRODUCT, ranks=[4096], **LARGE)
    assert (ran(found), found.step_seconds) == ([0, 4096], pytest.approx(6))


@long
def test_synchronized_batch_norm_is_not_taken_for_routing(script):
    job = script("layer = nn.Sequential(layer, nn.SyncBatchNorm(4096).cuda())\nwhile True: step()")
    assert estimate(job, device="H100", **LARGE).notes == ()


@long
def test_a_last_rank_with_no_data_is_noted(script):
    found = estimate(script("for count in [[1, 1]][rank]: step()"), device="A100", **LARGE)
    assert ran(found) == [0]
    assert "rank 16383 raised IndexError" in found.notes[0]


@long
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("1 / 0", r"rank 0 raised ZeroDivisionError.*train\.py.*1 / 0"),
        ("sys.exit(3)", "rank 0 exited with 3"),
        ("os._exit(3)", "died"),
        ("layer(rows()).sum().backward()", "ended with no step of a torch.optim.Optimizer"),
        ("dist.all_reduce(rows(1 + rank).detach())", "tensors do not match"),
        ("rank or dist.barrier()\nwhile True: step()", "could not go on.*barrier"),
        (
            "x = rows().detach()\n"
            "ways = (dist.isend, (rank + 1) % size), (dist.irecv, (rank - 1) % size)\n"
            "works = dist.batch_isend_irecv([dist.P2POp(op, x + 1, peer) for op, peer in ways])\n"
            "[work.wait() for work in works]",
            "more than 32 ranks would have to run",
        ),
        (
            "layer.register_forward_hook(lambda _, x, y: y[y[:, 0] > 0])\nwhile True: step()",
            r"depends on values that fake tensors lack, at \S+train.py",
        ),
    ],
    ids=["raises", "exits", "dies", "no step", "mismatch", "deadlock", "ring", "routing"],
)
def test_what_cannot_be_estimated_is_refused_with_its_cause(script, body, cause):
    with pytest.raises(EstimateError, match=f"(?s){cause}"):
        estimate(script(body), device="H100", **LARGE)


@long
@pytest.mark.parametrize(
    "harm",
    [
        "torch.save(layer.state_dict(), path)",
        "open(path, 'wb')",
        "os.replace(__file__, path)",
        "__import__('shutil').rmtree(os.path.dirname(path), ignore_errors=True)",
    ],
)
def test_a_real_checkpoint_is_not_destroyed(script, tmp_path, harm):
    (path := tmp_path / "weights.pt").write_text("real" * MIB)
    time.sleep(0.05)  # for the file to be older than the estimate
    with pytest.raises(EstimateError, match=r"about to overwrite or remove \S+weights.pt"):
        estimate(script(f"path = {str(path)!r}\n{harm}"), device="H100")
    assert path.read_text() == "real" * MIB


@long
def test_the_command_prints_only_json_and_leaves_the_scratch_folder_alone(script, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "weights.pt").write_text("real" * MIB)
    script("""
        os.system("echo from a subprocess")
        while True:
            print("from the script", sys.argv[1:])
            step(2**22)
            torch.save(layer.state_dict(), "out/weights.pt")
    """)
    options = "--device H100 --json --trace t.json --scratch out --mtbf 24h --checkpoint-time 5m"
    done = subprocess.run(
        [sys.executable, "-m", "monarch", "estimate", *options.split(), "-m", "train", "--json"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    found = json.loads(done.stdout)
    assert "from the script ['--json']" in done.stderr
    assert (found["fits"], found["bytes"]["activations"] // 2**30) == (False, 128)
    assert (
        "layer(rows(count)).sum().backward()\nTried to allocate 64.00 GiB" in found["out_of_memory"]
    )
    assert found["checkpoint_interval_seconds"] == pytest.approx(117 * 60, rel=0.01)
    assert "saved fake tensors" in found["notes"][0]
    assert (tmp_path / "out" / "weights.pt").read_text() == "real" * MIB
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    products_s = sum(it["dur"] for it in events if it["name"] == "mm") / 1e6
    assert products_s == pytest.approx(6 * 2**22 * 4096**2 / 52e12 + 3 * 3e-6)
    assert products_s < found["step_seconds"] < 1.05 * products_s


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "Missing option '--device'"),
        ("--device B9", "a device file that exists, or one of A100, H100"),
        ("--device H100 --mtbf 3h", "needs both an mtbf above 0 and a checkpoint time"),
        ("--device H100 --mtbf soon", "'soon' is not a time"),
        ("--device H100 --ranks 0,1", "numbers from 0 to 0"),
        ("--device H100 --trace t.html", "must end in .json"),
    ],
)
def test_bad_options_are_named(script, options, cause):
    result = CliRunner().invoke(main, ["estimate", *options.split(), *script("")])
    assert (result.exit_code, cause in result.output) == (2, True), result.output

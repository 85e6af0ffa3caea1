"""Memory snapshots, random states, builtins, the profiler and the timer, on a mesh."""

import json
import logging
import pickle
import time

import pytest
import torch
from lifecycle.actors import Worker
from tensors.support import local, value, values
from torch.cuda import _memory_viz

import monarch
from monarch import RemoteException, memory, profiler, random, remote, timer
from monarch.actor import current_rank
from monarch.builtins import log_remote, set_logging_level_remote
from monarch.builtins import random as seeds
from monarch.opaque_object import OpaqueObject

MIB = 1 << 20


def open_in_viewer(path):
    snapshot = pickle.loads(path.read_bytes())
    for view in (_memory_viz.segsum, _memory_viz.trace, _memory_viz.trace_plot):
        assert view(snapshot)
    assert _memory_viz.memory(snapshot, format_flamegraph=lambda lines: lines) is not None
    return snapshot


def live_sizes(snapshot):
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    return sorted(it["size"] for it in blocks if it["state"] == "active_allocated")


def traced_sizes(snapshot, action):
    return [
        it["size"] for trace in snapshot["device_traces"] for it in trace if it["action"] == action
    ]


def check_snapshots(mesh, folder, device):
    kept = [torch.ones(MIB // 4, device=device)]
    memory.record_memory_history()
    kept += [torch.ones(MIB, device=device)[:1]]
    torch.ones(MIB // 2, device=device)
    with mesh.slice(gpus=1).activate():
        kept += [torch.ones(2 * MIB, device=device)]
    memory.dump_memory_snapshot(dir_snapshots=str(folder / "new" / "deep"))
    for rank, live in enumerate([[MIB, 4 * MIB], [MIB, 4 * MIB, 8 * MIB]]):
        snapshot = open_in_viewer(folder / "new" / "deep" / f"snapshot_{rank}.pickle")
        assert live_sizes(snapshot) == live
        assert traced_sizes(snapshot, "free_completed") == [2 * MIB]


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA keeps the record; see test_gpu")
def test_each_rank_writes_a_snapshot_that_torchs_viewer_opens(mesh, tmp_path):
    check_snapshots(mesh, tmp_path, "cpu")


def test_snapshots_count_simulated_cuda_tensors(simulation, mesh, tmp_path):
    check_snapshots(mesh, tmp_path, "cuda")


def test_bad_use_of_snapshots_is_named(simulation, mesh, tmp_path):
    with pytest.raises(TypeError, match="dir_snapshots"):
        memory.dump_memory_snapshot()
    with pytest.raises(RemoteException, match=r"call record_memory_history\(\) first"):
        memory.dump_memory_snapshot(dir_snapshots=tmp_path)
    assert list(tmp_path.iterdir()) == []


def draws(seed, count=2):
    with local():
        return torch.rand(count, generator=torch.Generator().manual_seed(seed)).tolist()


def check_states(mesh, device):
    def draw():
        return values(torch.rand(2, device=device))

    saved = random.get_state()
    assert all(isinstance(it, monarch.Tensor) for it in (saved.cpu, saved.cuda))
    first = draw()
    assert draw() != first
    random.set_state(saved)
    fresh = random.new_state(mesh.rank("gpus") + 5)
    assert draw() == first
    random.set_state(fresh)
    seeded = draw()
    seeds.set_manual_seed_remote(6)
    assert draw()[1] == seeded[1] != seeded[0]


def test_random_states_are_saved_restored_and_made_from_seeds(mesh):
    check_states(mesh, "cpu")
    random.set_state(random.new_state(mesh.rank("gpus") + 5))
    assert values(torch.rand(2)) == [draws(5), draws(6)]


def test_random_states_cover_simulated_cuda_tensors(simulation, mesh):
    check_states(mesh, "cuda")


def test_make_deterministic_reaches_the_active_mesh_alone(mesh):
    with mesh.slice(gpus=1).activate():
        random.make_deterministic()
    try:
        enabled = remote("torch.are_deterministic_algorithms_enabled").call().get()
        assert list(enabled.values()) == [False, True]
        assert not torch.are_deterministic_algorithms_enabled()
    finally:
        remote("torch.use_deterministic_algorithms").call(False).get()


def test_the_builtin_seeds(mesh):
    seeds.set_manual_seed_remote(12, process_idx=mesh.rank("gpus") + 4)
    saved = seeds.get_rng_state_remote()
    assert values(torch.rand(2)) == [draws(12 ^ 4), draws(12 ^ 5)]
    for reseed in (seeds.seed_remote, seeds.random_seed_remote):
        seeds.set_manual_seed_remote(1)
        reseed()
        assert len({tuple(it) for it in (*values(torch.rand(2)), draws(1))}) == 3
    seeds.set_rng_state_remote(saved)
    assert value(torch.rand(2)) == draws(12 ^ 4)


def check_cuda_seeds():
    for seed in (seeds.manual_seed_cuda_remote, seeds.manual_seed_all_cuda_remote):
        seed(3)
        saved = seeds.get_rng_state_all_cuda_remote()
        first = values(torch.rand(2, device="cuda"))
        assert first[0] == first[1]
        seeds.set_rng_state_all_cuda_remote(saved)
        assert values(torch.rand(2, device="cuda")) == first


def test_the_builtin_cuda_seeds(simulation, mesh):
    check_cuda_seeds()


def test_logging_on_a_worker(mesh, tmp_path):
    path, name = tmp_path / "log", "monarch.builtins.log"
    with mesh.slice(gpus=1).activate():
        logger, handler = (
            OpaqueObject(logging.getLogger, name),
            OpaqueObject(logging.FileHandler, path),
        )
        tell = remote(lambda it, method, other: getattr(it.value, method)(other.value)).call_one
        tell(logger, "addHandler", handler).get()
        log_remote("rank %d of %s", mesh.rank("gpus"), 2)
        log_remote("unheard", level=logging.INFO)
        set_logging_level_remote(logging.INFO)
        log_remote("heard", level=logging.INFO)
        set_logging_level_remote(logging.NOTSET)
        tell(logger, "removeHandler", handler).get()
        handler.call_method_on_shard_and_fetch("close").result()
    lines = path.read_text().splitlines()
    assert [line.partition("1/2}>] ")[2] for line in lines] == ["rank 1 of 2", "heard"]


def spans(folder, rank, word):
    events = json.loads((folder / f"trace_{rank}.json").read_text())["traceEvents"]
    found = [
        it for it in events if it["ph"] == "X" and word in it["name"].replace(":", ".").split(".")
    ]
    return [(it["ts"], it["ts"] + it["dur"]) for it in found]


def test_a_profile_has_the_ops_of_its_block_inside_their_labels(mesh, tmp_path):
    x = torch.ones(4).cos()
    with profiler.profile(on_trace_ready=str(tmp_path / "new"), record_shapes=True):
        x.tanh()
        with profiler.record_function("labelled", "why"):
            x.sin()
    for rank in range(2):
        (label,), (inside,), (before,) = (
            spans(tmp_path / "new", rank, it) for it in ("labelled", "sin", "tanh")
        )
        assert before[1] <= label[0] <= inside[0] < inside[1] <= label[1]
        assert spans(tmp_path / "new", rank, "cos") == []


def test_a_schedule_chooses_the_steps_of_every_cycle(mesh, tmp_path):
    x, ops = (
        torch.ones(4),
        ["sin", "cos", "tan", "exp", "log", "sqrt", "tanh", "erf", "neg", "ceil"],
    )
    schedule = profiler.Schedule(wait=1, warmup=1, active=1, repeat=2, skip_first=1)
    with profiler.profile(on_trace_ready=tmp_path, schedule=schedule) as profile:
        for op in ops:
            getattr(x, op)()
            profile.step()
    assert [op for op in ops if spans(tmp_path, 1, op)] == ["exp", "tanh"]
    with profiler.profile(on_trace_ready=tmp_path, schedule=schedule):
        x.exp()
    assert spans(tmp_path, 1, "exp") == []


def test_a_block_that_raises_still_ends_its_profile(mesh, tmp_path):
    for op in ("sin", "cos"):
        with pytest.raises(KeyError), profiler.profile(on_trace_ready=tmp_path):
            getattr(torch.ones(4), op)()
            raise KeyError
        assert len(spans(tmp_path, 0, op)) == 1


def test_bad_input_to_the_profiler_is_named(simulation, mesh, tmp_path):
    with pytest.raises(TypeError, match="folder"):
        profiler.profile(on_trace_ready=print)
    with pytest.raises(TypeError, match="Schedule"):
        profiler.profile(on_trace_ready=tmp_path, schedule=torch.profiler.schedule)
    with pytest.raises(ValueError, match="active=0"):
        profiler.profile(on_trace_ready=tmp_path, schedule=profiler.Schedule(1, 1, 0))
    with pytest.raises(TypeError, match="record_shape"):
        profiler.profile(on_trace_ready=tmp_path, record_shape=True)
    with pytest.raises(RuntimeError, match="with"):
        profiler.profile(on_trace_ready=tmp_path).step()


def test_each_proc_has_its_own_timers(procs):
    def work():
        for _ in range(current_rank().rank + 1):
            timer.execution_timer_start("step")
            timer.execution_timer_stop("step")
        return timer.ExecutionTimer.summary()["step"]["count"]

    workers = procs.spawn("workers", Worker)
    assert workers.run.call(work).get().values() == [1, 2]
    assert timer.ExecutionTimer.summary() == {}
    workers.stop().get()


def test_the_timer_measures_each_rank_through_remote(mesh):
    start, stop = (
        remote(f"monarch.timer.execution_timer_{it}", propagate="inspect")
        for it in ("start", "stop")
    )
    nap = remote(lambda rank: time.sleep(0.02 * rank.item()), propagate="inspect")
    start("nap", use_cpu=True)
    nap(mesh.rank("gpus") + 1)
    stop("nap", use_cpu=True)
    average = remote(timer.get_execution_timer_average_ms)("nap")
    assert (average.dtype, average.shape) == (torch.float64, ())
    assert values(average) == values(remote(timer.get_latest_timer_measurement)("nap"))
    assert [ms >= least for ms, least in zip(values(average), (19.9, 39.9), strict=True)] == [
        True
    ] * 2
    assert "nap" not in timer.ExecutionTimer.summary()


def test_the_timer_counts_the_virtual_time_of_ops(simulation, mesh):
    x = torch.ones(4)
    remote(timer.execution_timer_start, propagate="inspect")()
    for _ in range(100):
        x = x + 1
    remote(timer.execution_timer_stop, propagate="inspect")()
    assert value(remote(timer.get_latest_timer_measurement)()) == pytest.approx(1, rel=0.5)

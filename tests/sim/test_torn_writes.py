"""`tmp_path`, where actors' writes take time and a crash can cut them short."""

import bz2
import contextlib
import os
import shutil
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from sim_support import in_actor

from monarch.actor import ActorError, SupervisionError
from monarch.sim import AtWrite, Crash, InCall, Simulation

OLD, NEW = b"old", b"new" * 100_000


def with_open(path):
    with open(path, "wb") as file:
        file.write(NEW)


def with_text(path):
    with open(path, "w") as file:
        file.write(NEW.decode())


def with_torch_file(path):
    with open(path, "wb") as file:
        torch.save(torch.ones(10_000), file)


def with_copy(path):
    path.with_suffix(".tmp").write_bytes(NEW)
    shutil.copyfile(path.with_suffix(".tmp"), path)


def with_descriptor(path):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(descriptor, NEW)
    os.close(descriptor)


def on_a_thread(path):
    with ThreadPoolExecutor() as pool:
        pool.submit(with_open, path).result()


def atomically(path):
    with tempfile.NamedTemporaryFile(delete=False) as file:
        file.write(NEW)
    os.replace(file.name, path)


WRITERS = {
    "open": with_open,
    "text": with_text,
    "pathlib": lambda path: path.write_bytes(NEW),
    "torch.save": lambda path: torch.save(torch.ones(10_000), path),
    "torch.save to a file": with_torch_file,
    "numpy.save": lambda path: np.save(path, np.ones(10_000)),
    "copyfile": with_copy,
    "tofile": lambda path: np.ones(10_000).tofile(path),
    "savetxt": lambda path: np.savetxt(path, np.ones(300)),
    "os.write": with_descriptor,
    "a thread": on_a_thread,
}


def left_by_a_crash(save, after):
    with Simulation(faults=[Crash({}, InCall("run", after=after))]) as sim:
        path = sim.tmp_path / "state.npy"
        path.write_bytes(OLD)
        with contextlib.suppress(SupervisionError):
            in_actor(save, path)
    assert sim.fired
    return path.read_bytes()


@pytest.mark.parametrize("save", WRITERS.values(), ids=WRITERS)
def test_a_crash_can_tear_a_write(save):
    whole = left_by_a_crash(save, after=100)
    left = {left_by_a_crash(save, after) for after in range(6)} - {OLD, whole}
    assert left
    assert all(whole.startswith(part) for part in left)


@pytest.mark.parametrize("save", WRITERS.values(), ids=WRITERS)
def test_a_crash_can_strike_in_the_middle_of_the_data(save):
    whole = left_by_a_crash(save, after=100)
    last_change = 3 if save is WRITERS["numpy.save"] else 2  # its header comes first
    with Simulation(faults=[Crash({}, AtWrite("state.npy", last_change))]) as sim:
        path = sim.tmp_path / "state.npy"
        with pytest.raises(SupervisionError):
            in_actor(save, path)
    assert 0.4 < len(left := path.read_bytes()) / len(whole) < 0.6 and whole.startswith(left)


@pytest.mark.parametrize("opener", [tarfile.open, bz2.open])
def test_modules_that_were_imported_before_the_simulation_are_seen(opener):
    with Simulation(faults=[Crash({}, AtWrite("archive"))]) as sim, pytest.raises(SupervisionError):
        in_actor(lambda path: opener(path, "w").close(), sim.tmp_path / "archive")


def test_a_named_temporary_file_goes_by_its_own_name():
    with Simulation(faults=[Crash({}, AtWrite("tmp*"))]), pytest.raises(SupervisionError):
        in_actor(atomically, os.devnull + "/never")


def test_a_write_and_rename_is_never_torn():
    assert {left_by_a_crash(atomically, after) for after in range(6)} == {OLD, NEW}


def test_a_rename_before_the_flush_is_torn():
    def too_early(path):
        with tempfile.NamedTemporaryFile(delete=False) as file:
            file.write(b"new")
            Path(file.name).replace(path)

    assert [left_by_a_crash(too_early, after) for after in range(3)] == [OLD, b"", b"new"]


def test_a_crash_loses_what_was_not_flushed():
    def log(path):
        with open(path, "a") as file:
            print("kept", file=file, flush=True)
            print("lost", file=file)
            os._exit(1)

    with Simulation() as sim, pytest.raises(SupervisionError):
        in_actor(log, sim.tmp_path / "log")
    assert (sim.tmp_path / "log").read_text() == "kept\n"


def test_only_actors_writes_under_tmp_path_take_time(tmp_path):
    def duration(path):
        before = time.monotonic()
        path.write_bytes(NEW)
        return time.monotonic() - before

    with Simulation() as sim:
        assert in_actor(duration, sim.tmp_path / "a") > 0
        assert in_actor(duration, tmp_path / "b") == duration(sim.tmp_path / "c") == 0


def test_each_run_has_a_fresh_folder_where_tempfile_points():
    folders = set()
    for _ in range(2):
        with Simulation() as sim:
            assert list(sim.tmp_path.iterdir()) == []
            assert Path(tempfile.gettempdir()) == sim.tmp_path
            assert Path(in_actor(tempfile.mkdtemp)).parent == sim.tmp_path
            folders.add(sim.tmp_path)
    assert len(folders) == 2


def test_files_behave_as_real_ones_when_nothing_crashes():
    def exercise():
        with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as scratch:
            path = Path(name, "notes")
            with open(path, "x+", encoding="utf-16", newline="\r\n") as file:
                file.write("é\n")
                file.seek(0)
                seen = [file.read(), file.mode, file.name == str(path)]
            with open(path, "r+b", buffering=0) as file:
                seen += [file.write(b""), file.write(b"ab"), file.truncate(4)]
            scratch.write("scratch")
            scratch.seek(0)
            torch.save({"step": 3}, path)
            return [*seen, scratch.read(), torch.load(path)]

    assert Simulation().run(in_actor, exercise) == exercise()


@pytest.mark.parametrize(
    ("mode", "options", "error"),
    [
        ("x", {}, "FileExistsError"),
        ("wb", {"encoding": "utf-8"}, "ValueError"),
        ("w", {"buffering": 0}, "ValueError"),
    ],
)
def test_open_refuses_what_the_real_one_does(mode, options, error):
    def misuse(path):
        path.touch()
        open(path, mode, **options).close()

    with Simulation() as sim, pytest.raises(ActorError, match=error):
        in_actor(misuse, sim.tmp_path / "notes")

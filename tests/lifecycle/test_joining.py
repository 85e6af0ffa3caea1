"""A process that Monarch did not start joins a job by using one of its handles."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys

import pytest
from workers.support import Worker as WorkerDaemon

from lifecycle.actors import PATIENCE_S, Worker
from lifecycle.support import running, until
from monarch.actor import Channel, attach_to_workers, context, shutdown_context, this_host
from monarch.rdma import RDMABuffer

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def read(buffer):
    copy = bytearray(buffer.size())
    buffer.read_into(copy).get()
    return bytes(copy)


def be_a_client(peer, port):
    count = peer.bump.call_one().get()
    data = peer.run.call_one(read, RDMABuffer(bytearray(b"lent by a client"))).get()
    port.send((count, data, context().actor_instance.actor_id))  # and it exits at once


def start_clients(peer, method):
    port, receiver = Channel.open()
    children = [
        multiprocessing.get_context(method).Process(target=be_a_client, args=(peer, port))
        for _ in range(2)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join(PATIENCE_S)
    assert [child.exitcode for child in children] == [0, 0]
    return sorted(receiver.recv().get(PATIENCE_S) for _ in children)


@pytest.mark.parametrize(
    ("parent", "method"), [("controller", "fork"), ("actor", "fork"), ("actor", "spawn")]
)
def test_children_call_with_identities_of_their_own(real_backend, parent, method):
    workers = real_backend.proc_mesh(gpus=2).spawn("workers", Worker)
    first, peer = workers.slice(gpus=0), workers.slice(gpus=1)
    if parent == "actor":
        heard = first.run.call_one(start_clients, peer, method).get(PATIENCE_S)
    else:
        heard = start_clients(peer, method)
    counts, data, identities = zip(*heard, strict=True)
    assert (counts, set(data)) == ((1, 2), {b"lent by a client"})
    assert len({*identities, context().actor_instance.actor_id}) == 3
    assert peer.bump.call_one().get(PATIENCE_S) == 3


def stranger(code, handles, **env):
    prelude = "import pickle, sys; handles = pickle.load(sys.stdin.buffer)\n"
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | env
    process = subprocess.Popen(
        [sys.executable, "-c", prelude + code],
        env={name: value for name, value in variables.items() if value is not None},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    with process.stdin:
        pickle.dump(handles, process.stdin)
    return process


def output_of(process):
    with process:
        return process.stdout.read().decode().strip()


OWNS = """
import os, time
from lifecycle.actors import Worker
hosts, procs = handles
own = hosts.spawn_procs().spawn("own", Worker)
lodger = procs.spawn("lodger", Worker).get()
print(own.pid.call_one().get(), pickle.dumps(lodger).hex(), flush=True)
time.sleep(1000)
"""


def test_its_death_stops_what_it_owned_and_fails_nobody_else(real_backend):
    procs = real_backend.proc_mesh(gpus=1)
    ours = procs.spawn("ours", Worker)
    with stranger(OWNS, (this_host(), procs)) as process:
        try:
            pid, lodger = process.stdout.readline().decode().split()
            lodger = pickle.loads(bytes.fromhex(lodger))
            assert lodger.bump.call_one().get(PATIENCE_S) == 1
        finally:
            process.send_signal(signal.SIGKILL)
    until(lambda: not running(int(pid)))
    until(lambda: lodger.bump.call_one().exception(PATIENCE_S) is not None)
    assert ours.bump.call_one().get(PATIENCE_S) == 1


CALLS = """
try:
    print(handles.bump.call_one().get())
except ConnectionError as error:
    print(error)
"""


@pytest.mark.parametrize("where", ["this machine", "a worker"])
def test_a_process_that_cannot_see_the_jobs_record_needs_the_users_token(
    real_backend, monkeypatch, tmp_path, where
):
    monkeypatch.setenv("MONARCH_TOKEN", "the user's token")
    daemon = WorkerDaemon()
    try:
        hosts = attach_to_workers(workers=[daemon.address]) if where == "a worker" else this_host()
        mesh = hosts.spawn_procs().spawn("worker", Worker).get(PATIENCE_S)
        assert mesh._home.backend.credentials.token not in pickle.dumps(mesh)
        apart = {"MONARCH_RUNTIME_DIR": str(tmp_path / "none"), "HOME": str(tmp_path)}
        tokens = [None, "another token", "the user's token"]
        processes = [stranger(CALLS, mesh, **apart, MONARCH_TOKEN=token) for token in tokens]
        without, wrong, right = map(output_of, processes)
        assert "MONARCH_TOKEN" in without and "has none" in without
        assert "refuses this token" in wrong
        assert right == "1"
        assert not (tmp_path / ".monarch").exists()
        shutdown_context().get()
    finally:
        daemon.close()


def test_a_handle_can_be_passed_on_without_joining_and_one_of_an_ended_job_says_so(real_backend):
    mesh = real_backend.proc_mesh(gpus=1).spawn("worker", Worker).get(PATIENCE_S)
    code = "import threading; print(threading.active_count(), pickle.dumps(handles).hex())"
    threads, passed_on = output_of(stranger(code, mesh)).split()
    assert threads == "1"
    assert pickle.loads(bytes.fromhex(passed_on)).bump.call_one().get(PATIENCE_S) == 1
    shutdown_context().get()
    assert "may have ended" in output_of(stranger(CALLS, mesh, MONARCH_TOKEN="any"))


OWN_SCRIPT = """
SCALE = 3
def scaled():
    return SCALE
print(handles.run.call_one(scaled).get(), handles.run.call_one(lambda: 0).get())
"""


def test_its_script_and_the_controllers_keep_their_own_globals(script):
    run = script(f"""
        import pickle, subprocess
        SCALE = 2
        worker = proc_mesh(gpus=1).spawn("worker", Worker)
        print(worker.run.call_one(lambda: SCALE).get(), flush=True)
        code = "import pickle, sys; handles = pickle.load(sys.stdin.buffer)" + {OWN_SCRIPT!r}
        env = os.environ | dict(PYTHONPATH=os.pathsep.join(sys.path))
        subprocess.run([sys.executable, "-c", code], input=pickle.dumps(worker), env=env)
        print(worker.run.call_one(lambda: SCALE).get())
    """)
    assert run.finish()[:2] == (0, "2\n3 0\n2\n")


@pytest.mark.long
def test_a_dataloaders_workers_read_from_an_actor(script):
    run = script("""
        import dataclasses, torch
        from monarch.actor import Actor, endpoint

        @dataclasses.dataclass
        class Sample:
            value: int

        class Store(Actor):
            @endpoint
            def get(self, index):
                return Sample(index * index)

        class Remote(torch.utils.data.Dataset):
            def __init__(self, store):
                self.store = store
            def __len__(self):
                return 6
            def __getitem__(self, index):
                sample = self.store.get.call_one(index).get()
                assert isinstance(sample, Sample)
                return sample.value

        def epochs(store):
            loader = torch.utils.data.DataLoader(Remote(store), batch_size=2, num_workers=2)
            return [torch.cat(list(loader)).tolist() for _ in range(2)]

        store = proc_mesh(gpus=1).spawn("store", Store)
        trainer = proc_mesh(gpus=1).spawn("trainer", Worker)
        print(epochs(store) == trainer.run.call_one(epochs, store).get(), epochs(store)[1])
    """)
    assert run.finish()[:2] == (0, "True [0, 1, 4, 9, 16, 25]\n")


def test_a_fork_shares_its_parents_classes_and_never_takes_them_back_in_time(script):
    run = script("""
        import dataclasses, enum, multiprocessing
        from monarch.actor import Actor, endpoint

        class Split(enum.Enum):
            TRAIN = 1

        @dataclasses.dataclass
        class Sample:
            split: Split
            RATE = 1

        class Store(Actor):
            @endpoint
            def put(self, sample):
                self.sample = sample

            @endpoint
            def get(self):
                return self.sample, self.sample.RATE

        def put_when_told():
            told.wait()
            store.put.call_one(Sample(Split.TRAIN)).get()

        store = proc_mesh(gpus=1).spawn("store", Store)
        forking = multiprocessing.get_context("fork")
        told = forking.Event()
        (child := forking.Process(target=put_when_told)).start()
        Sample.RATE = 2
        store.put.call_one(Sample(Split.TRAIN)).get()
        told.set()
        child.join()
        print(child.exitcode, store.get.call_one().get() == (Sample(Split.TRAIN), 2))
    """)
    assert run.finish()[:2] == (0, "0 True\n")

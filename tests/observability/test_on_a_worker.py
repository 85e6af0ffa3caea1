"""A host that the controller did not start shares none of its descriptors."""

from lifecycle.actors import PATIENCE_S, Worker
from lifecycle.support import values, wait_for_output
from workers.conftest import own_token, start_worker  # noqa: F401

from monarch.actor import attach_to_workers


def test_logs_and_status_come_from_an_attached_worker(real_backend, start_worker, capfd):  # noqa: F811
    hosts = attach_to_workers(workers=[start_worker().address])
    procs = hosts.spawn_procs({"gpus": 1}, name="remote")
    procs.logging_option(stream_to_client=True).get(PATIENCE_S)
    workers = procs.spawn("workers", Worker)
    values(workers.run, print, "from afar")
    [proc] = hosts.status(timeout=PATIENCE_S).get().procs
    assert (proc.name, proc.state, [proc.pid]) == ("remote", "running", values(workers.pid))
    procs.stop().get()
    wait_for_output(real_backend, lambda out, _: out.endswith("\n"))
    assert capfd.readouterr().out.endswith(" remote 0] from afar\n")

"""Every job takes the TLS option."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from jobs.support import SSH, Probe
from monarch.actor import attach_to_workers, enable_transport, shutdown_context
from monarch.job import LocalJob, ProcessJob, SlurmJob, SSHJob, job_loads
from monarch.sim import Simulation

MAKERS = {
    "local": lambda **tls: LocalJob(["a"], **tls),
    "process": lambda **tls: ProcessJob({"a": 1}, **tls),
    "ssh": lambda **tls: SSHJob({"a": ["gpu1"]}, **tls),
    "slurm": lambda **tls: SlurmJob({"a": 1}, **tls),
}


@pytest.fixture(autouse=True)
def _fresh_transport(monkeypatch):
    for name in ("_transport", "_tls"):
        monkeypatch.setattr(f"monarch.actor._backend_choice.{name}", None)


def test_workers_get_tls_with_files_from_their_own_home(
    certificates, programs, folder, monkeypatch, real_backend
):
    programs.add("ssh", SSH.replace("MONARCH_TOKEN", f"MONARCH_TOKEN HOME={folder}/there"))
    for home in ("here", "there"):
        shutil.copytree(Path(certificates[0]["ca"]).parent, home)
    monkeypatch.setenv("HOME", str(folder / "here"))
    job = SSHJob({"a": ["gpu1"]}, ca="~/ca.pem", private_key="~/machine.pem")
    try:
        probe = job.state().a.spawn_procs().spawn("probe", Probe)
        assert probe.getenv.call_one("HOME").get() == str(folder / "there")
        shutdown_context().get()
        [worker] = json.loads(job.dumps())["allocation"]["gpu1"]
        assert f"--ca={folder}/there/ca.pem" in Path(f"/proc/{worker['pid']}/cmdline").read_text()
        with pytest.raises(ConnectionError, match="TLS"):
            attach_to_workers(workers=[worker["address"]]).initialized.get()
    finally:
        job.kill()


def test_a_local_job_gives_the_script_tls(certificates, real_backend):
    probe = LocalJob(**certificates[0]).state().hosts.spawn_procs().spawn("probe", Probe)
    assert probe.getenv.call_one("LOCAL_RANK").get() == "0"
    enable_transport("tcp", **certificates[0])
    with pytest.raises(RuntimeError, match="TLS files"):
        enable_transport("tcp", **certificates[1])


def test_slurms_workers_are_given_the_files(certificates, programs):
    programs.add("sbatch", 'cat > "$0.script"; echo 17')
    programs.add("srun")
    SlurmJob({"a": 1}, **certificates[0]).apply()
    subprocess.run(["sh", programs.folder / "sbatch.script"], check=True)
    ca, key = certificates[0].values()
    assert programs.argv("srun")[-2:] == [f"--ca={ca}", f"--private-key={key}"]


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_the_files_are_checked_saved_and_ignored_in_a_simulation(make, programs, folder):
    with pytest.raises(ValueError, match="also needs private_key"):
        make(ca="ca.pem")
    with pytest.raises(ValueError, match="also needs ca"):
        make(private_key="key.pem")
    assert make(ca="trust_all_connections").dumps() == make().dumps()
    assert "ca" not in json.loads(make().dumps())["spec"]  # as earlier releases read it

    job = job_loads(make(ca=Path("ca.pem"), private_key="~/key.pem").dumps())
    assert (job.ca, job.private_key) == (str(folder / "ca.pem"), "~/key.pem")
    with Simulation():
        assert job.state().a.size() == 1
    with pytest.raises(ValueError, match=r"ca\.pem' must be a PEM file"):
        job.state()
    assert programs.argv("ssh") is programs.argv("sbatch") is None

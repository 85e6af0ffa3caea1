"""A KubernetesJob whose pods run, with the controller on their network."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from jobs.support import python
from kubernetes import client

from kube.cluster import PATIENCE_S, until
from kube.image import IMAGE
from kube.support import Told, from_manual, hostnames, take_notice, template, tenants
from monarch.actor import SupervisionError, shutdown_context
from monarch.job import JobError
from monarch.job.kubernetes import ImageSpec, _mesh_pods
from monarch.runtime import ids
from monarch.spmd import SPMDActor

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("kubelet")]


def test_pods_serve_the_script_its_next_run_and_the_commands(namespace, certificates):
    def make():
        image = ImageSpec(IMAGE, shared_memory_size="96Mi")
        job = namespace.job(2, {"image_spec": image}, **certificates[0])
        worker = client.V1Container(
            name="main", image=IMAGE, env=[client.V1EnvVar(name="MONARCH_PORT", value="4000")]
        )
        spec = client.V1PodTemplateSpec(spec=client.V1PodSpec(containers=[worker]))
        job.add_mesh("extra", 1, pod_template=spec)
        return job

    state = make().state()
    pods = namespace.names("pods")
    actors = tenants(state.hosts)
    assert hostnames(tenants(state.extra)) + hostnames(actors) == pods
    shm = actors.slice(hosts=0).run.call_one(os.statvfs, "/dev/shm").get()
    assert shm.f_blocks * shm.f_frsize == 96 << 20
    master, _ = (
        state.hosts.spawn_procs().spawn("spmd", SPMDActor).get_host_port.call().get().values()[0]
    )
    assert master == namespace.get(f"pods/{pods[1]}")["status"]["podIP"]
    shutdown_context().get()

    assert hostnames(tenants(make().state().hosts)) == pods[1:]
    done = python("-m", "monarch", "exec", "--all", "uname", "-n")
    assert sorted(line.split()[-1] for line in done.stdout.splitlines()) == pods
    shutdown_context().get()
    python("-m", "monarch", "kill")
    namespace.wait_until_empty()


def test_pods_that_exist_are_attached_and_never_deleted(namespace):
    def add(name, rank):
        env = [{"name": "MONARCH_TOKEN", "value": os.environ["MONARCH_TOKEN"]}]
        command = ["python", "-m", "monarch", "worker", "--listen", "tcp://0.0.0.0:5000"]
        probe = {"tcpSocket": {"port": 5000}, "periodSeconds": 1}
        about = {"name": name, "labels": {"team": "ours", "rank": rank}}
        pod = template(command=command, env=env, readinessProbe=probe)
        namespace.create("pods", {"metadata": about, **pod})

    mesh = {"label_selector": "team=ours", "pod_rank_label": "rank", "port": 5000}
    add("b", "0")
    add("a", "1")
    job = namespace.job(2, mesh)
    assert hostnames(tenants(job.state().hosts)) == ["b", "a"]
    job.kill()
    gateway = f"tcp://{namespace.get('pods/a')['status']['podIP']}:5000"
    job = namespace.job(2, mesh, attach_to=gateway, out_of_cluster=None)
    hosts = job.state().hosts
    assert hostnames(tenants(hosts)) == ["b", "a"]
    assert set(map(ids.gateway_of, hosts._hosts)) == {gateway}
    job.kill()
    with pytest.raises(JobError, match=r"2 of 3 pods.*rank 2 has no pod.*team=ours and a rank"):
        namespace.job(3, mesh, timeout=0.5).state()
    namespace.ask("PATCH", "pods/a", {"metadata": {"labels": {"rank": "0"}}})
    with pytest.raises(JobError, match="pods a and b each have rank 0"):
        namespace.job(1, mesh).state()
    assert [pod["metadata"].get("deletionTimestamp") for pod in namespace.get("pods")["items"]] == [
        None
    ] * 2


HOG = "print('loading the weights', flush=True); weights = b'x' * (1 << 30)"


@pytest.mark.parametrize(
    ("container", "reason"),
    [
        (
            {"image": "localhost/absent:1", "imagePullPolicy": "Never"},
            "ErrImageNeverPull: .*absent",
        ),
        ({"image": "localhost:9/absent:1"}, "(ErrImagePull|ImagePullBackOff): .*absent"),
        ({"command": ["python", "-c", "import lost"]}, "exit code 1\n(.*\n)*.*named 'lost'"),
        ({"command": ["absent"]}, "StartError(.*\n)*.*absent.*not found"),
        (
            {"command": ["python", "-c", HOG], "resources": {"limits": {"memory": "64Mi"}}},
            "OOMKilled, exit code 137\nIts last output was:\n  loading the weights",
        ),
    ],
    ids=["no image", "no registry", "crash", "no program", "memory"],
)
def test_a_pod_that_cannot_start_gives_its_reason_and_leaves_nothing(
    namespace, monkeypatch, container, reason
):
    monkeypatch.setattr(_mesh_pods, "DOUBT_S", 0.0)
    job = namespace.job(1, {"pod_template": template(**container)})
    with pytest.raises(JobError, match=f"mesh hosts cannot start: pod hosts-.*-0 .*{reason}"):
        job.state()
    assert not job.active and namespace.names("statefulsets") == []


def test_a_worker_that_cannot_be_attached_leaves_nothing(namespace):
    script = "MONARCH_TOKEN=another exec python -m monarch worker --listen tcp://0.0.0.0:26600"
    job = namespace.job(1, {"pod_template": template(command=["sh", "-c", script])})
    with pytest.raises(ConnectionError, match="it has another token"):
        job.state()
    namespace.wait_until_empty()


def test_an_evicted_pod_has_time_to_save_and_then_comes_back(namespace, capfd):
    told = Told(capfd)
    job = namespace.job(2)
    actors = tenants(job.state().hosts, bootstrap=take_notice())
    names = hostnames(actors)
    actors.run.call(lambda: os.environ.update(STEP="7")).get()
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": names[1]}}
    namespace.create(f"pods/{names[1]}/eviction", eviction)
    until(lambda: actors.run.call(os.getenv, "NOTICE").get().values() == [None, "given"], "notice")
    told(f"pod {names[1]} of mesh hosts was evicted \\(EvictionByEvictionAPI")
    assert actors.run.call(os.getenv, "STEP").get().values() == ["7", "7"]  # as a checkpoint would
    with pytest.raises(SupervisionError):
        actors.slice(hosts=1).run.call_one(os._exit, 0).get()
    actors = actors.replace_failed().get(PATIENCE_S)
    assert actors.run.call(os.getenv, "STEP").get().values() == ["7", None]
    assert hostnames(actors) == names


def test_a_worker_that_crashes_is_reported_and_state_waits_for_it(namespace, capfd):
    told = Told(capfd)
    script = "python -m monarch worker --listen tcp://0.0.0.0:26600 & echo $! >/tmp/pid; wait $!"
    job = namespace.job(1, {"pod_template": template(command=["sh", "-c", script])})
    actors = tenants(job.state().hosts)

    def crash():
        print("the last words", flush=True)
        os.kill(int(Path("/tmp/pid").read_text()), signal.SIGKILL)
        time.sleep(60)

    with pytest.raises(SupervisionError):
        actors.run.call(crash).get(PATIENCE_S)
    told(r"pod hosts-.* is down, since its container main ended: Error, exit code 137\n")
    told(r"Its last output was:\n(.*\n)*  the last words")
    assert hostnames(tenants(job.state().hosts)) == namespace.names("pods")


CONTROLLER = """
import socket
from monarch.actor import Actor, endpoint
from monarch.job.kubernetes import ImageSpec, KubernetesJob

class Greeter(Actor):
    @endpoint
    def where(self):
        return socket.gethostname()

job = KubernetesJob({namespace!r})
job.add_mesh("hosts", 1, image_spec=ImageSpec({image!r}))
try:
    print("hello from", job.state().hosts.spawn_procs().spawn("a", Greeter).where.call_one().get())
finally:
    job.kill()
"""


def test_the_manuals_controller_runs_in_a_pod(namespace):
    pod = from_manual("Pod")
    script = CONTROLLER.format(namespace=namespace.name, image=IMAGE)
    pod["spec"]["containers"][0] |= {"image": IMAGE, "command": ["python", "-c", script]}
    namespace.create("pods", pod)
    ends = ("Succeeded", "Failed")
    until(lambda: namespace.get("pods/controller")["status"]["phase"] in ends, "the controller")
    assert re.search(r"hello from hosts-\w+-0\n$", namespace.get("pods/controller/log"))
    assert namespace.names("statefulsets") == []

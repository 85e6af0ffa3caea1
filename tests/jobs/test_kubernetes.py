"""A KubernetesJob with no cluster. tests/kube has a real one."""

import copy
import json
import os
import pickle
import socket
import sys
import time
from pathlib import Path

import pytest

from jobs.support import Probe
from jobs.test_damaged_cache import at, paths
from monarch.actor import SupervisionError
from monarch.job import JobError, job_loads
from monarch.job.kubernetes import ImageSpec, KubeConfig, KubernetesJob, _manifests
from monarch.job.kubernetes._pod import Outlook, Pod
from monarch.sim import Simulation

SAVED = json.loads((Path(__file__).parents[1] / "fixtures/kubernetes_job_v1.json").read_text())
IMAGE = ImageSpec("trainer:1")


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    for name in ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "KUBECONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", os.getcwd())
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it dialled"))


def job_of(*arguments, job=None, **options):
    job = KubernetesJob("research", **job or {})
    job.add_mesh(*arguments, **options)
    return job


def test_a_simulated_pod_comes_back_and_no_client_is_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    job = job_of("trainers", 2, image_spec=IMAGE, job={"kubeconfig": KubeConfig.from_path("none")})
    job.add_mesh("servers", 1)
    with Simulation() as sim:
        state = job.state()
        assert (state.trainers.sizes, state.servers.sizes) == ({"hosts": 2}, {"hosts": 1})
        probes = state.trainers.spawn_procs({"gpus": 2}, escalate=False).spawn("probes", Probe)

        def lose(mesh):
            probes.initialized.get()
            sim.kill(mesh)
            with pytest.raises(SupervisionError):
                probes.getenv.call("HOME").get()
            time.sleep(1)  # for the news of every rank
            return time.monotonic()

        for mesh, wait_s in [
            (probes.slice(hosts=0, gpus=1), 0),
            (state.trainers.slice(hosts=1), 10),
        ]:
            lost_s = lose(mesh)
            probes = probes.replace_failed().get()
            assert time.monotonic() - lost_s == pytest.approx(wait_s, abs=1)
            assert probes.getenv.call("LOCAL_RANK").get().values() == ["0", "1"] * 2
        lose(state.trainers)
        again = job.state().trainers.spawn_procs().spawn("again", Probe)
        assert again.getenv.call("LOCAL_RANK").get().values() == ["0", "0"]
        with pytest.raises(JobError, match="takes no more meshes"):
            job.add_mesh("late", 1)
        job.kill()
        with pytest.raises(SupervisionError):
            again.getenv.call("HOME").get()
    assert os.listdir() == []
    with pytest.raises(JobError, match="needs the package `kubernetes`"):
        job.state()


def containers(*its):
    return {"spec": {"containers": list(its)}}


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: KubernetesJob("a/b"), "cannot name a namespace"),
        (lambda: KubernetesJob("a", timeout=0), "timeout must be seconds above zero"),
        (lambda: KubernetesJob("a", kubeconfig="~/.kube/config"), r"KubeConfig.from_path\(\)"),
        (lambda: KubernetesJob("a", attach_to="4000"), "4000"),
        (lambda: KubernetesJob("a", attach_to="tcp://b:1", out_of_cluster=False), "wants none"),
        (lambda: KubernetesJob("a", ca="ca.pem"), "also needs private_key"),
        (lambda: KubernetesJob("a").state(), "call add_mesh"),
        (lambda: KubeConfig.from_path(""), "must not be empty"),
        (lambda: KubeConfig.from_config({}), "must be a kubernetes.client.Configuration"),
        (lambda: ImageSpec(""), "cannot name an image"),
        (lambda: ImageSpec("a", {"memory": "16 GB"}), "resource 'memory' must be an amount"),
        (lambda: ImageSpec("a", shared_memory_size=-1), "shared_memory_size must be an amount"),
        (lambda: job_of("my_mesh", 1), "lower-case letters and digits"),
        (lambda: job_of("a" * 64, 1), "up to 63"),
        (lambda: job_of("a", 0), "num_replicas must be at least 1"),
        (lambda: job_of("a", 1).add_mesh("a", 1), "already has a mesh"),
        (lambda: job_of("a", 1, label_selector=" "), "would choose every pod"),
        (lambda: job_of("a", 1, image_spec="trainer:1"), r"like ImageSpec\(image\)"),
        (lambda: job_of("a", 1, image_spec=IMAGE, pod_template={}), "not both"),
        (lambda: job_of("a", 1, "app=b", image_spec=IMAGE), "choose among pods that exist"),
        (lambda: job_of("a", 1, labels={"queue": "b"}), "need image_spec or pod_template"),
        (lambda: job_of("a", 1, image_spec=IMAGE, labels={"b": 1}), "'b' in labels must be a str"),
        (lambda: job_of("a", 1, pod_template={"containers": []}), "it lacks 'spec'"),
        (lambda: job_of("a", 1, pod_template=containers()), "pod_template must be like"),
        (
            lambda: job_of(
                "a", 1, pod_template=containers({"name": "b", "env": [{"name": "MONARCH_TOKEN"}]})
            ),
            "in a Secret",
        ),
        (lambda: job_of("a", 1).apply("train.py"), "runs no client_script"),
    ],
)
def test_bad_arguments_are_explained(make, complaint):
    with pytest.raises((TypeError, ValueError, JobError), match=complaint):
        make()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "there is no kubeconfig"),
        ("", "cannot use the kubeconfig .* empty"),
        ("users:\n- token: [hunter2\n", "is not valid YAML, at line 3$"),
        ("clusters: []", "cannot use the kubeconfig .*current-context"),
    ],
)
def test_a_bad_kubeconfig_is_named(text, complaint):
    if text is not None:
        Path("config").write_text(text)
    with pytest.raises(JobError, match=complaint):
        job_of("a", 1, job={"kubeconfig": KubeConfig.from_path("config")}).state()


def test_outside_a_pod_no_kubeconfig_is_read_unasked(monkeypatch):
    Path(".kube").mkdir()
    Path(".kube/config").write_text("not: [YAML")
    monkeypatch.setenv("KUBECONFIG", ".kube/config")
    with pytest.raises(JobError, match=r"does not run in a pod .* pass kubeconfig="):
        job_of("a", 1).state()


def test_credentials_are_never_saved():
    from kubernetes.client import Configuration

    configuration = Configuration("https://cluster.invalid", api_key={"BearerToken": "hunter2"})
    job = job_of("a", 1, job={"kubeconfig": KubeConfig.from_config(configuration)})
    assert b"hunter2" not in job.dumps() + pickle.dumps(job) + repr(job).encode()
    assert job_loads(job.dumps()).kubeconfig == job.kubeconfig


def test_what_a_template_says_is_kept():
    worker = {
        "name": "worker",
        "command": ["serve"],
        "env": None,
        "readinessProbe": {"exec": {"command": ["true"]}},
        "volumeMounts": [{"name": "mine", "mountPath": "/dev/shm/"}],
    }
    given = containers({"name": "sidecar"}, worker)
    given["spec"]["terminationGracePeriodSeconds"] = 900
    before = copy.deepcopy(given)
    spec = job_of("a", 1, pod_template=given).meshes["a"]
    pod = _manifests.stateful_set("a", "a-1", spec, has_tls=False)["spec"]["template"]["spec"]
    sidecar, made = pod["containers"]
    assert (given, sidecar) == (before, {"name": "sidecar"})
    assert [variable["name"] for variable in made.pop("env")] == ["MONARCH_PORT", "MONARCH_TOKEN"]
    assert all(made[key] == worker[key] for key in worker.keys() - {"env"})
    assert pod["terminationGracePeriodSeconds"] == 900 and "volumes" not in pod


def pod_with(**status):
    about = {"name": "a-0", "uid": "1"}
    return Pod({"metadata": about, **containers({"name": "worker"}), "status": status})


def waits(reason, message):
    state = {"waiting": {"reason": reason, "message": message}}
    return {"containerStatuses": [{"name": "worker", "state": state}]}


@pytest.mark.parametrize(
    ("status", "outlook", "text"),
    [
        ({}, Outlook.ON_ITS_WAY, "is Pending"),
        (waits("ErrImagePull", "trainer:1: not found"), Outlook.HOPELESS, "trainer:1: not found"),
        (waits("ErrImagePull", "pull QPS exceeded"), Outlook.DOUBTFUL, "pull QPS exceeded"),
        (
            {"phase": "Failed", "reason": "Evicted", "message": "The node was low on memory."},
            Outlook.WAITING,
            "(Evicted: The node was low on memory.)",
        ),
        (
            {
                "initContainerStatuses": [
                    {"name": "data", "lastState": {"terminated": {"exitCode": 2}}}
                ]
            },
            Outlook.HOPELESS,
            "its container data ended: Error, exit code 2",
        ),
    ],
)
def test_statuses_that_the_test_cluster_cannot_cause(status, outlook, text):
    holdup = pod_with(**status).holdup()
    assert holdup.outlook is outlook and text in holdup.text


def test_a_pod_is_reached_over_ipv4_if_it_can_be():
    both = pod_with(podIP="fd00::2", podIPs=[{"ip": "fd00::2"}, {"ip": "10.0.0.2"}])
    assert both.address(7) == "tcp://10.0.0.2:7"
    assert pod_with(podIP="fd00::2").address(7) == "tcp://[fd00::2]:7"


def test_version_1_is_read_and_written():
    job = job_loads(json.dumps(SAVED))
    assert (type(job), job.active) == (KubernetesJob, True)
    assert json.loads(job.dumps()) == SAVED


def test_a_damaged_job_is_refused_or_still_whole():
    for path in paths(SAVED):
        for wrong in (None, [], {"a": {}}, -1.5, ""):
            fields = copy.deepcopy(SAVED)
            at(fields, path[:-1])[path[-1]] = wrong
            try:
                job = job_loads(json.dumps(fields))
            except JobError:
                continue
            assert "stateful_sets" not in path
            assert job.active and job._describe() and job.dumps()

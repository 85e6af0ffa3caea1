"""What a KubernetesJob does before any pod runs, against a real API server and controllers."""

import base64
import json
import os
from pathlib import Path

import pytest
from jobs.support import CACHE, python
from kubernetes import client

from kube.cluster import NODE_IP, until
from kube.image import IMAGE
from kube.support import from_manual, template
from monarch.job import JobError, job_load
from monarch.job._cache import Cache
from monarch.job.kubernetes import ImageSpec, KubeConfig, _api, _config
from monarch.job.kubernetes._watch import PodWatch

pytestmark = pytest.mark.cluster

UNSCHEDULABLE = {"image_spec": ImageSpec(IMAGE, {"nvidia.com/gpu": 8}, shared_memory_size="1Gi")}


def queued(namespace, **options):
    """A job that is cached, and whose pod waits for a node."""
    job = namespace.job(1, UNSCHEDULABLE, **options)
    job.apply()
    job.dump(Cache().path)
    return job


def test_a_job_makes_a_stateful_set_that_owns_its_secret_and_deletes_only_those(namespace):
    other = namespace.job(1, UNSCHEDULABLE)
    other.apply()
    [others] = namespace.names("statefulsets")
    job = namespace.job()
    mesh = "a" * 63
    job.add_mesh(mesh, 2, **UNSCHEDULABLE, labels={"queue": "fast"}, annotations={"by": "me"})
    job.apply()
    [name] = set(namespace.names("statefulsets")) - {others}
    until(lambda: len(namespace.names("pods")) == 3, "the pods")
    about = namespace.get(f"statefulsets/{name}")["metadata"]
    assert (about["labels"]["queue"], about["annotations"]) == ("fast", {"by": "me"})
    secret, token = namespace.get(f"secrets/{name}"), os.environ["MONARCH_TOKEN"]
    assert base64.b64decode(secret["data"]["token"]).decode() == token
    assert [owner["uid"] for owner in secret["metadata"]["ownerReferences"]] == [about["uid"]]
    pod = namespace.get(f"pods/{name}-1")
    assert token not in json.dumps([pod, namespace.get("statefulsets")]) + job.dumps().decode()
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    job.kill()
    until(lambda: namespace.names("pods") == [f"{others}-0"], "the job's pods to go")
    until(lambda: namespace.names("secrets") == [others], "the job's Secret to go")
    assert namespace.names("statefulsets") == [others]


def test_a_stateful_set_that_has_taken_the_name_of_ours_is_left_alone(namespace):
    job = queued(namespace)
    [name] = namespace.names("statefulsets")
    spec = namespace.get(f"statefulsets/{name}")["spec"]
    namespace.ask("DELETE", f"statefulsets/{name}")
    namespace.create("statefulsets", {"metadata": {"name": name}, "spec": spec})
    assert not job.can_run(namespace.job(1, UNSCHEDULABLE))
    job.kill()
    assert namespace.names("statefulsets") == [name]


def test_a_pod_that_cannot_be_scheduled_is_told_of_and_then_times_out(namespace, capfd):
    job = namespace.job(2, UNSCHEDULABLE, timeout=3)
    reason = r"cannot be scheduled yet \(Unschedulable: .*(Insufficient nvidia.com/gpu|no nodes)"
    with pytest.raises(JobError, match=f"0 of 2 pods ready after 3 s.*pod hosts-.*-0 {reason}"):
        job.state()
    assert "mesh hosts waits, with 0 of 2 pods ready: pod hosts-" in capfd.readouterr().err
    assert not job.active and not CACHE.exists()
    namespace.wait_until_empty()


def test_a_pod_that_cannot_be_made_is_explained_by_its_event(namespace):
    job = namespace.job(1, {"pod_template": template({"serviceAccountName": "nobody"})}, timeout=2)
    with pytest.raises(JobError, match=r'has no pod \(FailedCreate: .*"nobody" not found'):
        job.state()
    namespace.wait_until_empty()


def test_a_stateful_set_that_is_deleted_ends_the_wait(namespace):
    job = queued(namespace)
    until(lambda: namespace.names("pods"), "the pod")
    namespace.ask("DELETE", "statefulsets")
    with pytest.raises(
        JobError, match=r"mesh hosts has ended: its StatefulSet .* has been deleted"
    ):
        job.state()


def test_a_refused_mesh_takes_the_others_with_it(namespace):
    job = namespace.job(1, UNSCHEDULABLE)
    job.add_mesh("second", 1, pod_template=template(imagePullPolcy="Never"))
    with pytest.raises(JobError, match=r"refused to create statefulsets.*unknown field.*Polcy"):
        job.state()
    namespace.wait_until_empty()


def test_missing_permissions_are_named_before_anything_is_made(namespace):
    rules = from_manual("Role")["rules"]
    rules[1]["verbs"].remove("delete")
    namespace.ask("PATCH", "roles/monarch", {"rules": [rules[1], rules[2]]})
    namespace.wait_until_allowed("list", "pods", False)
    verbs = "list pods, watch pods, delete statefulsets, get pods/portforward in namespace test-"
    with pytest.raises(JobError, match=f"you lack permission to {verbs}"):
        namespace.job(1, out_of_cluster=True).state()
    assert namespace.names("statefulsets") == namespace.names("secrets") == []


def test_a_permission_that_is_taken_away_is_named_and_the_job_is_remembered(namespace):
    queued(namespace)
    namespace.ask("PATCH", "roles/monarch", {"rules": []})
    namespace.wait_until_allowed("delete", "statefulsets", False)
    with pytest.raises(JobError, match="refused to delete statefulsets in namespace test-"):
        job_load().kill()
    assert CACHE.exists()
    namespace.ask("PATCH", "roles/monarch", {"rules": from_manual("Role")["rules"]})
    namespace.wait_until_allowed("delete", "statefulsets", True)


@pytest.mark.parametrize(
    ("token", "port", "problem"),
    [("stale", 443, "does not accept your credentials"), ("any", 9, "cannot reach Kubernetes at")],
)
def test_a_cluster_that_cannot_be_used_says_so(namespace, token, port, problem):
    path = namespace.cluster.kubeconfig("bad", token, f"https://{NODE_IP}:{port}")
    with pytest.raises(JobError, match=problem):
        namespace.job(1, kubeconfig=KubeConfig.from_path(path)).state()


def test_kill_finds_the_job_after_the_context_is_switched(namespace):
    path = Path(namespace.kubeconfig.path)
    queued(namespace)
    config = json.loads(path.read_text())
    config["clusters"].append({"name": "other", "cluster": {"server": f"https://{NODE_IP}:9"}})
    config["contexts"].append({"name": "other", "context": {"cluster": "other"}})
    path.write_text(json.dumps(config | {"current-context": "other"}))
    assert not job_load().can_run(namespace.job(1, UNSCHEDULABLE))
    assert "killed Kubernetes job hosts-" in python("-m", "monarch", "kill").stdout
    namespace.wait_until_empty()


def test_credentials_that_were_not_saved_come_from_the_next_run(namespace):
    configuration = _config.load(namespace.kubeconfig, None)
    assert isinstance(configuration, client.Configuration)
    queued(namespace, kubeconfig=KubeConfig.from_config(configuration))
    assert namespace.token not in CACHE.read_text()
    with pytest.raises(JobError, match=r"from_config\(\), and are never saved"):
        job_load().kill()
    cached = job_load()
    assert cached.can_run(
        namespace.job(1, UNSCHEDULABLE, kubeconfig=KubeConfig.from_config(configuration))
    )
    cached.kill()
    namespace.wait_until_empty()


def test_a_watch_pages_its_list_and_outlasts_its_own_end_and_expired_versions(
    namespace, monkeypatch
):
    monkeypatch.setattr(_api, "PAGE_ITEMS", 2)
    monkeypatch.setattr(_api, "WATCH_S", 1)
    requests, refusals = [], []

    class Delayed(_api.Api):
        """Its second page and its second watch come too late."""

        def _request(self, verb, *arguments, **options):
            requests.append(verb)
            if requests.count(verb) == 2:
                namespace.cluster.expire_versions()
            return super()._request(verb, *arguments, **options)

        def _refusal(self, verb, resource, status, why):
            refusals.append((verb, status))
            return super()._refusal(verb, resource, status, why)

    for number in range(5):
        about = {"name": f"pod{number}", "labels": {"kind": "watched"}}
        namespace.create("pods", {"metadata": about, **template({"schedulerName": "none"})})
    api = Delayed(_config.load(namespace.kubeconfig, None), namespace.name)
    pods = PodWatch(api, "kind=watched", lambda pod: None)
    pods.start()
    try:
        assert (len(pods.pods), requests.count("list"), refusals) == (5, 5, [("list", 410)])
        until(lambda: requests.count("watch") > 2, "a third watch")
        namespace.ask("DELETE", "pods/pod0")
        until(lambda: len(pods.pods) == 4, "the news of the deletion")
        assert (refusals, pods.problem) == ([("list", 410), ("watch", 410)], None)
    finally:
        pods.close()

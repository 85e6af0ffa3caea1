"""A namespace for one test, and the manifests of the manual."""

import os
import re
import signal
import socket
from pathlib import Path

import yaml

from kube.cluster import PATIENCE_S, until
from kube.image import IMAGE
from monarch.actor import Actor, endpoint
from monarch.job.kubernetes import ImageSpec, KubeConfig, KubernetesJob

ROOT = Path(__file__).parents[2]
_GROUPS = {"statefulsets": "apps", "roles": "rbac.authorization.k8s.io"}
_GROUPS["rolebindings"] = _GROUPS["roles"]


def from_manual(kind):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)
    return next(it for block in blocks for it in yaml.safe_load_all(block) if it["kind"] == kind)


def template(pod=None, **container):
    return {"spec": {"containers": [{"name": "main", "image": IMAGE, **container}], **(pod or {})}}


class Namespace:
    """Its jobs have the Role that the manual gives, and nothing more."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self._jobs = []
        cluster.ask("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        for kind in ("ServiceAccount", "Role", "RoleBinding"):
            self.create(f"{kind.lower()}s", from_manual(kind))
        self.token = self.create("serviceaccounts/monarch/token", {"spec": {}})["status"]["token"]
        self.kubeconfig = KubeConfig.from_path(cluster.kubeconfig(name, self.token))
        until(lambda: self.get("serviceaccounts/default"), "the default service account")
        self.wait_until_allowed("list", "pods", True)

    def job(self, size=None, mesh=None, **options):
        """With a mesh "hosts", if it is given a size."""
        defaults = {"timeout": PATIENCE_S, "kubeconfig": self.kubeconfig, "out_of_cluster": False}
        self._jobs.append(job := KubernetesJob(self.name, **defaults | options))
        if size is not None:
            job.add_mesh(
                "hosts", size, **{"image_spec": ImageSpec(IMAGE)} if mesh is None else mesh
            )
        return job

    def create(self, resource, body):
        return self.ask("POST", resource, body)

    def get(self, resource):
        return self.ask("GET", resource, absent_ok=True)

    def names(self, resource):
        return sorted(item["metadata"]["name"] for item in self.get(resource)["items"])

    def ask(self, method, resource, body=None, **options):
        group = _GROUPS.get(resource.partition("/")[0])
        root = f"/apis/{group}/v1" if group else "/api/v1"
        return self.cluster.ask(
            method, f"{root}/namespaces/{self.name}/{resource}", body, **options
        )

    def wait_until_allowed(self, verb, resource, allowed):
        """The API server takes a moment to heed a Role."""
        wanted = {"namespace": self.name, "verb": verb, "resource": resource}
        wanted["group"] = _GROUPS.get(resource, "")
        spec = {"user": f"system:serviceaccount:{self.name}:monarch", "resourceAttributes": wanted}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        until(
            lambda: self.cluster.ask("POST", path, {"spec": spec})["status"]["allowed"] == allowed,
            "the Role",
        )

    def wait_until_empty(self):
        kinds = ("statefulsets", "secrets", "pods")
        until(lambda: not any(map(self.names, kinds)), f"namespace {self.name} to be empty")

    def clear(self):
        try:
            for job in self._jobs:
                job.kill()
        finally:
            self.ask("DELETE", "statefulsets")
            self.ask("DELETE", "pods", {"gracePeriodSeconds": 1})


class Told:
    """All of stderr so far."""

    def __init__(self, capfd):
        self._capfd, self.text = capfd, ""

    def __call__(self, pattern):
        def found():
            self.text += self._capfd.readouterr().err
            return re.search(pattern, self.text)

        until(found, f"{pattern!r} on stderr")


def make_actor():
    """It travels by value, since the pods do not have the tests."""

    class Tenant(Actor):
        @endpoint
        def run(self, function, *args):
            return function(*args)

    return Tenant


def tenants(hosts, **options):
    return hosts.spawn_procs(escalate=False, **options).spawn("tenants", make_actor())


def hostnames(actors):
    return actors.run.call(socket.gethostname).get(PATIENCE_S).values()


def take_notice():
    """A bootstrap, after which SIGTERM only sets NOTICE. It too travels by value."""
    return lambda: signal.signal(signal.SIGTERM, lambda *_: os.environ.update(NOTICE="given"))

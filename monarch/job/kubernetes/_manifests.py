"""The StatefulSet and the Secret of a mesh. Whatever a pod template says itself is kept."""

import base64
import copy
from collections.abc import Mapping
from typing import Final

from monarch._job_keeper import tls_options
from monarch.job.kubernetes._api import Json
from monarch.job.kubernetes._mesh_spec import (
    PORT_VARIABLE,
    SHARED_MEMORY,
    TOKEN_VARIABLE,
    MeshSpec,
    env_of,
    worker_container,
)

TOKEN_KEY: Final = "token"
TLS_KEYS: Final = ("ca", "private_key")

_INSTANCE_LABEL: Final = "app.kubernetes.io/instance"
_TLS_FOLDER: Final = "/etc/monarch/tls"
_GRACE_S: Final = 120
# Kubernetes adds 11 characters to a StatefulSet's name, for a label that may have 63.
_MESH_CHARS_MAX: Final = 40


def name_for(mesh: str, unique: str) -> str:
    """Of both objects. Being new, it is nobody else's, and no pod of an earlier job has it."""
    return f"{mesh[:_MESH_CHARS_MAX]}-{unique}"


def selector(mesh: str, stateful_set: str | None) -> str:
    return ",".join(f"{key}={value}" for key, value in _labels(mesh, stateful_set).items())


def stateful_set(mesh: str, name: str, spec: MeshSpec, has_tls: bool) -> Json:
    assert spec.pod_template is not None
    labels, template = _labels(mesh, name), copy.deepcopy(spec.pod_template)
    template.setdefault("metadata", {}).setdefault("labels", {}).update(labels)
    _add_worker(template["spec"], name, spec.port, has_tls)
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": name, "labels": labels | spec.labels, "annotations": spec.annotations},
        "spec": {
            "replicas": spec.num_replicas,
            "serviceName": name,
            "selector": {"matchLabels": labels},
            "podManagementPolicy": "Parallel",
            "template": template,
        },
    }


def secret(owner: Json, contents: Mapping[str, bytes]) -> Json:
    about = owner["metadata"]
    reference = {"apiVersion": "apps/v1", "kind": "StatefulSet"}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {
            "name": about["name"],
            "labels": owner["spec"]["selector"]["matchLabels"],
            "ownerReferences": [reference | {"name": about["name"], "uid": about["uid"]}],
        },
        "immutable": True,
        "data": {key: base64.b64encode(data).decode() for key, data in contents.items()},
    }


def _labels(mesh: str, stateful_set: str | None) -> dict[str, str]:
    labels = {"app.kubernetes.io/name": "monarch-worker", "monarch.pytorch.org/mesh-name": mesh}
    return labels | {_INSTANCE_LABEL: stateful_set} if stateful_set else labels


def _add_worker(pod: Json, secret: str, port: int, has_tls: bool) -> None:
    worker = worker_container(pod)

    def mount(name: str, path: str, source: Json) -> None:
        mounts = worker.setdefault("volumeMounts", [])
        if path not in (each["mountPath"].rstrip("/") for each in mounts):
            mounts.append({"name": name, "mountPath": path})
            pod.setdefault("volumes", []).append({"name": name, **source})

    env = worker.setdefault("env", [])
    if PORT_VARIABLE not in env_of(worker):
        env.append({"name": PORT_VARIABLE, "value": str(port)})
    port = port_of(worker, port)
    token = {"secretKeyRef": {"name": secret, "key": TOKEN_KEY}}
    env.append({"name": TOKEN_VARIABLE, "valueFrom": token})
    command = ["python", "-P", "-m", "monarch", "worker", "--listen", f"tcp://0.0.0.0:{port}"]
    if has_tls:
        command += tls_options(**{key: f"{_TLS_FOLDER}/{key}" for key in TLS_KEYS})
        items = [{"key": key, "path": key} for key in TLS_KEYS]
        mount("monarch-tls", _TLS_FOLDER, {"secret": {"secretName": secret, "items": items}})
    if "command" not in worker:
        # With the image's entry point left out, a template's own `args` are for the worker.
        worker["command"] = command
    mount("monarch-shm", SHARED_MEMORY, {"emptyDir": {"medium": "Memory"}})
    probe = {"tcpSocket": {"port": port}, "periodSeconds": 1, "timeoutSeconds": 5}
    worker.setdefault("readinessProbe", probe)
    # So that its last output is in the pod's status, which is heard even as the pod is deleted.
    worker.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    pod.setdefault("terminationGracePeriodSeconds", _GRACE_S)


def port_of(container: Json, default: int) -> int:
    text = str(env_of(container).get(PORT_VARIABLE))
    return int(text) if text.isdecimal() and 0 < int(text) < 2**16 else default

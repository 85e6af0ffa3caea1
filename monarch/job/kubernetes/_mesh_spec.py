"""What `add_mesh` is given, checked and turned into plain data."""

import dataclasses
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any, Final

from monarch._public import public
from monarch.job._worker_job import checked_number, checked_text
from monarch.job.kubernetes._api import Json
from monarch.job.kubernetes._config import library

RANK_LABEL: Final = "apps.kubernetes.io/pod-index"
PORT_VARIABLE: Final = "MONARCH_PORT"
TOKEN_VARIABLE: Final = "MONARCH_TOKEN"
WORKER: Final = "worker"  # the container's name
SHARED_MEMORY: Final = "/dev/shm"

_QUANTITY: Final = re.compile(r"(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?")


@public("monarch.job.kubernetes")
@dataclasses.dataclass(frozen=True)
class ImageSpec:
    """The pods of a mesh, for when an image and its resources are all there is to say.

    Attributes:
        image: An image whose `python` has Monarch.
        resources: Each pod's requests and limits, such as `{"nvidia.com/gpu": 8, "memory": "1Ti"}`.
        enable_fuse: Accepted for compatibility. It warns, since mounts are not offered.
        shared_memory_size: The most that `/dev/shm` may hold, such as "64Gi". By default only the
            pod's own memory limits it.
    """

    image: str
    resources: Mapping[str, str | float] | None = None
    enable_fuse: bool = False
    shared_memory_size: str | int | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\S+", checked_text("image", self.image)):
            raise ValueError(f"{self.image!r} cannot name an image")
        if not isinstance(self.resources, Mapping | None):
            raise TypeError(f"resources maps names to amounts: {self.resources!r}")
        self._template()
        if self.enable_fuse:
            warnings.warn(
                "this Monarch offers no mounts, so enable_fuse does nothing", stacklevel=3
            )

    def _template(self) -> Json:
        amounts = {
            checked_text("a resource's name", name): _quantity(f"resource {name!r}", amount)
            for name, amount in (self.resources or {}).items()
        }
        memory = {"medium": "Memory"}
        if self.shared_memory_size is not None:
            memory["sizeLimit"] = _quantity("shared_memory_size", self.shared_memory_size)
        worker = {
            "name": WORKER,
            "image": self.image,
            "resources": {"requests": amounts, "limits": amounts},
            "volumeMounts": [{"name": "monarch-shm", "mountPath": SHARED_MEMORY}],
        }
        volumes = [{"name": "monarch-shm", "emptyDir": memory}]
        return {"spec": {"containers": [worker], "volumes": volumes}}


@dataclasses.dataclass
class MeshSpec:
    num_replicas: int
    label_selector: str | None
    pod_rank_label: str
    port: int
    pod_template: Json | None  # None for pods that someone else made
    labels: dict[str, str]
    annotations: dict[str, str]

    def __post_init__(self) -> None:
        checked_number("num_replicas", self.num_replicas, least=1)
        checked_number("port", self.port, least=1, most=65535)
        checked_text("pod_rank_label", self.pod_rank_label)
        self.labels = _texts("labels", self.labels)
        self.annotations = _texts("annotations", self.annotations)
        selector = self.label_selector
        if selector is not None and not checked_text("label_selector", selector).strip():
            raise ValueError("label_selector is empty, and so would choose every pod")
        if self.pod_template is not None:
            self.pod_template = _checked_template(self.pod_template)
            if self.label_selector is not None or self.pod_rank_label != RANK_LABEL:
                raise ValueError(
                    "label_selector and pod_rank_label choose among pods that exist, so they go"
                    " with neither image_spec nor pod_template"
                )
        elif self.labels or self.annotations:
            raise ValueError(
                "labels and annotations are for a StatefulSet that the job makes, so they need"
                " image_spec or pod_template"
            )


def checked_mesh_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9]{0,62}", checked_text("a mesh's name", name)):
        raise ValueError(
            f"{name!r} cannot name a mesh on Kubernetes: use up to 63 lower-case letters and"
            " digits, with a letter first"
        )
    return name


def worker_container(pod_spec: Json) -> Json:
    """The one that is told its port, or else the one named "worker", or else the first."""
    containers: list[Json] = pod_spec["containers"]
    return min(containers, key=lambda it: (PORT_VARIABLE not in env_of(it), it["name"] != WORKER))


def env_of(container: Json) -> dict[str, str | None]:
    """None for a value that comes from elsewhere."""
    return {each["name"]: each.get("value") for each in container.get("env") or ()}


def _checked_template(given: Any) -> Json:
    """As JSON, and a copy."""
    if type(given).__name__ == "V1PodTemplateSpec":
        client = library().client
        given = client.ApiClient(client.Configuration()).sanitize_for_serialization(given)
    if not isinstance(given, dict):
        raise TypeError(
            "pod_template must be a V1PodTemplateSpec, or a dict as in a manifest, not a"
            f" {type(given).__name__}"
        )
    try:
        template: Json = _without_nulls(json.loads(json.dumps(given)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"a pod_template that is a dict must be plain JSON: {error}") from None
    try:
        env = env_of(worker := worker_container(template["spec"]))
        for mount in worker.get("volumeMounts", []):
            checked_text("a mountPath", mount["mountPath"])
        _texts("labels", template.get("metadata", {}).get("labels", {}))
        for volume in template["spec"].get("volumes", []):
            checked_text("a volume's name", volume["name"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"pod_template must be like {{'spec': {{'containers': [{{'name': ...}}]}}}}: {why}"
        ) from None
    if TOKEN_VARIABLE in env:
        raise ValueError(
            f"pod_template sets {TOKEN_VARIABLE}. Leave it out: the job gives the pods your own"
            " token, in a Secret"
        )
    return template


def _without_nulls(value: Any) -> Any:
    """YAML makes one of a key with nothing after it, which Kubernetes takes as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _quantity(what: str, amount: object) -> str:
    if not isinstance(amount, str | int | float) or not _QUANTITY.fullmatch(str(amount)):
        raise ValueError(f'{what} must be an amount such as 8, "500m" or "16Gi", not {amount!r}')
    return str(amount)


def _texts(what: str, given: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} maps names to strings: {given!r}")
    return {
        checked_text(f"a name in {what}", name): checked_text(f"{name!r} in {what}", value)
        for name, value in given.items()
    }

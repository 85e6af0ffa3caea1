"""Workers in the pods of a Kubernetes cluster."""

import atexit
import contextlib
import dataclasses
import math
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Final, Self, TypedDict

from monarch._public import public
from monarch.actor import Future, HostMesh, _backend_choice, attach_to_workers
from monarch.job import _record
from monarch.job._cache import DEFAULT_JOB_PATH, StrPath
from monarch.job._errors import JobError, say
from monarch.job._job import JobState, JobTrait
from monarch.job._worker_job import (
    WorkerJob,
    checked_text,
    checked_tls,
    refuse_client_script,
    tls_here,
)
from monarch.job.kubernetes import _config, _manifests
from monarch.job.kubernetes._api import Api, Json, Refusal
from monarch.job.kubernetes._config import KubeConfig
from monarch.job.kubernetes._mesh_pods import MeshPods, NeverReady, stateful_set_damage
from monarch.job.kubernetes._mesh_spec import RANK_LABEL, ImageSpec, MeshSpec, checked_mesh_name
from monarch.job.kubernetes._tunnel import Tunnel
from monarch.runtime.proc.owning import AttachedHosts
from monarch.runtime.util import without_loop

_TO_ATTACH: Final = [("list", "pods"), ("watch", "pods")]
_TO_MAKE: Final = [
    *((verb, "statefulsets") for verb in ("create", "get", "delete")),
    ("create", "secrets"),
]
_TO_FORWARD: Final = [("get", "pods/portforward")]
_LAST_NEWS_S: Final = 5.0
_SIMULATED_RETURN_S: Final = 10.0


class _Allocation(TypedDict):
    context: str | None  # kept, since the kubeconfig's current one may be switched
    stateful_sets: dict[str, Json]  # the name and the uid of each that was made, by mesh
    has_started: bool  # it has been attached once, so it is never again deleted unasked


@dataclasses.dataclass
class _Contact:
    """What this process has open."""

    api: Api
    meshes: dict[str, MeshPods] = dataclasses.field(default_factory=dict)
    tunnel: Tunnel | None = None


@public("monarch.job.kubernetes")
@dataclasses.dataclass(eq=False)
class KubernetesJob(WorkerJob):
    """A job that gets its hosts from Kubernetes, with a worker in each pod. It needs no operator.

    Describe the pods with `add_mesh`, and then call `state()`. A pod that is lost comes back, and
    `replace_failed` waits for it, so there is no need for spares.

    Args:
        namespace: The namespace of the pods.
        timeout: The seconds to wait for each mesh's pods, and for one that must come back. None is
            no limit.
        kubeconfig: The way to the cluster; by default, that of the pod that the script runs in.
        attach_to: The address of a gateway that you have opened yourself, as with
            `kubectl port-forward`.
        out_of_cluster: Whether the pods and this machine cannot connect to each other, so that a
            port is forwarded through the API server. By default, whether `kubeconfig` is given.
        ca: For TLS, a PEM file with the certificate of the authority. Pods that the job makes get a
            copy, in their Secret.
        private_key: For TLS, a PEM file with a key and then its certificate, likewise.
    """

    namespace: str
    timeout: float | None = None
    kubeconfig: KubeConfig | None = None
    attach_to: str | None = None
    _: dataclasses.KW_ONLY
    out_of_cluster: bool | None = None
    ca: str | None = None
    private_key: str | None = None
    meshes: dict[str, MeshSpec] = dataclasses.field(default_factory=dict, init=False, repr=False)

    _NOT_COMPARED = ("timeout", "attach_to", "out_of_cluster")
    _contact = None  # type: _Contact | None

    def __post_init__(self) -> None:
        name = checked_text("namespace", self.namespace)
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
            raise ValueError(
                f"{name!r} cannot name a namespace: those have lower-case letters, digits and '-'"
            )
        timeout = self.timeout
        if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < math.inf):
            raise ValueError(f"timeout must be seconds above zero, or None, not {timeout!r}")
        if not isinstance(self.kubeconfig, KubeConfig | None):
            raise TypeError(
                "kubeconfig must come from KubeConfig.from_path() or .from_config(), and not be a"
                f" {type(self.kubeconfig).__name__}"
            )
        if not isinstance(self.out_of_cluster, bool | None):
            raise TypeError(f"out_of_cluster must be True or False, not {self.out_of_cluster!r}")
        if self.attach_to is not None:
            _backend_choice.dialled_address(checked_text("attach_to", self.attach_to))
            if self.out_of_cluster is False:
                raise ValueError("attach_to names a gateway, and out_of_cluster=False wants none")
        self.ca, self.private_key = checked_tls(self.ca, self.private_key)

    def add_mesh(
        self,
        name: str,
        num_replicas: int,
        label_selector: str | None = None,
        pod_rank_label: str = RANK_LABEL,
        image_spec: ImageSpec | None = None,
        port: int = 26600,
        pod_template: Any = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
    ) -> None:
        """Adds a mesh of pods to this job.

        With `image_spec` or `pod_template`, the job makes the pods, and deletes them when it is
        killed. With neither, it attaches to pods that run a worker already, and never deletes them.

        Args:
            name: Its name in the job's state: up to 63 lower-case letters and digits, with a letter
                first.
            num_replicas: The number of pods, each of which is a host.
            label_selector: For existing pods, which ones; by default,
                "app.kubernetes.io/name=monarch-worker,monarch.pytorch.org/mesh-name=NAME".
            pod_rank_label: For existing pods, the label that holds each one's rank.
            image_spec: The image and the resources of each pod.
            port: The port of each worker, unless its container sets `MONARCH_PORT`.
            pod_template: A `V1PodTemplateSpec`, or a dict as in a manifest. The job adds what it
                lacks, such as the command.
            labels: Labels for the StatefulSet, such as Kueue's.
            annotations: Annotations for the StatefulSet.

        Raises:
            ValueError: The name is invalid or taken, or the arguments do not go together.
            JobError: The job is active.
        """
        if self.active:
            raise JobError(
                "this job is active, so it takes no more meshes: add them before state()"
            )
        if checked_mesh_name(name) in self.meshes:
            raise ValueError(f"this job already has a mesh named {name!r}")
        if image_spec is not None:
            if pod_template is not None:
                raise ValueError("give image_spec or pod_template, and not both")
            if not isinstance(image_spec, ImageSpec):
                raise TypeError(f"image_spec must be like ImageSpec(image), not {image_spec!r}")
            pod_template = image_spec._template()
        self.meshes[name] = MeshSpec(
            num_replicas,
            label_selector,
            pod_rank_label,
            port,
            pod_template,
            {} if labels is None else labels,  # type: ignore[arg-type]
            {} if annotations is None else annotations,  # type: ignore[arg-type]
        )

    def state(self, cached_path: StrPath | None = DEFAULT_JOB_PATH) -> JobState:
        """Waits until every pod is ready, and returns them as a `JobState` of `HostMesh`es.

        It reuses or replaces the cached job as `JobTrait.state` does. If it is called again after
        pods have been lost, it waits for those to come back.

        Args:
            cached_path: The file in which the job is remembered between runs. With None, no cache
                is read or written.

        Raises:
            JobError: Kubernetes refused, or a pod cannot start or passed `timeout`. The text gives
                Kubernetes' reason. A job that has never started is deleted.
            ConnectionError: A worker cannot be attached. This too deletes a job that is new.
        """
        state = super().state(cached_path)
        with without_loop():
            for search in [it for mesh in state._hosts.values() for it in _find_lost(mesh)]:
                search.get()
        return state

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_contact": None}

    @classmethod
    def _from_spec(cls, *, meshes: Any, kubeconfig: Any, **arguments: Any) -> Self:
        job = cls(**arguments, kubeconfig=None if kubeconfig is None else KubeConfig(**kubeconfig))
        job.meshes = {checked_mesh_name(k): MeshSpec(**spec) for k, spec in dict(meshes).items()}
        return job

    def _restore(self, allocation: Any) -> None:
        if not isinstance(allocation, dict):
            raise ValueError("it has no allocation")
        kept = {key: allocation[key] for key in _Allocation.__annotations__}
        if kept["context"] is not None:
            checked_text("its context", kept["context"])
        made = [name for name, spec in self.meshes.items() if spec.pod_template is not None]
        if not isinstance(kept["stateful_sets"], dict) or set(kept["stateful_sets"]) != set(made):
            raise ValueError("its StatefulSets do not match its meshes")
        for its in kept["stateful_sets"].values():
            # With no name, a request to delete one would be for all of them.
            if not all(checked_text(f"a StatefulSet's {key}", its[key]) for key in ("name", "uid")):
                raise ValueError("a StatefulSet of its has no name or no uid")
        if not isinstance(kept["has_started"], bool):
            raise TypeError(f"has_started must be true or false, not {kept['has_started']!r}")
        self._allocation = kept

    def _describe(self) -> str:
        made = self._allocation["stateful_sets"] if self._allocation else {}
        names = [made[mesh]["name"] if mesh in made else mesh for mesh in self.meshes]
        return f"Kubernetes job {', '.join(names)} in namespace {self.namespace}"

    def _sizes(self) -> dict[str, int]:
        if not self.meshes:
            raise JobError("this KubernetesJob has no mesh: call add_mesh() first")
        return {name: spec.num_replicas for name, spec in self.meshes.items()}

    def _simulated_state(self) -> JobState:
        def address(rank: int) -> str:
            return f"tcp://pod-{rank}:26600"

        def find_worker(name: str, rank: int) -> str:
            if _is_lost(meshes[name], rank):
                time.sleep(_SIMULATED_RETURN_S)
            return address(rank)

        meshes = {
            name: attach_to_workers(
                workers=map(address, range(size)), name=name, find_worker=partial(find_worker, name)
            )
            for name, size in self._sizes().items()
        }
        return JobState(meshes)

    def _why_not(self, spec: JobTrait) -> str | None:
        if isinstance(spec, KubernetesJob):
            spec._sizes()  # a job that could never start must not end this one
            ours, theirs = self.kubeconfig, spec.kubeconfig
            context = _config.context_of(theirs)
            if ours == theirs:
                self.kubeconfig = theirs  # it may have credentials, which ours lost as it was saved
                if context != self._allocation["context"]:
                    return f"the kubeconfig's current context is now {context}"
        return super()._why_not(spec)

    def _damage(self) -> str | None:
        for mesh, made in self._allocation["stateful_sets"].items():
            if damage := stateful_set_damage(self._connected().api, made, self.meshes[mesh]):
                return damage
        return None

    def _create(self, client_script: str | None) -> None:
        refuse_client_script(self, client_script)
        self._sizes()
        files = tls_here(self.ca, self.private_key)
        context = _config.context_of(self.kubeconfig)
        api = Api(_config.load(self.kubeconfig, context), self.namespace)
        to_make = {name: spec for name, spec in self.meshes.items() if spec.pod_template}
        api.require(_TO_ATTACH + _TO_MAKE * bool(to_make) + _TO_FORWARD * self._needs_tunnel())
        contents = {key: Path(path).read_bytes() for key, path in files.items()}
        contents[_manifests.TOKEN_KEY] = _backend_choice.user_token_text().encode()
        made: dict[str, Json] = {}
        try:
            for mesh, spec in to_make.items():
                name = _manifests.name_for(mesh, secrets.token_hex(4))
                made[mesh] = {"name": name, "uid": None}  # the answer may be lost
                try:
                    body = _manifests.stateful_set(mesh, name, spec, bool(files))
                    stateful_set = api.create("statefulsets", body)
                except Refusal as refusal:
                    if refusal.status < 500:  # it was not made, so one of that name is not ours
                        del made[mesh]
                    raise
                made[mesh]["uid"] = stateful_set["metadata"]["uid"]
                api.create("secrets", _manifests.secret(stateful_set, contents))
        except BaseException:
            for its in made.values():
                try:
                    api.delete("statefulsets", its["name"], its["uid"])
                except JobError as error:
                    say(f"StatefulSet {its['name']} may be left behind: {error}")
            raise
        self._allocation = _Allocation(context=context, stateful_sets=made, has_started=False)
        self._contact = _Contact(api)

    def _release(self) -> None:
        atexit.unregister(self._explain_losses)
        if contact := self._contact:
            for pods in contact.meshes.values():
                pods.close()
            if contact.tunnel is not None:
                contact.tunnel.close()
            self._contact = _Contact(contact.api)
        for made in self._allocation["stateful_sets"].values():
            self._connected().api.delete("statefulsets", made["name"], made["uid"])
        self._contact = None

    def _addresses(self) -> list[str]:
        is_new = not self._allocation["has_started"]
        with self._killed_if_it_cannot_start():
            return [
                address
                for name, size in self._sizes().items()
                for address in self._pods(name).addresses(range(size), self.timeout, is_new)
            ]

    def _state(self) -> JobState:
        with self._killed_if_it_cannot_start():
            state = super()._state()
        self._allocation["has_started"] = True
        atexit.unregister(self._explain_losses)
        atexit.register(self._explain_losses)
        return state

    @contextlib.contextmanager
    def _killed_if_it_cannot_start(self) -> Iterator[None]:
        """After Ctrl-C, or while the server cannot be reached, it keeps its place."""
        try:
            yield
        except (NeverReady, Refusal, ConnectionError) as error:
            if self._allocation is not None and not self._allocation["has_started"]:
                try:
                    self.kill()
                except JobError as second:
                    say(f"{self._describe()} is left behind: {second}")
            if isinstance(error, JobError):
                raise JobError(str(error)) from None
            raise

    def _worker_finder(self, name: str) -> Callable[[int], str]:
        return partial(self._find_worker, self._pods(name), self.timeout)

    def _each_host(self) -> dict[str, list[Callable[[], HostMesh]]]:
        """A command waits only for the pods that it needs."""
        if not self._allocation["has_started"]:
            return super()._each_host()

        def attach(name: str, rank: int) -> HostMesh:
            return self._attach([self._worker_finder(name)(rank)], name)

        sizes = self._sizes()
        return {
            name: [partial(attach, name, rank) for rank in range(sizes[name])] for name in sizes
        }

    @staticmethod
    def _find_worker(pods: MeshPods, timeout_s: float | None, rank: int) -> str:
        try:
            return pods.addresses([rank], timeout_s, is_new=False)[0]
        except JobError as error:
            raise JobError(str(error)) from None  # and not a private kind of it

    def _needs_tunnel(self) -> bool:
        is_outside = self.out_of_cluster
        if is_outside is None:
            is_outside = self.kubeconfig is not None
        return is_outside and self.attach_to is None

    def _gateway(self) -> str | None:
        if not self._needs_tunnel():
            return self.attach_to
        contact = self._connected()
        if contact.tunnel is None:
            meshes = [(self._pods(name), spec.port) for name, spec in self.meshes.items()]
            contact.tunnel = Tunnel(contact.api, partial(_gateways, meshes))
        return contact.tunnel.address

    def _connected(self) -> _Contact:
        if self._contact is None:
            configuration = _config.load(self.kubeconfig, self._allocation["context"])
            self._contact = _Contact(Api(configuration, self.namespace))
        return self._contact

    def _pods(self, name: str) -> MeshPods:
        contact = self._connected()

        def on_change() -> None:
            if contact.tunnel is not None:
                contact.tunnel.update()

        if name not in contact.meshes:
            spec, made = self.meshes[name], self._allocation["stateful_sets"].get(name)
            selector = spec.label_selector or _manifests.selector(name, made and made["name"])
            contact.meshes[name] = MeshPods(
                contact.api, name, spec, selector, made, on_change, partial(self._on_lost, name)
            )
        return contact.meshes[name]

    def _on_lost(self, name: str, rank: int, summary: str, detail: str) -> None:
        """So that calls need not wait for heartbeats to be missed, and fail with the reason."""
        if hosts := self._attached_hosts(name):
            with hosts.mailbox.lock:
                hosts.declare_lost(hosts.current[rank], summary, detail, presumed=False)

    def _explain_losses(self) -> None:
        """A script that a lost host ends would be gone before Kubernetes had said why."""
        state, contact = self._attached_state(), self._contact
        deadline_s = time.monotonic() + _LAST_NEWS_S
        for name, pods in contact.meshes.items() if state and contact else ():
            if state and self._attached_hosts(name):
                mesh = state._hosts[name]
                lost = [rank for rank in range(mesh.size()) if _is_lost(mesh, rank)]
                with contextlib.suppress(KeyboardInterrupt):
                    pods.wait_for_news_of(lost, deadline_s - time.monotonic())

    def _attached_hosts(self, name: str) -> AttachedHosts | None:
        state = self._attached_state()
        deed = state._hosts[name]._deed if state else None
        hosts = deed.owned if deed else None
        return hosts if isinstance(hosts, AttachedHosts) and hosts.stopping is None else None


def _gateways(meshes: list[tuple[MeshPods, int]]) -> list[tuple[str, int]]:
    """When all are being evicted, those that still save their work must lead to each other."""
    running = [(pod, port) for pods, port in meshes for pod in pods.running()]
    ready = [(pod, port) for pod, port in running if pod.is_ready]
    return [(pod.name, pod.port(port)) for pod, port in ready or running]


def _is_lost(mesh: HostMesh, rank: int) -> bool:
    with mesh._home.mailbox.lock:
        return mesh._home.owned.is_lost(mesh._hosts[rank])


def _find_lost(mesh: HostMesh) -> list[Future[None]]:
    assert mesh._deed is not None
    hosts = mesh._deed.owned
    with hosts.mailbox.lock:
        if hosts.stopping is not None or hosts.find_again is None:
            return []
        return [hosts.find_again(host) for host in mesh._hosts if hosts.proc.owned.has_losses(host)]


_record.KINDS.update(kubernetes=KubernetesJob)

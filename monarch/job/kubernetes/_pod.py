"""What a pod's status means for its worker. No I/O happens here."""

import enum
import re
from typing import Final, NamedTuple

from monarch.job.kubernetes._api import Json
from monarch.job.kubernetes._manifests import port_of
from monarch.job.kubernetes._mesh_spec import worker_container

_PULL_FAILURES: Final = ("ErrImagePull", "ImagePullBackOff")
_NO_SUCH_IMAGE: Final = re.compile(
    r"not found|does not exist|manifest unknown|denied|unauthorized|forbidden", re.IGNORECASE
)
_HOPELESS: Final = ("InvalidImageName", "ErrImageNeverPull")
_DOUBTFUL: Final = (*_PULL_FAILURES, "CreateContainerConfigError", "CreateContainerError")


class Outlook(enum.Enum):
    ON_ITS_WAY = enum.auto()  # an ordinary step, which is not worth a line
    WAITING = enum.auto()  # for something that may well come, such as a node
    DOUBTFUL = enum.auto()  # Kubernetes tries again, and that sometimes helps
    HOPELESS = enum.auto()


class Ending(NamedTuple):
    """Of one run of a container."""

    container: str
    reason: str
    exit_code: int
    output: str  # if the status has it
    is_previous: bool  # the container has been started again since

    def __str__(self) -> str:
        return f"its container {self.container} ended: {self.reason}, exit code {self.exit_code}"


class Holdup(NamedTuple):
    """Why a rank has no worker yet."""

    outlook: Outlook
    text: str  # to follow the pod's name
    ending: Ending | None = None


class Pod:
    def __init__(self, body: Json) -> None:
        self._about: Json = body["metadata"]
        self._status: Json = body.get("status") or {}
        self.name: str = self._about["name"]
        self.uid: str = self._about["uid"]
        self.labels: dict[str, str] = self._about.get("labels") or {}
        self._worker = worker_container(body["spec"])
        statuses = {each["name"]: each for each in self._status.get("containerStatuses") or ()}
        self._workers_status: Json = statuses.get(self._worker["name"], {})
        self.run: str | None = self._workers_status.get("containerID")  # new at each restart

    @property
    def is_over(self) -> bool:
        """It is being deleted, or will never run again."""
        return "deletionTimestamp" in self._about or self._phase in ("Failed", "Succeeded")

    @property
    def is_running(self) -> bool:
        return "running" in self._workers_status.get("state", {})

    @property
    def is_ready(self) -> bool:
        is_ready = self._condition("Ready").get("status") == "True"
        return is_ready and self.is_running and not self.is_over and "podIP" in self._status

    def port(self, default: int) -> int:
        return port_of(self._worker, default)

    def address(self, default_port: int) -> str:
        """Over IPv4, if it has both."""
        ips = [each["ip"] for each in self._status.get("podIPs") or ()] or [self._status["podIP"]]
        ip = min(ips, key=lambda ip: ":" in ip)
        return f"tcp://{f'[{ip}]' if ':' in ip else ip}:{self.port(default_port)}"

    def departure(self) -> str | None:
        """Why Kubernetes is taking it away, if it is."""
        if (disruption := self._condition("DisruptionTarget")).get("status") == "True":
            return f"was evicted ({_reason(disruption)})"
        if self._phase == "Failed" and "reason" in self._status:
            return f"has failed ({_reason(self._status)})"
        return "was deleted" if "deletionTimestamp" in self._about else None

    def ending_of(self, run: str | None) -> Ending | None:
        """If the kubelet has seen that run of the worker's container end."""
        status = self._workers_status
        for key in ("state", "lastState"):
            if run and status.get(key, {}).get("terminated", {}).get("containerID") == run:
                return _ending(status, key)
        return None

    def holdup(self) -> Holdup:
        """For one that is not ready."""
        if departure := self.departure():
            return Holdup(Outlook.WAITING, f"{departure}, and has not been replaced yet")
        if (scheduled := self._condition("PodScheduled")).get("status") == "False":
            return Holdup(Outlook.WAITING, f"cannot be scheduled yet ({_reason(scheduled)})")
        status = self._status
        containers = [
            *status.get("initContainerStatuses", ()),
            *status.get("containerStatuses", ()),
        ]
        for container in containers:
            if not container.get("ready") and (holdup := _holdup(container)):
                return holdup
        step = self._workers_status.get("state", {}).get("waiting", {}).get("reason")
        if self._phase == "Running" and not step:
            step = "Running, but not Ready"
        return Holdup(Outlook.ON_ITS_WAY, f"is {step or self._phase}")

    @property
    def _phase(self) -> str:
        return str(self._status.get("phase", "Pending"))

    def _condition(self, kind: str) -> Json:
        return next((it for it in self._status.get("conditions") or () if it["type"] == kind), {})


def _holdup(container: Json) -> Holdup | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    reason = waiting.get("reason")
    if reason in (*_HOPELESS, *_DOUBTFUL):
        is_absent = reason in _PULL_FAILURES and _NO_SUCH_IMAGE.search(waiting.get("message", ""))
        outlook = Outlook.HOPELESS if reason in _HOPELESS or is_absent else Outlook.DOUBTFUL
        return Holdup(
            outlook, f"cannot start its container {container['name']} ({_reason(waiting)})"
        )
    for key in ("state", "lastState"):
        # One that runs again is given its chance. If it fails again, it is seen as it waits.
        if "running" not in state and "terminated" in container.get(key, {}):
            ending = _ending(container, key)
            return Holdup(Outlook.HOPELESS, f"is down, since {ending}", ending)
    return None


def _ending(container: Json, key: str) -> Ending:
    end = container[key]["terminated"]
    reason, output = end.get("reason", "Error"), end.get("message", "")
    return Ending(container["name"], reason, end.get("exitCode", 0), output, key == "lastState")


def _reason(about: Json) -> str:
    return ": ".join(filter(None, (about.get("reason"), about.get("message", "").strip())))

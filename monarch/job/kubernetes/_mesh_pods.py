"""The pods of one mesh: waiting for them, and telling why they are late or have ended."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Final

from monarch._job_keeper import indented
from monarch.job._errors import JobError, say
from monarch.job.kubernetes._api import Api, Json, Refusal
from monarch.job.kubernetes._mesh_spec import MeshSpec
from monarch.job.kubernetes._pod import Ending, Holdup, Outlook, Pod
from monarch.job.kubernetes._watch import PodWatch

DOUBT_S = 90.0  # for which Kubernetes may go on failing to pull an image, or to make a container
_ASK_EVERY_S: Final = 3.0  # for what the watch does not show, at first
_ASK_EVERY_MAX_S: Final = 30.0
_LOOK_EVERY_S: Final = 0.05  # at most, since each look goes through all the pods
_OUTPUT_LINES: Final = 20


class NeverReady(JobError):
    """Waiting longer would not help."""


class MeshPods:
    def __init__(
        self,
        api: Api,
        name: str,
        spec: MeshSpec,
        selector: str,
        stateful_set: Json | None,
        on_change: Callable[[], None],
        on_lost: Callable[[int, str, str], None],
    ) -> None:
        """`on_lost` gets a rank whose worker is sure to have ended, with why, and its output."""
        self._api = api
        self._name = name
        self._spec = spec
        self._selector = selector
        self._stateful_set = stateful_set  # its name and uid, if the job made it
        self._on_change = on_change
        self._on_lost = on_lost
        self._changed = threading.Condition()  # held only for moments, and never around a request
        self._in_use: dict[int, Pod] = {}  # by rank, as each was when its address was handed out
        self._told: dict[int, str] = {}  # by rank, the last pod whose departure was told of
        self._version = 0  # counts the news
        self._is_closed = False
        self._watch = PodWatch(api, selector, self._on_news)
        self._watch.start()

    def close(self) -> None:
        self._watch.close()
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def running(self) -> list[Pod]:
        """By rank."""
        return [pod for _, its in sorted(self._by_rank().items()) for pod in its if pod.is_running]

    def addresses(self, ranks: Sequence[int], timeout_s: float | None, is_new: bool) -> list[str]:
        """Waits until those ranks are ready together.

        Only for a mesh that `is_new` is a failure final. Later, Kubernetes is left to try again.
        """
        wait = _Wait(timeout_s)
        while True:
            with self._changed:
                if self._is_closed:
                    raise JobError(f"the job of mesh {self._name} has been killed")
                by_rank = self._by_rank()
                pods = {rank: self._one_of(rank, by_rank.get(rank, [])) for rank in ranks}
                if ready := _if_all_ready(pods):
                    self._in_use |= ready
                    return [pod.address(self._spec.port) for pod in ready.values()]
                version = self._version
            self._look_into(pods, wait, is_new)
            time.sleep(_LOOK_EVERY_S)
            with self._changed:
                if version == self._version:
                    self._changed.wait(wait.next_look_s())

    def wait_for_news_of(self, ranks: Sequence[int], timeout_s: float) -> None:
        """Monarch sees a worker end a moment before Kubernetes says why."""
        with self._changed:
            self._changed.wait_for(lambda: not self._in_use.keys() & set(ranks), timeout_s)

    def _by_rank(self) -> dict[int, list[Pod]]:
        by_rank: dict[int, list[Pod]] = {}
        for pod in self._watch.pods.copy().values():
            if (rank := self._rank_of(pod)) is not None and rank < self._spec.num_replicas:
                by_rank.setdefault(rank, []).append(pod)
        return by_rank

    def _rank_of(self, pod: Pod) -> int | None:
        # Before Kubernetes 1.28, only its name has the index of a StatefulSet's pod.
        by_name = pod.name.rpartition("-")[2] if self._stateful_set else ""
        text = pod.labels.get(self._spec.pod_rank_label, by_name)
        return int(text) if text.isdecimal() else None

    def _one_of(self, rank: int, pods: list[Pod]) -> Pod | None:
        if len(ready := sorted(pod.name for pod in pods if pod.is_ready)) > 1:
            raise NeverReady(
                f"pods {' and '.join(ready)} each have rank {rank} of mesh {self._name}. Give a"
                f" label_selector that is narrower than {self._selector!r}"
            )
        return min(pods, key=lambda pod: (not pod.is_ready, pod.is_over), default=None)

    def _look_into(self, pods: dict[int, Pod | None], wait: "_Wait", is_new: bool) -> None:
        """Says what is in the way, or raises it."""
        problem = self._watch.problem
        if isinstance(problem, Refusal) and problem.status == HTTPStatus.FORBIDDEN:
            raise problem
        late = {r: self._holdup(pod) for r, pod in pods.items() if not (pod and pod.is_ready)}
        rank = max(late, key=lambda rank: late[rank].outlook.value)
        pod, holdup = pods[rank], late[rank]
        is_doubted = wait.has_doubted(holdup.outlook is Outlook.DOUBTFUL)
        is_final = is_new and bool(self._stateful_set)
        is_final &= holdup.outlook is Outlook.HOPELESS or is_doubted
        is_over = wait.is_over()
        if wait.is_time_to_ask() or is_over:
            wait.warning = self._warning(pod) if holdup.outlook is Outlook.ON_ITS_WAY else ""
        text = f"{f'pod {pod.name}' if pod else f'rank {rank}'} {holdup.text}"
        if holdup.outlook is Outlook.ON_ITS_WAY and wait.warning:
            text += f" ({wait.warning})"
        if problem:
            text += f"; but {problem}"
        count = (
            f"{sum(pod.is_ready for pod in self.running())} of {self._spec.num_replicas} pods ready"
        )
        if is_final or is_over:
            how = (
                "cannot start" if is_final else f"had {count} after {wait.timeout_s:g} s (timeout)"
            )
            output = self._output(pod, holdup.ending) if pod and holdup.ending else ""
            raise NeverReady("\n".join(filter(None, (f"mesh {self._name} {how}: {text}", output))))
        is_notable = holdup.outlook is not Outlook.ON_ITS_WAY or wait.warning or wait.is_long()
        if (is_notable or problem) and text not in wait.told:
            wait.told.add(text)
            say(f"mesh {self._name} waits, with {count}: {text}")

    def _holdup(self, pod: Pod | None) -> Holdup:
        if pod is not None:
            return pod.holdup()
        if self._stateful_set:
            return Holdup(Outlook.ON_ITS_WAY, "has no pod")
        labels = f"{self._selector} and a {self._spec.pod_rank_label} of that number"
        return Holdup(Outlook.WAITING, f"has no pod, which would be labelled {labels}")

    def _warning(self, pod: Pod | None) -> str:
        """The latest event that tells of trouble, as with a quota or a volume."""
        uid = pod.uid if pod else self._stateful_set and self._stateful_set["uid"]
        try:
            damage = None if pod else stateful_set_damage(self._api, self._stateful_set, self._spec)
            fields = f"involvedObject.uid={uid},type=Warning"
            events = [] if damage else self._api.list("events", fieldSelector=fields)[0]
        except JobError as error:
            return f"there is no telling why, since {error}"
        if damage:
            raise NeverReady(f"mesh {self._name} has ended: {damage}")
        # Every worker misses its first probe or two.
        events = [it for it in events if it.get("reason") != "Unhealthy" or it.get("count", 1) > 30]
        event = max(events, key=lambda it: it.get("lastTimestamp") or "", default=None)
        return f"{event.get('reason')}: {event.get('message', '').strip()}" if event else ""

    def _output(self, pod: Pod, ending: Ending) -> str:
        output = ending.output
        if not output and not pod.is_over:
            with contextlib.suppress(JobError):
                output = self._api.log(
                    pod.name, ending.container, ending.is_previous, _OUTPUT_LINES
                )
        return f"Its last output was:{indented(output)}" if output.strip() else ""

    def _on_news(self, pod: Pod | None) -> None:
        if self._is_closed:
            return
        if pod is not None and (rank := self._rank_of(pod)) is not None:
            used = self._in_use.get(rank)
            if used is not None and used.uid == pod.uid:
                self._tell_of(rank, used, pod)
        self._on_change()
        with self._changed:
            self._version += 1
            self._changed.notify_all()

    def _tell_of(self, rank: int, used: Pod, pod: Pod) -> None:
        departure, ending = pod.departure(), pod.ending_of(used.run)
        subject = f"pod {pod.name} of mesh {self._name}"
        if departure and self._told.get(rank) != pod.uid:
            self._told[rank] = pod.uid
            say(f"{subject} {departure}")
        if ending is None:
            return
        how = f"{departure}, and {ending}" if departure else f"is down, since {ending}"
        # One that left as it was asked to has nothing to explain.
        output = "" if departure and not ending.exit_code else self._output(pod, ending)
        if not departure or ending.exit_code:
            say("\n".join(filter(None, (f"{subject} {how}", output))))
        with self._changed:
            if self._in_use[rank].run == used.run:  # else the rank has its next worker already
                del self._in_use[rank]
                self._on_lost(rank, f"its pod {pod.name} {how}", output)


def stateful_set_damage(api: Api, made: Json | None, spec: MeshSpec) -> str | None:
    """What Kubernetes will not mend by itself."""
    if made is None:
        return None
    found = api.get("statefulsets", made["name"])
    about = found["metadata"] if found else {}
    if found is None or about["uid"] != made["uid"] or "deletionTimestamp" in about:
        return f"its StatefulSet {made['name']} has been deleted"
    if (size := found["spec"]["replicas"]) < spec.num_replicas:
        return f"its StatefulSet {made['name']} has been scaled to {size}"
    return None


def _if_all_ready(pods: dict[int, Pod | None]) -> dict[int, Pod]:
    ready = {rank: pod for rank, pod in pods.items() if pod and pod.is_ready}
    return ready if len(ready) == len(pods) else {}


class _Wait:
    """The clocks of one wait."""

    _LONG_S: Final = 15.0

    def __init__(self, timeout_s: float | None) -> None:
        self.timeout_s = timeout_s
        self.told: set[str] = set()
        self.warning = ""
        self._began_s = time.monotonic()
        self._ask_at_s = _ASK_EVERY_S
        self._doubted_at_s: float | None = None

    def is_over(self) -> bool:
        return self.timeout_s is not None and self._waited_s() >= self.timeout_s

    def is_long(self) -> bool:
        return self._waited_s() >= self._LONG_S

    def is_time_to_ask(self) -> bool:
        if (waited_s := self._waited_s()) < self._ask_at_s:
            return False
        self._ask_at_s = waited_s + min(max(_ASK_EVERY_S, waited_s / 4), _ASK_EVERY_MAX_S)
        return True

    def has_doubted(self, is_doubtful: bool) -> bool:
        """Whether there has been doubt for too long."""
        if not is_doubtful:
            self._doubted_at_s = None
            return False
        if self._doubted_at_s is None:
            self._doubted_at_s = self._waited_s()
        return self._waited_s() - self._doubted_at_s >= DOUBT_S

    def next_look_s(self) -> float:
        at_s = self._ask_at_s if self.timeout_s is None else min(self._ask_at_s, self.timeout_s)
        return max(0.0, at_s - self._waited_s())

    def _waited_s(self) -> float:
        return time.monotonic() - self._began_s

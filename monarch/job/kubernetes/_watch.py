"""A view of some pods, which a thread keeps current."""

import threading
from collections.abc import Callable
from http import HTTPStatus
from typing import Final

from monarch.job.kubernetes._api import Api, Refusal
from monarch.job.kubernetes._pod import Pod

_PAUSE_MIN_S: Final = 0.1
_PAUSE_MAX_S: Final = 10.0


class PodWatch:
    """It outlasts the end of a watch, a version that has expired, and a server that is down."""

    def __init__(self, api: Api, selector: str, on_change: Callable[[Pod | None], None]) -> None:
        """`on_change` runs on the thread: with each pod's news, or with None after other news."""
        self._api = api
        self._selector = selector
        self._on_change = on_change
        self._closed = threading.Event()
        self.pods: dict[str, Pod] = {}  # by uid. Other threads read copies.
        self.problem: Exception | None = None  # why the view may be stale
        self._version: str | None = None

    def start(self) -> None:
        """Returns once the pods have been listed."""
        self._list()
        threading.Thread(target=self._run, name="monarch-pods", daemon=True).start()

    def close(self) -> None:
        """The thread ends with its next event, or its watch."""
        self._closed.set()

    def _run(self) -> None:
        pause_s = 0.0
        while not self._closed.wait(pause_s):
            try:
                if self._version is None:
                    self._list()
                self._watch()
                pause_s = _PAUSE_MIN_S
            except Exception as error:  # as from a credential plugin
                pause_s = min(max(2 * pause_s, _PAUSE_MIN_S), _PAUSE_MAX_S)
                self._version = None
                if not (isinstance(error, Refusal) and error.status == HTTPStatus.GONE):
                    self.problem = error
                    self._on_change(None)

    def _list(self) -> None:
        bodies, self._version = self._api.list("pods", labelSelector=self._selector)
        self.pods, self.problem = {pod.uid: pod for pod in map(Pod, bodies)}, None
        for pod in (*self.pods.values(), None):
            self._on_change(pod)

    def _watch(self) -> None:
        assert self._version is not None
        for kind, body in self._api.watch("pods", self._version, labelSelector=self._selector):
            if self._closed.is_set():
                return
            self._version = body["metadata"]["resourceVersion"]
            if kind == "BOOKMARK":
                continue
            pod = Pod(body)
            if kind == "DELETED":
                self.pods.pop(pod.uid, None)
            else:
                self.pods[pod.uid] = pod
            self._on_change(pod)

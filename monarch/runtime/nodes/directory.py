"""A host agent's knowledge of where procs listen and which have ended.

A node asks only its own agent. For another host's ids, that agent asks the other once, shares the
answer among its own watchers, and keeps an ear on that host's heartbeat.
"""

from dataclasses import dataclass, field

from monarch.runtime import ids
from monarch.runtime.errors import DIED, LOST, Cause
from monarch.runtime.messages import Found, GaveUp, Gone, Watch
from monarch.runtime.seam import Cancellable
from monarch.runtime.transport import Mailbox


@dataclass
class _Topic:
    watchers: dict[str, None] = field(default_factory=dict)
    news: list[Found | Gone] = field(default_factory=list)  # told again to each new watcher
    timer: Cancellable | None = None  # a host's heartbeat, or the wait for a launch


class Directory:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._topics: dict[str, _Topic] = {}
        self._within: dict[str, dict[str, None]] = {}  # the topics' ids, by host and by launch
        self._watching: dict[str, dict[str, None]] = {}  # topics by watcher
        self._heartbeats: dict[str, _Topic] = {}
        self._heartbeat_timeout_s = 0.0  # what those were started with
        mailbox.subscribe = lambda id: self._watch(mailbox.id, id)
        mailbox.on(Watch, self._on_watch)
        mailbox.on(Found, lambda _, found: self.found(found.proc, found.address))
        mailbox.on(GaveUp, self._on_gave_up)
        mailbox.on_gone.append(self._on_gone)

    def use_liveness_timeout(self, timeout_s: float) -> None:
        """The latest that was asked for holds, also for the hosts that are being watched."""
        settings = self._mailbox.settings
        if timeout_s != settings.host_liveness_timeout:
            settings.update({"host_liveness_timeout": timeout_s})
        if timeout_s != self._heartbeat_timeout_s:
            for host, topic in self._heartbeats.items():
                self._listen_for(host, topic)

    def expect(self, id: str) -> None:
        """That launch or proc of this host exists, and its end will be reported."""
        topic = self._topics.get(id) or self._add(id)
        if topic.timer is not None:
            topic.timer.cancel()
            topic.timer = None

    def found(self, proc: str, address: str) -> None:
        if topic := self._topics.get(proc):
            message = Found(proc, address)
            topic.news.append(message)
            for watcher in list(topic.watchers):
                self._tell(watcher, message)

    def _on_watch(self, watcher: str, watch: Watch) -> None:
        id, timeout_s = watch
        if not ids.is_host(watcher):  # an agent may not have heard the job's settings yet
            self.use_liveness_timeout(timeout_s)
        self._watch(watcher, id)

    def _on_gave_up(self, _: str, message: GaveUp) -> None:
        proc, by, cause = message
        if (host := ids.host_of(proc)) != self._mailbox.id:
            self._mailbox.send(host, message)
        else:
            self._mailbox.send(proc, Gone(by, cause))

    def _watch(self, watcher: str, id: str) -> None:
        if cause := self._mailbox.fate(id):
            self._mailbox.send(watcher, Gone(id, cause))
            return
        topic = self._topics.get(id) or self._open(id)
        if watcher not in topic.watchers:
            topic.watchers[watcher] = None
            self._watching.setdefault(watcher, {})[id] = None
        for message in topic.news:
            self._tell(watcher, message)

    def _add(self, id: str) -> _Topic:
        for outer in _around(id):
            self._within.setdefault(outer, {})[id] = None
        return self._topics.setdefault(id, _Topic())

    def _open(self, id: str) -> _Topic:
        mailbox = self._mailbox
        topic = self._add(id)
        host, timeout_s = ids.host_of(id), mailbox.settings.host_liveness_timeout
        if host != mailbox.id:
            if id == host:
                self._heartbeats[host] = topic
                self._listen_for(host, topic)
                if not (ids.can_dial(mailbox.id, host) and ids.can_dial(host, mailbox.id)):
                    mailbox.connect(host)  # the insider's heartbeat and requests both need that
            else:
                mailbox.send(host, Watch(id, timeout_s))
        elif id != host:
            # A reference can travel faster than the request that launches its procs.
            never = Cause(DIED, "its host has no such proc", host=ids.host_name(id), presumed=True)
            topic.timer = mailbox.give_up_after(
                max(timeout_s, mailbox.settings.message_delivery_timeout),
                lambda: mailbox.mark_gone(id, never),
            )
        return topic

    def _listen_for(self, host: str, topic: _Topic) -> None:
        if topic.timer is not None:
            topic.timer.cancel()
        timeout_s = self._heartbeat_timeout_s = self._mailbox.settings.host_liveness_timeout
        topic.timer = self._mailbox.backend.watch_host(
            host, timeout_s, lambda: self._on_silent(host, timeout_s)
        )

    def _on_silent(self, host: str, timeout_s: float) -> None:
        summary = f"its host was silent for {timeout_s:g} s (host_liveness_timeout)"
        with self._mailbox.lock:
            self._mailbox.mark_gone(
                host, Cause(LOST, summary, host=ids.host_name(host), presumed=True)
            )

    def _on_gone(self, id: str, cause: Cause) -> None:
        message = Gone(id, cause)
        told: dict[str, None] = {}
        self._heartbeats.pop(id, None)
        if ids.is_proc(id):
            ended = [id] if id in self._topics else []
            if launch := self._topics.get(ids.launch_of(id)):
                launch.news.append(message)
                told.update(launch.watchers)
        else:
            ended = list(self._within.get(id, ()))
        for other in ended:
            topic = self._topics.pop(other)
            for outer in _around(other):
                del self._within[outer][other]
                if not self._within[outer]:
                    del self._within[outer]
            told.update(topic.watchers)
            for watcher in topic.watchers:
                self._watching.get(watcher, {}).pop(other, None)
            if topic.timer is not None:
                topic.timer.cancel()
        for watched in self._watching.pop(id, ()):
            if watched in self._topics:
                self._topics[watched].watchers.pop(id, None)
        for watcher in told:
            self._tell(watcher, message)

    def _tell(self, watcher: str, message: Found | Gone) -> None:
        if watcher != self._mailbox.id:
            self._mailbox.send(watcher, message)
        elif isinstance(message, Found):
            self._mailbox.found(message.proc, message.address)


def _around(id: str) -> tuple[str, ...]:
    """The host and the launch that it is in, or that it is."""
    if ids.is_host(id):
        return (id,)
    return ids.host_of(id), ids.launch_of(id) if ids.is_proc(id) else id

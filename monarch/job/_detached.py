"""Jobs with no scheduler: a keeper on each machine starts workers that outlive the script."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

from monarch import _job_keeper as keeper
from monarch.actor import _backend_choice
from monarch.job import _ssh_tools
from monarch.job._errors import JobError, say
from monarch.job._worker_job import (
    WorkerJob,
    checked_number,
    checked_text,
    refuse_client_script,
    tls_here,
)

_PARALLEL_MAX: Final = 32
_REPLY_TIMEOUT_S: Final = keeper.START_TIMEOUT_S + 60


class DetachedJob(WorkerJob):
    env: Mapping[str, str] | None
    log_dir: str | None
    _allocation: dict[str, list[keeper.Worker]] | None = None  # by machine

    @abstractmethod
    def _machines(self) -> list[str]:
        """The machine of each worker, in the order of the meshes."""

    @abstractmethod
    def _keeper_command(self, machine: str) -> list[str]: ...

    @abstractmethod
    def _listen_at(self, machine: str) -> tuple[str | None, int]: ...

    @abstractmethod
    def _remedy(self, status: int) -> str:
        """What to try if the keeper's command exits so without a reply."""

    def _create(self, client_script: str | None) -> None:
        refuse_client_script(self, client_script)
        tls = tls_here(self.ca, self.private_key)  # a bad file is found before anything starts
        common: dict[str, Any] = {
            "token": _backend_choice.user_token_text(),
            "env": self.env,
            "log_dir": self.log_dir,
        }
        if tls:  # only then, since a host may have an earlier release
            common["tls"] = {"ca": self.ca, "private_key": self.private_key}
        requests = {}
        for machine, count in Counter(self._machines()).items():
            host, port = self._listen_at(machine)
            requests[machine] = {"count": count, "host": host, "port": port, **common}
        started: dict[str, list[keeper.Worker]] = {}
        try:
            if errors := self._ask_all("start", requests, started):
                raise JobError("\n".join(errors.values()))
        except BaseException:
            self._stop(started)
            raise
        self._allocation = started

    def _restore(self, allocation: Any) -> None:
        if not isinstance(allocation, dict) or {*map(type, allocation.values())} - {list}:
            raise TypeError("its allocation must list the workers of each machine")
        counts = {machine: len(workers) for machine, workers in allocation.items()}
        # The totals first, since a damaged size could be too large to list.
        adds_up = sum(counts.values()) == sum(self._sizes().values())
        if not adds_up or counts != Counter(self._machines()):
            raise ValueError("its workers do not match its meshes")
        for worker in (worker for workers in allocation.values() for worker in workers):
            checked_number("a worker's pid", worker["pid"], least=1)
            for key in ("address", "started", "log"):
                checked_text(f"a worker's {key}", worker[key])
            _backend_choice.dialled_address(worker["address"])
        self._allocation = allocation

    def _addresses(self) -> list[str]:
        assert self._allocation is not None
        workers = {machine: iter(its) for machine, its in self._allocation.items()}
        return [next(workers[machine])["address"] for machine in self._machines()]

    def _damage(self) -> str | None:
        assert self._allocation is not None
        requests = {machine: {"workers": its} for machine, its in self._allocation.items()}
        findings: dict[str, str | None] = {}
        if errors := self._ask_all("check", requests, findings):
            raise JobError(
                "\n".join([*errors.values(), "The job is left as it is; `monarch kill` ends it."])
            )
        return next(filter(None, findings.values()), None)

    def _release(self) -> None:
        self._stop(self._allocation or {})

    def _stop(self, allocation: Mapping[str, list[keeper.Worker]]) -> None:
        keep_logs = self.log_dir is not None
        requests = {m: {"workers": its, "keep_logs": keep_logs} for m, its in allocation.items()}
        # A machine that is gone for good must not make the job impossible to kill.
        for machine, error in self._ask_all("stop", requests, {}).items():
            pids = ", ".join(str(worker["pid"]) for worker in allocation[machine])
            say(f"{error}\nIf that machine is still up, end its worker by hand: pid {pids}")

    def _ask_all(
        self, action: str, requests: Mapping[str, Mapping[str, Any]], results: dict[str, Any]
    ) -> dict[str, str]:
        """Fills `results`, so that an interrupt loses none. Returns the errors, by machine."""
        errors = {}

        def ask(machine: str) -> None:
            try:
                results[machine] = self._ask(machine, {"action": action, **requests[machine]})
            except JobError as error:
                errors[machine] = f"cannot {action} the workers on {machine}: {error}"

        with ThreadPoolExecutor(_PARALLEL_MAX) as pool:
            list(pool.map(ask, requests))
        return {machine: errors[machine] for machine in requests if machine in errors}

    def _ask(self, machine: str, request: Mapping[str, Any]) -> Any:
        done = _ssh_tools.run(self._keeper_command(machine), json.dumps(request), _REPLY_TIMEOUT_S)
        _, mark, line = done.stdout.rpartition(keeper.REPLY_MARK)
        if not mark:
            output = keeper.indented(done.stderr or done.stdout)
            raise JobError(f"exit status {done.returncode}{output}{self._remedy(done.returncode)}")
        reply = json.loads(line.splitlines()[0])
        if "error" in reply:
            raise JobError(reply["error"])
        return reply["result"]

"""How commands find this user's running jobs: one small file each, in a private folder.

A job holds a lock on its file, so the file of one that was killed is seen to be stale.
"""

import contextlib
import fcntl
import json
import os
import stat
from pathlib import Path
from typing import Final, NamedTuple

from monarch.runtime.util import one_line

FOLDER_VARIABLE: Final = "MONARCH_RUNTIME_DIR"
VERSION: Final = 1


class RunningJob(NamedTuple):
    name: str
    pid: int
    command: str
    started_s: float  # since the epoch
    address: str  # of its door
    key: str  # that opens the door, in hex
    ports: dict[str, str]  # by service: addresses that take the user's token instead

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **self._asdict()})

    @staticmethod
    def from_json(text: str | bytes) -> "RunningJob":
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.get("version") != VERSION:
            raise ValueError(f"not a job record of version {VERSION}")
        if missing := [name for name in RunningJob._fields if name not in fields]:
            raise ValueError(f"the job record lacks {', '.join(missing)}")
        return RunningJob(*(fields[name] for name in RunningJob._fields))

    def __repr__(self) -> str:
        return f"pid {self.pid} ({one_line(self.command)})"  # never the key


def _folder() -> Path:
    # Not TMPDIR or XDG_RUNTIME_DIR, which often differ between a job and its user's terminal.
    return Path(os.environ.get(FOLDER_VARIABLE) or f"/tmp/monarch-{os.geteuid()}").absolute()


def _check_private(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(
            f"{folder} must be a folder that only you can write to. Repair it, or set"
            f" {FOLDER_VARIABLE} to one that is, for the job and for this command"
        )


class Listing:
    """Keeps a job findable until `remove`, or until its process ends."""

    def __init__(self, job: RunningJob) -> None:
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_private(folder)
        self._path = folder / f"job-{job.pid}-{job.name.split()[-1]}.json"
        draft = self._path.with_suffix(".draft")
        self._descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self.update(job)
            draft.rename(self._path)
        except OSError:
            os.close(self._descriptor)
            draft.unlink()
            raise

    def update(self, job: RunningJob) -> None:
        os.ftruncate(self._descriptor, os.pwrite(self._descriptor, job.to_json().encode(), 0))

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        os.close(self._descriptor)


def running_jobs() -> list[RunningJob]:
    """On this machine, oldest first."""
    folder = _folder()
    try:
        _check_private(folder)
    except FileNotFoundError:
        return []
    jobs = []
    for path in folder.glob("job-*.json"):
        # It may have just ended, or be of another version, or a fork may have outlived it.
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                job = RunningJob.from_json(file.read())
                os.kill(job.pid, 0)
                jobs.append(job)
            else:
                path.unlink()
    return sorted(jobs, key=lambda job: job.started_s)

"""The current job: the one that `monarch apply` or `set_current_job` has named in this folder."""

import importlib
import json
import os
import sys
from typing import Final

from monarch.actor import _backend_choice
from monarch.job._cache import Cache, current_context, write_private
from monarch.job._errors import JobError
from monarch.job._job import JobTrait, cached_job
from monarch.job._record import checked_fields

_FORMAT: Final = "monarch-current-job"
_VERSION: Final = 1


class NoSuchJob(JobError):
    """The name is malformed, or leads to no job."""


def set_current_job(module_path: str) -> None:
    """Names the job that `load_current_job` gives in this folder and context. It starts nothing.

    Args:
        module_path: Such as "cluster.job", for `job` in cluster.py.

    Raises:
        JobError: The name does not have that form.
    """
    _split(module_path)
    fields = {"format": _FORMAT, "version": _VERSION, "job": module_path}
    write_private(_file().path, (json.dumps(fields, indent=2) + "\n").encode())


def load_current_job() -> JobTrait:
    """Returns the job that `monarch apply` or `set_current_job` named, or else the cached one.

    If the named job is running, it comes back active. Otherwise its `state()` starts it.

    Raises:
        FileNotFoundError: No job is named or cached in this folder and context.
        JobError: The name leads to no job, or a file is damaged.
    """
    if (name := _current_name()) is None:
        if (cached := cached_job(Cache())) is None:
            raise FileNotFoundError(
                f"{os.getcwd()} has no job in context {current_context()!r}:"
                " `monarch apply` or set_current_job() names one"
            )
        return cached
    job = import_job(name)
    if not job.active and not _backend_choice.simulating():
        job._reuse(Cache())
    return job


def import_job(name: str) -> JobTrait:
    module_name, attribute = _split(name)
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module's own import
        raise NoSuchJob(f"there is no module {module_name!r} in {os.getcwd()}") from None
    job = getattr(module, attribute, None)
    if not isinstance(job, JobTrait):
        jobs = [key for key, value in vars(module).items() if isinstance(value, JobTrait)]
        raise NoSuchJob(
            f"{name} is not a job; {module_name} has {', '.join(jobs) or 'no JobTrait instance'}"
        )
    return job


def _split(name: object) -> tuple[str, str]:
    parts = name.replace(":", ".").split(".") if isinstance(name, str) else []
    if len(parts) < 2 or not all(map(str.isidentifier, parts)) or parts[-1] == "py":
        raise NoSuchJob(f"{name!r} is not like cluster.job, for `job` in cluster.py")
    return ".".join(parts[:-1]), parts[-1]


def _file() -> Cache:
    """It names code to run, so it is read with a cache's checks."""
    return Cache(Cache().path.with_name("current_job.json"))


def _current_name() -> str | None:
    file = _file()
    if (data := file.read()) is None:
        return None
    name = checked_fields(data, str(file.path), _FORMAT, _VERSION).get("job")
    try:
        _split(name)
    except NoSuchJob as error:
        raise JobError(f"{file.path} is damaged: {error}") from None
    return str(name)

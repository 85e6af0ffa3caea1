"""A job as versioned JSON.

Our own kinds are plain data: their arguments, and what they were given. A user's subclass can hold
anything, so it is pickled, in two ways. By name, it comes back as the very class that the loading
script defines, which `isinstance` in its `can_run` depends on. By value, it comes back where that
script is absent, as under `monarch kill`.
"""

import base64
import contextlib
import dataclasses
import json
import pickle
from typing import Any, Final, NamedTuple

import cloudpickle

from monarch.job._errors import JobError

_FORMAT: Final = "monarch-job"
_VERSION: Final = 1
_CUSTOM: Final = "custom"

# Dataclasses whose fields are JSON, as is their `_allocation`.
KINDS: dict[str, Any] = {}


class Record(NamedTuple):
    job: Any
    run: str | None  # tells one application of a job from the next; None if it is not active


def encode(record: Record) -> bytes:
    job = record.job
    fields = {"format": _FORMAT, "version": _VERSION, "run": record.run}
    if kind := next((kind for kind, Class in KINDS.items() if Class is type(job)), None):
        fields |= {"kind": kind, "spec": dataclasses.asdict(job), "allocation": job._allocation}
    else:
        name = f"{type(job).__module__}.{type(job).__qualname__}"
        fields |= {"kind": _CUSTOM, "class": name, "pickles": _pickles(job)}
    return (json.dumps(fields, indent=2) + "\n").encode()


def run_of(data: bytes) -> object:
    return _fields(data, "the cached job").get("run")


def decode(data: bytes | str, source: str) -> Record:
    fields = _fields(data, source)
    try:
        if fields["kind"] == _CUSTOM:
            return Record(_unpickle(fields, source), fields["run"])
        if fields["kind"] not in KINDS:
            raise ValueError(f"{fields['kind']!r} is not a kind of job")
        job = KINDS[fields["kind"]](**fields["spec"])
        if fields["run"]:
            job._restore(fields["allocation"])
        return Record(job, fields["run"])
    except KeyError as error:
        raise JobError(f"{source} is damaged: it lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise JobError(f"{source} is damaged: {error}") from None


def _fields(data: bytes | str, source: str) -> dict[str, Any]:
    if data[:1] == pickle.PROTO:
        raise JobError(f"{source} is a pickle, as another Monarch writes, and this one reads JSON")
    try:
        fields = json.loads(data)
    except ValueError as error:
        raise JobError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise JobError(f'{source} is not a job: it lacks "format": "{_FORMAT}"')
    if fields.get("version") != _VERSION:
        raise JobError(
            f"{source} has version {fields.get('version')!r}, and this Monarch reads {_VERSION}"
        )
    return fields


def _pickles(job: object) -> list[str]:
    try:
        pickles = [cloudpickle.dumps(job)]
    except Exception as error:
        raise JobError(
            f"cannot save a {type(job).__name__}: {error}. Leave that out in its __getstate__"
        ) from error
    with contextlib.suppress(Exception):  # it is, or holds, something that has no name
        pickles.insert(0, pickle.dumps(job))
    return [base64.b64encode(data).decode() for data in dict.fromkeys(pickles)]


def _unpickle(fields: dict[str, Any], source: str) -> Any:
    problem = None
    for text in fields["pickles"]:
        try:
            return pickle.loads(base64.b64decode(text))
        except Exception as error:
            problem = error
    raise JobError(
        f"{source} holds a {fields['class']}, which cannot be loaded here: {problem!r}"
    ) from problem

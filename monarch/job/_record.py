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
import reprlib
from typing import Any, Final, NamedTuple

import cloudpickle

from monarch.job._errors import JobError

_FORMAT: Final = "monarch-job"
_VERSION: Final = 1
_CUSTOM: Final = "custom"
_ADDED: Final = "added"

# Dataclasses whose fields are JSON, as is their `_allocation`. One whose constructor does not take
# them in that form has a `_from_spec`.
KINDS: dict[str, Any] = {}


class Record(NamedTuple):
    job: Any
    run: str | None  # tells one application of a job from the next; None if it is not active


def added(default: Any = None) -> Any:
    """A keyword that version 1 began without. It is saved only when it is used, so an earlier
    release still opens every job that it could have made itself."""
    return dataclasses.field(default=default, kw_only=True, metadata={_ADDED: True})


def _spec(job: Any) -> dict[str, Any]:
    spec = dataclasses.asdict(job)
    for field in dataclasses.fields(job):
        if _ADDED in field.metadata and spec[field.name] == field.default:
            del spec[field.name]
    return spec


def encode(record: Record) -> bytes:
    job = record.job
    fields = {"format": _FORMAT, "version": _VERSION, "run": record.run}
    if kind := next((kind for kind, Class in KINDS.items() if Class is type(job)), None):
        allocation = job._allocation if record.run else None
        fields |= {"kind": kind, "spec": _spec(job), "allocation": allocation}
    else:
        name = f"{type(job).__module__}.{type(job).__qualname__}"
        fields |= {"kind": _CUSTOM, "class": name, "pickles": _pickles(job)}
    return (json.dumps(fields, indent=2) + "\n").encode()


def run_of(data: bytes) -> object:
    return checked_fields(data, "the cached job").get("run")


def decode(data: bytes | str, source: str) -> Record:
    fields = checked_fields(data, source)
    try:
        run = fields["run"]
        if run is not None and not _field(fields, "run", str):
            raise ValueError("its run is empty")
        if _field(fields, "kind", str) == _CUSTOM:
            return Record(_unpickle(fields, source), run)
        return Record(_rebuild(fields), run)
    except KeyError as error:
        raise JobError(f"{source} is damaged: it lacks {error}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise JobError(f"{source} is damaged: {error!s:.500}") from None


def _field(fields: dict[str, Any], name: str, kind: type) -> Any:
    if type(value := fields[name]) is not kind:
        raise TypeError(f"its {name} must be a {kind.__name__}, not {value!r}")
    return value


def _rebuild(fields: dict[str, Any]) -> Any:
    if fields["kind"] not in KINDS:
        raise ValueError(f"{fields['kind']!r} is not a kind of job")
    spec = _field(fields, "spec", dict)
    Kind = KINDS[fields["kind"]]
    job = getattr(Kind, "_from_spec", Kind)(**spec)
    made = dataclasses.asdict(job)
    for name, value in spec.items():
        if value is not None:  # a constructor would take a dict for a list, or [] for a default
            _field(spec, name, type(made[name]))
    if fields["run"]:
        job._restore(fields["allocation"])
    elif fields.get("allocation") is not None:
        raise ValueError("it has an allocation, but no run")
    return job


def checked_fields(
    data: bytes | str, source: str, format: str = _FORMAT, version: int = _VERSION
) -> dict[str, Any]:
    if data[:1] == pickle.PROTO:
        raise JobError(f"{source} is a pickle, as another Monarch writes, and this one reads JSON")
    try:
        fields = json.loads(data)
    except ValueError as error:
        raise JobError(f"{source} is not valid JSON: {error}") from None
    except RecursionError:
        raise JobError(f"{source} is damaged: it is nested too deeply") from None
    if not isinstance(fields, dict) or fields.get("format") != format:
        raise JobError(f'{source} is not a job: it lacks "format": "{format}"')
    if fields.get("version") != version:
        found = reprlib.repr(fields.get("version"))
        raise JobError(f"{source} has version {found}, and this Monarch reads {version}")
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
    name, texts = _field(fields, "class", str), _field(fields, "pickles", list)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"its pickles must be one or more strings, not {texts!r}")
    problem = None
    for text in texts:
        try:
            return pickle.loads(base64.b64decode(text))
        except Exception as error:
            problem = error
    raise JobError(
        f"{source} holds a {name}, which cannot be loaded here: {problem!r}"
    ) from problem

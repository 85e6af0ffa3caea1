"""The fault plan file. docs/fault-plans.md describes it.

A stored plan must open in every later release. The file's names are those of the dataclasses in
`kinds`, so renaming one, or changing a default, needs a new version and a reader for the old.
"""

import builtins
import dataclasses
import difflib
import json
import os
import pkgutil
import shutil
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Final, TypeGuard

from monarch.faults.kinds import (
    KINDS,
    AtCollective,
    AtMessage,
    AtStep,
    AtWrite,
    BadGradient,
    DiskError,
    FieldError,
    InCall,
    Preempt,
    RandomFailures,
)
from monarch.faults.plan import FaultPlan

VERSION: Final = 2

_FAULTS: Final = (*KINDS, RandomFailures)
_TRIGGERS: Final = (InCall, AtMessage, AtStep, AtCollective, AtWrite)
_SINCE_VERSION_2: Final = (AtStep, AtCollective, AtWrite, Preempt, DiskError, BadGradient)
_SHOWN_CHARACTERS_MAX: Final = 60


def save(plan: FaultPlan, path: str | os.PathLike[str]) -> None:
    with _within(f"cannot save {os.fspath(path)}"):
        data = _format(plan)
        # Finding out now beats finding out when the plan is needed.
        for index, (fault, loaded) in enumerate(zip(plan, _parse(data), strict=True)):
            if loaded != fault:
                raise ValueError(f"faults[{index}]: {fault!r} would load as {loaded!r}")
    try:
        _write_atomically(Path(path), data)
    except OSError as error:  # it may name the temporary file
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def load(path: str | os.PathLike[str]) -> FaultPlan:
    data = Path(path).read_bytes()
    with _within(os.fspath(path)):
        return _parse(data)


@contextmanager
def _within(place: str) -> Iterator[None]:
    """Makes errors say where, from the outside in."""
    try:
        yield
    except FieldError as error:
        raise ValueError(f'{place}: "{error.field}" {error.problem}') from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _fields(kind: Any) -> list[dataclasses.Field[Any]]:
    given = [field for field in dataclasses.fields(kind) if field.init]
    return sorted(given, key=lambda field: field.kw_only is True)


def _version_needed(fault: object) -> int:
    """A plan is saved in the oldest version that holds it, so that older releases open it."""
    return 2 if _new_in_version_2(fault) else 1


def _new_in_version_2(fault: object) -> str | None:
    used = (type(fault), type(getattr(fault, "at", None)), *getattr(fault, "kinds", ()))
    return next((kind.__name__ for kind in used if kind in _SINCE_VERSION_2), None)


# Writing


def _format(plan: FaultPlan) -> bytes:
    faults = []
    for index, fault in enumerate(plan):
        with _within(f"faults[{index}]"):
            faults.append(_encode(fault))
    parts = [f'"version": {max(map(_version_needed, plan), default=1)}']
    if plan.seed is not None:
        parts.append(f'"seed": {plan.seed}')
    parts.append(f'"faults": {_one_per_line(faults)}')
    if plan.schedule:
        parts.append(f'"schedule": {_one_per_line(plan.schedule)}')
    # The escape of a lone surrogate is the same in Python and in JSON.
    return ("{\n  " + ",\n  ".join(parts) + "\n}\n").encode(errors="backslashreplace")


def _one_per_line(entries: Sequence[object]) -> str:
    lines = [f"\n    {json.dumps(entry, ensure_ascii=False)}" for entry in entries]
    return f"[{','.join(lines)}\n  ]" if lines else "[]"


def _encode(value: object) -> object:
    if isinstance(value, _FAULTS + _TRIGGERS):
        return {"kind": type(value).__name__} | {
            field.name: _encode(getattr(value, field.name))
            for field in _fields(value)
            if getattr(value, field.name) != field.default
        }
    if isinstance(value, Exception):
        return _encode_error(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple):
        return [kind.__name__ for kind in value]
    return value


def _encode_error(error: Exception) -> dict[str, object]:
    kind = type(error)
    entry: dict[str, object] = {
        "type": f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    }
    # Unlike `args`, what pickle would use includes an OSError's file name.
    recipe = error.__reduce__()
    args = list(recipe[1] if recipe[0] is kind else error.args)
    try:
        json.dumps(args, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError(f"error: JSON cannot hold the arguments of {error!r}") from None
    if len(args) == 1 and isinstance(args[0], str):
        entry["message"] = args[0]
    elif args:
        entry["args"] = args
    return entry


def _write_atomically(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(data)
        return
    path = path.resolve()  # nor a link
    draft = path.with_name(f".plan-{os.getpid()}-{threading.get_ident()}.tmp")
    try:
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


# Reading


class _Object(dict[str, Any]):
    """Remembers repeated keys, to be reported once it is known which entry has them."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]


def _parse(data: bytes) -> FaultPlan:
    top = _object(_parse_json(data), '{"version": 1, "faults": [...]}')
    _check_version(top)  # first, since a newer version explains whatever else looks wrong
    _check_fields(top, ("version", "seed", "faults", "schedule"), required=("version", "faults"))
    faults = []
    for index, entry in enumerate(_list(top, "faults")):
        with _within(f"faults[{index}]"):
            faults.append(_decode(entry, _FAULTS, '{"kind": "Crash", "on": {"gpus": 1}}'))
            if (needed := _version_needed(faults[-1])) > top["version"]:
                raise ValueError(f'{_new_in_version_2(faults[-1])} needs "version": {needed}')
    return FaultPlan(faults, top.get("seed"), _list(top, "schedule"))


def _parse_json(data: bytes) -> object:
    try:
        # Given bytes, json tells UTF-8 from UTF-16 and skips a BOM.
        return json.loads(data, object_pairs_hook=_Object, parse_int=_whole_number)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except RecursionError:
        raise ValueError("not a fault plan: it is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(_explain_syntax(error)) from None


def _whole_number(digits: str) -> int | float:
    # One too big for a float reads as infinity, which every field refuses by name.
    return float(digits) if abs(float(digits)) == float("inf") else int(digits)


def _explain_syntax(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "the file is empty"
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and rest.startswith(("]", "}")):
        error = json.JSONDecodeError("JSON allows no trailing comma", error.doc, len(before) - 1)
    problem = error.msg.removesuffix(" at").removesuffix(" starting")
    if rest.startswith(("//", "/*", "#")):
        problem = "JSON allows no comments"
    elif rest.startswith(tuple("'\u2018\u2019\u201c\u201d")):
        problem = 'JSON needs straight double quotes (")'
    return f"line {error.lineno}, column {error.colno}: {problem}"


def _check_version(top: _Object) -> None:
    version = top.get("version", VERSION)
    if type(version) is not int or version < 1:
        raise ValueError(f'"version" must be a whole number from 1 up, not {_show(version)}')
    if version > VERSION:
        raise ValueError(
            f'"version" is {version}, but this release reads up to {VERSION}; upgrade Monarch'
        )


def _decode(value: object, kinds: Sequence[type], example: str) -> Any:
    entry = _object(value, example)
    if "kind" not in entry:
        close = difflib.get_close_matches("kind", list(entry), n=1)
        raise ValueError('missing field "kind"' + (f'; is "{close[0]}" a typo?' if close else ""))
    kind = _kind(entry["kind"], kinds, "kind")
    fields = _fields(kind)
    required = [f.name for f in fields if f.default is dataclasses.MISSING or f.name == "factor"]
    _check_fields(entry, ["kind", *(field.name for field in fields)], required)
    given = {name: value for name, value in entry.items() if name != "kind"}
    if isinstance(given.get("on"), dict):
        with _within("on"):
            _object(given["on"], '{"gpus": 1}')
    if isinstance(given.get("at"), dict):
        with _within("at"):
            given["at"] = _decode(given["at"], _TRIGGERS, '{"kind": "AtMessage", "n": 3}')
    if given.get("error") is not None:
        with _within("error"):
            given["error"] = _decode_error(given["error"])
    if "kinds" in given:
        given["kinds"] = [_kind(name, KINDS, "kinds") for name in _list(entry, "kinds")]
    return kind(**given)


def _kind(name: object, kinds: Sequence[type], field: str) -> type:
    for kind in kinds:
        if isinstance(name, str) and name.strip().lower() == kind.__name__.lower():
            return kind
    hint = _suggest(str(name), [kind.__name__ for kind in kinds])
    raise ValueError(f'"{field}" cannot be {_show(name)}; {hint}')


def _decode_error(value: object) -> Exception:
    entry = _object(value, '{"type": "ValueError", "message": "bad batch"}')
    _check_fields(entry, ("type", "message", "args"), required=("type",))
    args = _list(entry, "args")
    if "message" in entry:
        if "args" in entry:
            raise ValueError('give "message" or "args", not both')
        if not isinstance(entry["message"], str):
            raise ValueError(f'"message" must be text, not {_show(entry["message"])}')
        args = [entry["message"]]
    kind = _error_type(entry["type"])
    try:
        return kind(*_plain(args))
    except Exception as error:
        field = "message" if "message" in entry else "args"
        raise ValueError(f'{entry["type"]} cannot be made from that "{field}": {error}') from None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in _object(value, "{}").items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _error_type(name: object) -> type[Exception]:
    if not isinstance(name, str):
        raise ValueError(f'"type" must be the name of an exception, not {_show(name)}')
    # Another process has another __main__, and importing a package's would run it.
    if {"__main__", "<locals>"} & set(name.replace(":", ".").split(".")):
        raise ValueError(
            f'"type" is {name}, which another process cannot import; '
            "define it at the top level of a module, or use a built-in exception"
        )
    try:
        kind = pkgutil.resolve_name(name if "." in name else f"builtins.{name}")
    except Exception as error:  # an import can raise anything
        if "." in name:
            raise ValueError(f'"type" is {_show(name)}, which cannot be found: {error}') from None
        hint = _suggest(name, _builtin_errors(), 'others need their module, as in "queue.Full"')
        raise ValueError(f'"type" is {_show(name)}, which is not built in; {hint}') from None
    if not _is_error_type(kind):
        raise ValueError(f'"type" is {_show(name)}, which is not a subclass of Exception')
    return kind


def _is_error_type(value: object) -> TypeGuard[type[Exception]]:
    return isinstance(value, type) and issubclass(value, Exception)


def _builtin_errors() -> list[str]:
    return [name for name, value in vars(builtins).items() if _is_error_type(value)]


def _object(value: object, example: str) -> _Object:
    if not isinstance(value, _Object):
        raise ValueError(f"expected an object such as {example}, not {_show(value)}")
    if value.repeated:
        raise ValueError(f"duplicate field {_show(value.repeated[0])}")
    return value


def _list(entry: _Object, field: str) -> list[Any]:
    value = entry.get(field, [])
    if not isinstance(value, list):
        raise ValueError(f'"{field}" must be a list, not {_show(value)}')
    return value


def _check_fields(entry: _Object, known: Sequence[str], required: Collection[str]) -> None:
    for name in entry:
        if name not in known:
            raise ValueError(f"unknown field {_show(name)}; {_suggest(name, known)}")
    for name in required:
        if name not in entry:
            hint = '; add "version": 1' if name == "version" else ""
            raise ValueError(f'missing field "{name}"{hint}')


def _suggest(wrong: str, names: Sequence[str], otherwise: str = "") -> str:
    by_lower_case = {name.lower(): name for name in names}
    if close := difflib.get_close_matches(wrong.lower(), by_lower_case, n=1):
        return f'did you mean "{by_lower_case[close[0]]}"?'
    return otherwise or f"expected one of {', '.join(names)}"


def _show(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS_MAX else f"{text[:_SHOWN_CHARACTERS_MAX]}..."

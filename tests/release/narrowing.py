"""Finds what a recorded surface allowed and a later one does not."""

import ast
from typing import NamedTuple

# These say how to find a name, and are no facts to compare.
_PLACES = {"import", "pickled_as"}
# These may gain items.
_SETS = {"is", "bases", "keys", "choices"}


def narrowings(old, new):
    """A line for each loss, which begins with the name that has suffered it."""
    lines = []
    for name, facts in old.items():
        problems = _changes(facts, new[name]) if name in new else ["it is gone"]
        lines += [f"{name}: {problem}" for problem in problems]
    return lines


def _changes(old, new):
    for item in new.get("requires", ()):
        if item not in old.get("requires", ()):
            yield f"it now requires {item}"
    for key, was in old.items():
        now = new.get(key)
        if key in _PLACES or key == "requires" or (key, was) == ("default", "..."):
            continue
        if key in _SETS:
            # An option that no longer has choices takes anything.
            kept = was if key == "choices" and now is None else now or ()
            yield from (f'"{key}" has lost {item}' for item in was if item not in kept)
        elif key == "signature" and now is not None:
            yield from (f"{it}: was {was}, is {now}" for it in _signature_changes(was, now))
        elif (now[: len(was)] if key == "fields" and now else now) != was:
            yield f'"{key}" was {was}, and is {now}'


class _Parameter(NamedTuple):
    name: str
    position: int | None
    by_keyword: bool
    default: str | None


def _parse(signature):
    """The named parameters, and whether there are *args and **kwargs."""
    args = ast.parse(f"def f{signature}: pass").body[0].args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
    named = [
        _Parameter(
            it.arg,
            index if it in positional else None,
            it not in args.posonlyargs,
            default and ast.unparse(default),
        )
        for index, (it, default) in enumerate(
            zip(positional + args.kwonlyargs, defaults, strict=True)
        )
    ]
    return named, args.vararg is not None, args.kwarg is not None


def _signature_changes(was, now):
    old, had_args, had_kwargs = _parse(was)
    new, has_args, has_kwargs = _parse(now)
    if had_args and not has_args:
        yield "*args is gone"
    if had_kwargs and not has_kwargs:
        yield "**kwargs is gone"
    added = list(new)
    for before in old:
        key = "name" if before.by_keyword else "position"
        after = next((it for it in added if getattr(it, key) == getattr(before, key)), None)
        if after is None:
            if before.by_keyword or not has_args:  # otherwise *args takes the same calls
                yield f"{before.name} is gone"
            continue
        added.remove(after)
        if before.position not in (None, after.position):
            yield f"{before.name} has lost its position"
        if before.by_keyword and not after.by_keyword:
            yield f"{before.name} is no longer a keyword"
        if had_kwargs and after.by_keyword and not before.by_keyword:
            yield f"{after.name} takes a keyword from **kwargs"
        if before.default is not None and after.default is None:
            yield f"{before.name} has lost its default"
        elif before.default not in (None, "...", after.default):
            yield f"{before.name} has another default"
    for it in added:
        if it.default is None:
            yield f"{it.name} is new and required"
        elif had_args and it.position is not None:
            yield f"{it.name} takes a position from *args"

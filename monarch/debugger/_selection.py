"""The arguments of `attach` and `cast`, and which ranks they mean."""

import re
from collections.abc import Callable
from typing import Final, NamedTuple

from monarch.debugger._parked_ranks import ParkedRank, Pause

_ACTOR: Final = r"""(?:(?P<actor>"[^"]*"|'[^']*'|\S+)\s+)??"""
_ATTACH: Final = re.compile(_ACTOR + r"(?P<ranks>\d{1,18})")
_CASTS: Final = (
    re.compile(_ACTOR + r"ranks\s*\((?P<ranks>(?:[^()]|\([^()]*\))*)\)\s*+(?P<command>.*)"),
    re.compile(_ACTOR + r"(?P<ranks>\*|[\d:]++(?:\s*,\s*[\d:]+)*+)(?:\s++|$)(?P<command>.*)"),
)
_INDICES: Final = re.compile(r"(\d{0,18})(?::(\d{0,18})(?::(\d{0,18}))?)?")
# It starts only after a comma, or a search would try again at each letter of a long word.
_DIMENSION: Final = re.compile(r"(?<![^,])([^=,()]+)=(?:\(([^()]*)\)|([^=,()]*))(?:,|$)")
_NO_END: Final = 1 << 62


class BadInput(Exception):
    """What the user typed cannot be done. The console says why, and asks again."""


class Selection(NamedTuple):
    actor: str | None
    text: str
    includes: Callable[[ParkedRank], bool]

    def among(self, pauses: list[Pause]) -> list[Pause]:
        if not pauses:
            raise BadInput("no rank is parked")
        if self.actor is not None:
            named = [p for p in pauses if self.actor in (p.report.place.actor_name, p.report.mesh)]
            if not named:
                raise BadInput(f"no actor named {self.actor} is parked; try {_names(pauses)}")
            pauses = named
        chosen = [pause for pause in pauses if self.includes(pause.report.place)]
        if not chosen:
            raise BadInput(f"no parked rank matches {self.text}; `list` shows those that are")
        if len({pause.report.mesh for pause in chosen}) > 1:
            raise BadInput(f"{self.text} is ambiguous; put the actor before it: {_names(chosen)}")
        return chosen


def labels(pauses: list[Pause]) -> dict[str, str]:
    """What to call each mesh: by its actor's name, unless another has that name too."""
    names = {pause.report.mesh: pause.report.place.actor_name for pause in pauses}
    taken = list(names.values())
    return {mesh: name if taken.count(name) == 1 else mesh for mesh, name in names.items()}


def parse_attach(arguments: str) -> Selection:
    if match := _ATTACH.fullmatch(arguments):
        return _selection(match)
    raise BadInput("usage: attach [ACTOR] RANK")


def parse_cast(arguments: str) -> tuple[Selection, str]:
    match = _CASTS[0].fullmatch(arguments) or _CASTS[1].fullmatch(arguments)
    if match and match["command"]:
        return _selection(match), match["command"]
    raise BadInput("usage: cast [ACTOR] ranks(SELECTION) COMMAND")


def _names(pauses: list[Pause]) -> str:
    return " or ".join(labels(pauses).values())


def _selection(match: re.Match[str]) -> Selection:
    actor = match["actor"] and match["actor"].strip("'\"")
    text = "".join(match["ranks"].split())
    if "=" not in text:
        ranks = _indices(text)
        return Selection(actor, text, lambda place: ranks(place.rank))
    if _DIMENSION.sub("", text):
        raise BadInput(f"{text} is not a selection like gpus=0:4,hosts=(0,2)")
    wanted = [(label, _indices(many or one)) for label, many, one in _DIMENSION.findall(text)]

    def includes(place: ParkedRank) -> bool:
        return all(label in place.coords and has(place.coords[label]) for label, has in wanted)

    return Selection(actor, text, includes)


def _indices(text: str) -> Callable[[int], bool]:
    ranges = []
    for part in text.replace("*", ":").split(","):
        match = _INDICES.fullmatch(part) if part else None
        if match is None or int(match[3] or 1) == 0:
            raise BadInput(f"{part!r} is neither an index nor a range like start:stop:step")
        start = int(match[1] or 0)
        stop = start + 1 if match[2] is None else int(match[2] or _NO_END)
        ranges.append(range(start, stop, int(match[3] or 1)))
    return lambda index: any(index in indices for indices in ranges)

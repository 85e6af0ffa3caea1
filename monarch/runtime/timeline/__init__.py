"""A trace as a file to look at: Perfetto's JSON, or a self-contained page."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Final

from monarch.runtime.timeline import model, page, perfetto

if TYPE_CHECKING:
    from monarch.runtime.trace import Event

_RENDERERS: Final = {".html": page.render, ".json": perfetto.render}


def check_path(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in _RENDERERS:
        raise ValueError(
            f"cannot save a trace as {os.fspath(path)!r}: "
            "the name must end in .html (a timeline) or .json (for Perfetto)"
        )


def save(events: Iterable["Event"], dropped: int, path: str | os.PathLike[str]) -> None:
    """`dropped` counts the events that came before `events`."""
    check_path(path)
    render = _RENDERERS[Path(path).suffix.lower()]
    Path(path).write_text(render(model.build(events, dropped)), encoding="utf-8")

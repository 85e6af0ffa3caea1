"""A trace as a file to look at: Perfetto's JSON, or a self-contained page.

Threads: that of whoever saves a trace.

Lock: nothing here touches a node's state, so it is not needed.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from monarch.runtime.observe.event import Event
from monarch.runtime.observe.timeline import model, page, perfetto
from monarch.runtime.observe.timeline.page import with_shared_parts
from monarch.runtime.settings import check_trace_path

__all__ = ["save", "with_shared_parts"]

_RENDERERS: Final = {".html": page.render, ".json": perfetto.render}


def save(events: Iterable[Event], dropped: int, path: str | os.PathLike[str]) -> None:
    """`dropped` counts the events that came before `events`."""
    check_trace_path(path)
    render = _RENDERERS[Path(path).suffix.lower()]
    Path(path).write_text(render(model.build(events, dropped)), encoding="utf-8")

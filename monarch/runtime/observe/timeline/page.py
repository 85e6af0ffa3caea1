"""The timeline as one HTML file: page.html, with the data filled in."""

import json
from importlib import resources

from monarch.runtime.observe.timeline.model import Timeline


def render(timeline: Timeline) -> str:
    # With no "<" left, nothing in the data can end its script element.
    data = json.dumps(_data(timeline), separators=(",", ":")).replace("<", "\\u003c")
    return with_shared_parts(_read("page.html")).replace("{{data}}", data)


def with_shared_parts(template: str) -> str:
    """Fills in the style and the functions that the dashboard has too."""
    for name in ("shared.css", "shared.js"):
        template = template.replace(f"{{{{{name}}}}}", _read(name))
    return template


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _data(timeline: Timeline) -> dict[str, object]:
    """Rows, not objects, and each text once, to keep the file small. page.html unpacks them."""
    swimlanes = {swimlane: number for number, swimlane in enumerate(timeline.swimlanes)}
    texts: dict[str, int] = {}

    def text(value: str) -> int:
        return texts.setdefault(value, len(texts))

    return {
        "start": timeline.start_ns,
        "end": timeline.end_ns,
        "events": timeline.events,
        "dropped": timeline.dropped,
        "swimlanes": [
            {
                "name": swimlane.name,
                "lives": [[x.start_ns, x.end_ns, x.proc, x.ending] for x in swimlane.lives],
                "waits": [[x.start_ns, x.end_ns, text(x.what)] for x in swimlane.waits],
                "calls": [
                    [x.start_ns, x.end_ns, text(x.endpoint), text(x.outcome), x.row]
                    + ([swimlanes[x.request.source], x.request.arrived_ns] if x.request else [])
                    for x in swimlane.calls
                ],
            }
            for swimlane in timeline.swimlanes
        ],
        "messages": [
            [
                x.sent_ns,
                x.arrived_ns,
                text(x.what),
                swimlanes[x.source],
                swimlanes[x.target],
                +x.is_reply,
            ]
            + ([x.call.row] if x.call else [])
            for x in timeline.messages
        ],
        "marks": [
            {
                "kind": mark.kind,
                "start": mark.time_ns,
                "text": mark.text,
                "procs": [hit.proc for hit in mark.hits],
                "hits": [
                    [swimlanes[swimlane], hit.end_ns]
                    for hit in mark.hits
                    for swimlane in hit.swimlanes
                ],
            }
            for mark in timeline.marks
        ],
        "texts": list(texts),
    }

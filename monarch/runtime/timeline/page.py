"""The timeline as one HTML file: page.html, with the data filled in."""

import json
from importlib import resources

from monarch.runtime.timeline.model import Timeline


def render(timeline: Timeline) -> str:
    # With no "<" left, nothing in the data can end its script element.
    data = json.dumps(_data(timeline), separators=(",", ":")).replace("<", "\\u003c")
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return template.replace("{{data}}", data)


def _data(timeline: Timeline) -> dict[str, object]:
    """Rows, not objects, and each text once, to keep the file small. page.html unpacks them."""
    lanes = {lane: number for number, lane in enumerate(timeline.lanes)}
    texts: dict[str, int] = {}

    def text(value: str) -> int:
        return texts.setdefault(value, len(texts))

    return {
        "start": timeline.start_ns,
        "end": timeline.end_ns,
        "events": timeline.events,
        "dropped": timeline.dropped,
        "lanes": [
            {
                "name": lane.name,
                "lives": [[x.start_ns, x.end_ns, x.proc, x.ending] for x in lane.lives],
                "waits": [[x.start_ns, x.end_ns, text(x.what)] for x in lane.waits],
                "calls": [
                    [x.start_ns, x.end_ns, text(x.endpoint), text(x.outcome), x.row]
                    + ([lanes[x.request.source], x.request.arrived_ns] if x.request else [])
                    for x in lane.calls
                ],
            }
            for lane in timeline.lanes
        ],
        "messages": [
            [x.sent_ns, x.arrived_ns, text(x.what), lanes[x.source], lanes[x.target], +x.is_reply]
            + ([x.call.row] if x.call else [])
            for x in timeline.messages
        ],
        "marks": [
            {
                "kind": mark.kind,
                "start": mark.time_ns,
                "text": mark.text,
                "procs": [hit.proc for hit in mark.hits],
                "hits": [[lanes[lane], hit.end_ns] for hit in mark.hits for lane in hit.lanes],
            }
            for mark in timeline.marks
        ],
        "texts": list(texts),
    }

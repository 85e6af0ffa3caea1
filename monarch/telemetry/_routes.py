"""What each of the servers offers."""

import json
import math
from collections.abc import Callable
from http import HTTPStatus
from importlib import resources
from typing import Any, Final

from monarch.runtime.observe import timeline
from monarch.telemetry import _views
from monarch.telemetry._history import History, QueryError
from monarch.telemetry._live import Live, Unavailable
from monarch.telemetry._server import Request, Response, Routes

_PROMETHEUS_TEXT: Final = "text/plain; version=0.0.4; charset=utf-8"


def for_metrics(metrics: Callable[[], str]) -> Routes:
    def scrape(_: Request) -> Response:
        try:
            return Response(metrics(), _PROMETHEUS_TEXT)
        except ModuleNotFoundError as error:
            return Response(str(error), status=HTTPStatus.NOT_IMPLEMENTED)

    return {"GET metrics": scrape}


def for_admin(live: Live) -> Routes:
    return {"GET tree": _as_json(lambda _: live.tree())}


def for_dashboard(history: History, live: Live) -> Routes:
    template = resources.files(__package__).joinpath("dashboard.html").read_text(encoding="utf-8")
    page = Response(timeline.with_shared_parts(template), "text/html; charset=utf-8")

    def overview(_: Request) -> object:
        with history._reading() as db:
            return _views.overview(db)

    def actor(request: Request) -> object:
        with history._reading() as db:
            return _views.actor(db, *_seat(request))

    def stacks(request: Request) -> object:
        with history._reading() as db:
            names = _views.names_of(db, *_seat(request))
        return live.stacks(*names)

    def query(request: Request) -> object:
        try:
            sql = json.loads(request.body)["sql"]
        except (ValueError, KeyError, TypeError, RecursionError):
            sql = None
        if not isinstance(sql, str):
            raise QueryError('the body must be JSON such as {"sql": "SELECT * FROM failures"}')
        return {"rows": [for_json(row) for row in history.query(sql)["rows"]]}

    return {
        "GET ": lambda _: page,
        "GET overview": _as_json(overview),
        "GET actor": _as_json(actor),
        "GET stacks": _as_json(stacks),
        "POST query": _as_json(query),
        **for_admin(live),
    }


def for_json(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has neither bytes nor infinities."""

    def plain(value: object) -> object:
        if isinstance(value, float) and math.isinf(value):
            return str(value)
        return value.hex() if isinstance(value, bytes) else value

    return {column: plain(value) for column, value in row.items()}


def _seat(request: Request) -> tuple[int, int]:
    try:
        return int(request.parameters["mesh"]), int(request.parameters["rank"])
    except (KeyError, ValueError):
        raise QueryError("mesh and rank must be numbers") from None


def _as_json(answer: Callable[[Request], object]) -> Callable[[Request], Response]:
    def route(request: Request) -> Response:
        try:
            value, status = answer(request), HTTPStatus.OK
        except QueryError as error:
            value, status = {"error": str(error)}, HTTPStatus.BAD_REQUEST
        except Unavailable as error:
            value, status = {"error": str(error)}, HTTPStatus.SERVICE_UNAVAILABLE
        return Response(json.dumps(value, separators=(",", ":")), "application/json", status)

    return route

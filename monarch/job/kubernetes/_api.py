"""One namespace of an API server, as JSON.

Requests go over the official client's connections and credentials. Its generated methods and models
are left out: they differ from release to release, and refuse fields that a newer server has.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Any, Final
from urllib.parse import quote, urlencode

from monarch.job._errors import JobError
from monarch.job.kubernetes._config import library

Json = dict[str, Any]

PAGE_ITEMS = 250
WATCH_S = 120  # after which the server ends a watch, so that one that has gone dead is noticed
_CONNECT_S: Final = 10.0
_ANSWER_S: Final = 40.0
_RETRIES: Final = 3
_GROUPS: Final = {"statefulsets": "apps"}


class Refusal(JobError):
    """The server answered, and not with success."""

    def __init__(self, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.status = status


def authorization(configuration: Any) -> dict[str, str]:
    """Asked anew for each request, since the client renews credentials as they expire."""
    settings = configuration.auth_settings().values()
    return {each["key"]: each["value"] for each in settings if each["value"]}


def explanation(body: bytes | None) -> str:
    """Of the body of a refusal."""
    text = (body or b"").decode(errors="replace").strip()
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(text)["message"])
    return text[:500]


class Api:
    def __init__(self, configuration: Any, namespace: str) -> None:
        self.configuration = configuration
        self.namespace = namespace
        self._pool = library().client.ApiClient(configuration).rest_client.pool_manager

    def create(self, resource: str, body: Json) -> Json:
        # Or the server would drop a misspelt field, with only a warning.
        query = {"fieldValidation": "Strict"}
        return self._json("create", resource, self._path(resource), query, "POST", body)

    def get(self, resource: str, name: str) -> Json | None:
        try:
            return self._json("get", resource, self._path(resource, name))
        except Refusal as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    def delete(self, resource: str, name: str, uid: str | None) -> None:
        """With all that it owns. With a `uid`, another object of that name is left alone."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
        try:
            self._json("delete", resource, self._path(resource, name), {}, "DELETE", options)
        except Refusal as refusal:
            if refusal.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    def list(self, resource: str, **selectors: str) -> tuple[list[Json], str]:
        """All the items, and the version from which to watch."""
        items: list[Json] = []
        query = first = {**selectors, "limit": str(PAGE_ITEMS)}
        while True:
            try:
                page = self._json("list", resource, self._path(resource), query)
            except Refusal as refusal:
                if refusal.status != HTTPStatus.GONE or query is first:
                    raise
                items, query = [], first
                continue
            items += page.get("items") or ()
            if not (more := page["metadata"].get("continue")):
                return items, page["metadata"]["resourceVersion"]
            query = {**first, "continue": more}

    def watch(self, resource: str, version: str, **selectors: str) -> Iterator[tuple[str, Json]]:
        """Events, until the server ends the watch. A Refusal of GONE if `version` is too old."""
        query = {**selectors, "resourceVersion": version, "timeoutSeconds": str(WATCH_S)}
        query |= {"watch": "true", "allowWatchBookmarks": "true"}
        path, rest = self._path(resource), b""
        with self._request("watch", resource, path, query, extra_s=WATCH_S) as response:
            for data in response.stream(None):
                *lines, rest = (rest + data).split(b"\n")
                for event in map(json.loads, filter(None, lines)):
                    if event["type"] == "ERROR":
                        status = event["object"]
                        raise self._refusal("watch", resource, status["code"], status["message"])
                    yield event["type"], event["object"]

    def log(self, pod: str, container: str, previous: bool, lines: int) -> str:
        query = {"container": container, "previous": str(previous).lower(), "tailLines": str(lines)}
        with self._request("get", "pods/log", f"{self._path('pods', pod)}/log", query) as response:
            return str(response.read().decode(errors="replace"))

    def require(self, permissions: Iterable[tuple[str, str]]) -> None:
        """Names all the missing ones at once, before anything is made that could not be deleted."""
        if missing := [" ".join(each) for each in permissions if not self._allows(*each)]:
            raise Refusal(
                f"you lack permission to {', '.join(missing)} in namespace {self.namespace}."
                " docs/kubernetes.md has a Role that gives what a job needs",
                HTTPStatus.FORBIDDEN,
            )

    def _allows(self, verb: str, resource: str) -> bool:
        kind, _, part = resource.partition("/")
        wanted = {"namespace": self.namespace, "verb": verb, "group": _GROUPS.get(kind, "")}
        review = {"spec": {"resourceAttributes": wanted | {"resource": kind, "subresource": part}}}
        reviews = "selfsubjectaccessreviews"
        try:
            answer = self._json(
                "create", reviews, f"/apis/authorization.k8s.io/v1/{reviews}", {}, "POST", review
            )
        except Refusal as refusal:
            if refusal.status == HTTPStatus.UNAUTHORIZED:
                raise
            return True  # the request itself will tell
        return bool(answer["status"]["allowed"])

    def _path(self, resource: str, name: str = "") -> str:
        root = f"/apis/{_GROUPS[resource]}/v1" if resource in _GROUPS else "/api/v1"
        return f"{root}/namespaces/{self.namespace}/{resource}/{quote(name, '')}".rstrip("/")

    def _json(self, verb: str, resource: str, *request: Any) -> Json:
        with self._request(verb, resource, *request) as response:
            answer: Json = json.loads(response.read())
            return answer

    @contextlib.contextmanager
    def _request(
        self,
        verb: str,
        resource: str,
        path: str,
        query: dict[str, str] | None = None,
        method: str = "GET",
        body: Json | None = None,
        extra_s: float = 0.0,
    ) -> Iterator[Any]:
        import urllib3

        server = self.configuration.host.rstrip("/")
        headers = {"Accept": "application/json, */*", "Content-Type": "application/json"}
        busy = (HTTPStatus.TOO_MANY_REQUESTS, 500, 502, 503, 504)
        try:
            response = self._pool.urlopen(
                method,
                f"{server}{path}?{urlencode(query or {})}",
                body=None if body is None else json.dumps(body).encode(),
                headers=headers | {"User-Agent": "monarch"} | authorization(self.configuration),
                timeout=urllib3.Timeout(connect=_CONNECT_S, read=_ANSWER_S + extra_s),
                # A POST is sent again only if it cannot have arrived.
                retries=urllib3.Retry(
                    _RETRIES, backoff_factor=0.25, status_forcelist=busy, raise_on_status=False
                ),
                preload_content=False,
            )
            try:
                if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                    why = explanation(response.read()) or response.reason
                    raise self._refusal(verb, resource, response.status, why)
                yield response
            finally:
                if not response.isclosed():  # the rest of this answer would be taken for the next
                    response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError) as error:
            why = getattr(error, "reason", None) or error
            raise JobError(f"cannot reach Kubernetes at {server}: {why}") from None
        except json.JSONDecodeError:
            raise JobError(f"what answers at {server} is not a Kubernetes API server") from None

    def _refusal(self, verb: str, resource: str, status: int, why: str) -> Refusal:
        if status == HTTPStatus.UNAUTHORIZED:
            server = self.configuration.host
            return Refusal(
                f"Kubernetes at {server} does not accept your credentials: {why}", status
            )
        where = f"in namespace {self.namespace}"
        return Refusal(f"Kubernetes refused to {verb} {resource} {where}: {why}", status)

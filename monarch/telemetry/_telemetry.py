"""Turning telemetry on, and the handle that a script then holds."""

import dataclasses
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monarch._public import public
from monarch.actor import _backend_choice
from monarch.runtime.proc import Proc
from monarch.runtime.settings import TELEMETRY_PATH
from monarch.runtime.util import report
from monarch.telemetry import _logs
from monarch.telemetry._config import MeshAdminConfig, TelemetryConfig
from monarch.telemetry._history import History
from monarch.telemetry._probe import Probe

if TYPE_CHECKING:
    from monarch.telemetry._server import Server
    from monarch.telemetry._store import Store


@public("monarch.telemetry")
class Telemetry(History):
    """The telemetry of the running job, as `start` gives it. Its queries first wait a moment for
    each proc's latest records, and still work once the job has ended.

    Attributes:
        path: The history's file, or None if it is in memory.
        metrics_url: Where Prometheus can scrape the job.
        dashboard_url: The dashboard, if it was asked for.
        admin_url: The live tree of hosts, procs and actors as JSON, if there is a dashboard or
            `enable_admin` asked for it. In a simulation nothing listens, and each URL is None.
    """

    def __init__(self, _proc: Proc, _config: TelemetryConfig, _allocation: str | None) -> None:
        from monarch.telemetry._collector import Collector

        store = _open_store(_proc, _config, _allocation)
        self.path = store.path
        self.metrics_url: str | None = None
        self.dashboard_url: str | None = None
        self.admin_url: str | None = None
        self._uri = store.uri if store.path is None else f"{store.uri}?mode=ro"
        self._proc = _proc
        self._collector = Collector(_proc, store, _config, _allocation)
        self._probe = watch(_proc)
        _logs.keep_forwarded_lines(_proc, self._probe)

    def metrics(self) -> str:
        """Returns the job's metrics as they are now, in Prometheus's text format.

        Raises:
            ModuleNotFoundError: The `telemetry` extra is not installed.
        """
        self._collector.catch_up()
        return self._collector.metrics()

    def __repr__(self) -> str:
        return f"<Telemetry in {self.path or 'memory'}>"

    def __reduce__(self) -> Any:
        raise TypeError("a job's Telemetry stays in its controller; open its file with History")

    def _table(self, sql: str, parameters: Any, timeout_s: float) -> Any:
        self._collector.catch_up()
        return super()._table(sql, parameters, timeout_s)


def start(config: TelemetryConfig | None = None) -> Telemetry:
    """Turns telemetry on for this script's job, unless it is on already, and returns it.

    Call it before spawning procs, since only those that start later report. It starts the
    controller if no mesh has, so on a cluster call it after `attach_to_workers`.

    Args:
        config: The options. If telemetry is on already they replace its own, apart from `path`.

    Raises:
        ValueError: The history's path holds something else.
        OSError: That path cannot be written, or an address cannot be listened on.
        RuntimeError: It was called in a proc other than the controller.
    """
    if not isinstance(config, TelemetryConfig | None):
        raise TypeError(f"start takes a TelemetryConfig, not {config!r:.100}")
    return controllers_switch().turn_on(config)


def controllers_switch() -> "Switch":
    proc = _backend_choice.latest().proc
    if proc.id != proc.controller:
        raise RuntimeError("telemetry is turned on and queried in the controller, not in its procs")
    return proc.feature(Switch)


def heed_setting(proc: Proc) -> None:
    if proc.id == proc.controller:
        proc.feature(Switch).turn_on(None)
    else:
        watch(proc)


def watch(proc: Proc) -> Probe:
    _logs.capture()
    return proc.feature(Probe)


class Switch:
    """What a controller has turned on, and the end of it."""

    def __init__(self, proc: Proc) -> None:
        self._proc = proc
        self._listens = not proc.backend.inspector.must_not_disturb
        self._telemetry: Telemetry | None = None
        self._servers: dict[str, Server] = {}
        self._admin_url: str | None = None
        proc.before_exit.append(self._close)
        proc.backend.inspector.at_close(self._close)

    def turn_on(self, config: TelemetryConfig | None, allocation: str | None = None) -> Telemetry:
        if self._telemetry is not None and config is None:
            return self._telemetry
        config = dataclasses.replace(config or TelemetryConfig())
        if (telemetry := self._telemetry) is None:
            if unwatched := [owned.roster.name for owned in self._proc.owned.procs.values()]:
                warnings.warn(
                    f"telemetry will lack the calls in {', '.join(unwatched)}: turn it on before"
                    " spawning procs",
                    stacklevel=3,
                )
            telemetry = self._telemetry = Telemetry(self._proc, config, allocation)
        elif config.path is not None and Path(config.path).absolute() != telemetry.path:
            where = telemetry.path or "memory"
            warnings.warn(f"this job's history is already in {where}, and stays", stacklevel=3)
        telemetry._collector.config = config
        if self._listens:
            self._listen(telemetry, config)
        return telemetry

    def _listen(self, telemetry: Telemetry, config: TelemetryConfig) -> None:
        from monarch.telemetry import _live, _routes
        from monarch.telemetry._server import Server

        def serve(name: str, host: str, port: int, routes: Any, has_secret: bool) -> bool:
            """False if it is served there already."""
            if (old := self._servers.get(name)) and old.wanted == (host, port):
                return False
            self._servers[name] = Server(host, port, routes, has_secret)
            if old:
                old.close()
            return True

        _live.offer_to_commands()
        routes = _routes.for_metrics(telemetry._collector.metrics)
        serve("metrics", config.metrics_host, config.metrics_port, routes, has_secret=False)
        telemetry.metrics_url = f"{self._servers['metrics'].url}metrics"
        telemetry._collector.run.metrics_url = telemetry.metrics_url
        if config.include_dashboard:
            assert telemetry.path is not None
            routes = _routes.for_dashboard(History(telemetry.path), _live.Local(self._proc))
            if serve("dashboard", config.dashboard_host, config.dashboard_port, routes, True):
                telemetry.dashboard_url = self._servers["dashboard"].url
                report(f"monarch: the dashboard is at {telemetry.dashboard_url}")
        telemetry.admin_url = self._admin_url or (
            telemetry.dashboard_url and f"{telemetry.dashboard_url}tree"
        )

    def serve_admin(self, config: MeshAdminConfig) -> str | None:
        if self._listens and self._admin_url is None:
            from monarch.telemetry import _live, _routes
            from monarch.telemetry._server import Server

            routes = _routes.for_admin(_live.Local(self._proc))
            server = self._servers["admin"] = Server(*config._place(), routes, has_secret=True)
            self._admin_url = f"{server.url}tree"
            if self._telemetry is not None:
                self._telemetry.admin_url = self._admin_url
        return self._admin_url

    def _close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()
        if self._telemetry is not None:
            self._telemetry._probe.close()
            self._telemetry._collector.close()


def _open_store(proc: Proc, config: TelemetryConfig, allocation: str | None) -> "Store":
    import sqlite3
    import tempfile

    from monarch.telemetry._store import Store

    setting = proc.settings.telemetry
    chosen = config.path or (setting if isinstance(setting, str) else None)
    if chosen is None and proc.backend.inspector.must_not_disturb:
        return Store(None, allocation)
    path = Path(chosen or TELEMETRY_PATH).absolute()
    try:
        return Store(path, allocation)
    except ValueError as error:
        problem = str(error)
        if chosen is not None:
            raise
    except (OSError, sqlite3.Error) as error:
        problem = f"telemetry cannot write {path}: {getattr(error, 'strerror', None) or error}"
        if chosen is not None:
            raise OSError(problem) from None
    path = Path(tempfile.mkdtemp(prefix="monarch-telemetry-"), path.name)
    report(f"monarch: {problem}. Its history is {path}")
    return Store(path, allocation)

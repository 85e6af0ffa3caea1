"""The `monarch` command."""

import contextlib
import functools
import io
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from monarch import config
from monarch.cli import _debug, _doctor, _estimate, _jobs, _status, _telemetry, _worker
from monarch.cli._options import check_output, check_script, parse_time
from monarch.cli._output import Commands, echo
from monarch.cli._scratch import Scratch
from monarch.cli._script import Script
from monarch.faults.kinds import KINDS, Fault
from monarch.faults.plan import FaultPlan
from monarch.runtime.errors import headline


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Runs Monarch scripts: simulated, in search of a bug, or for real under a fault plan.

    Options come before the script; what follows it is the script's.
    """


for _module in (_debug, _doctor, _estimate, _jobs, _status, _telemetry, _worker):
    for _command in _module.COMMANDS:
        main.add_command(_command)


def _script_command(function: Callable[..., None]) -> click.Command:
    """`function` gets a `Script` for the parameters that all these commands share."""

    @click.argument("script")
    @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
    @click.option("--nproc-per-node", type=click.IntRange(1), help="As torchrun: ranks on a host.")
    @click.option("--nnodes", type=click.IntRange(1), help="As torchrun: hosts.")
    @click.option("--max-restarts", type=click.IntRange(0), help="As torchrun: restarts allowed.")
    @click.option("-m", "--module", is_flag=True, help="As torchrun: SCRIPT is a module's name.")
    @click.option(
        "--scratch",
        type=click.Path(file_okay=False),
        metavar="DIR",
        help="The folder that the job writes. Each run gets a fresh copy.",
    )
    @click.option(
        "--same",
        type=click.Path(dir_okay=False),
        metavar="FILE",
        help="Fail if this file in DIR differs from an undisturbed run's.",
    )
    @functools.wraps(function)
    def command(
        script: str,
        arguments: tuple[str, ...],
        module: bool,
        scratch: str | None,
        same: str | None,
        **options: Any,
    ) -> None:
        check_script(script, module)
        if same is not None and scratch is None:
            raise click.UsageError("--same needs --scratch, the folder that holds the file")
        sizes = {name: options.pop(name) for name in ("nproc_per_node", "nnodes", "max_restarts")}
        ranks = {name: size for name, size in sizes.items() if size is not None}
        given = {**ranks, "scratch": scratch, "same": same}
        given |= {name: options.get(name) for name in ("step_time", "isolation", "durability")}
        flags = [
            word
            for name, value in given.items()
            if value is not None
            for word in (f"--{name.replace('_', '-')}", str(value))
        ]
        program = Script(
            script,
            arguments,
            module,
            ranks if ranks or module else None,
            None if scratch is None else Scratch(scratch, same, "." if module else script),
            (*flags, *["-m"] * module),
        )
        function(program, **options)

    return main.command(context_settings={"allow_interspersed_args": False})(command)


def _load_plan(_: object, __: object, path: str | None) -> FaultPlan:
    try:
        return FaultPlan() if path is None else FaultPlan.load(path)
    except (ValueError, OSError) as error:
        raise click.BadParameter(str(error)) from None


def _parse_kinds(_: object, __: object, text: str | None) -> list[type[Fault]] | None:
    by_name = {kind.__name__.lower(): kind for kind in KINDS}
    try:
        return None if text is None else [by_name[n.strip()] for n in text.lower().split(",")]
    except KeyError as error:
        raise click.BadParameter(f"{error} is not one of {', '.join(by_name)}") from None


_faults_option = click.option(
    "--faults", "plan", metavar="PLAN.json", callback=_load_plan, help="A fault plan to carry out."
)


_trace_option = click.option(
    "--trace", metavar="OUT", callback=check_output, help="A .html or .json to write."
)


_telemetry_option = click.option(
    "--telemetry", metavar="FILE", callback=check_output, help="A history to write."
)


_step_time_option = click.option(
    "--step-time", metavar="TIME", callback=parse_time, help="What an optimizer step takes."
)
_durability_option = click.option(
    "--durability",
    type=click.Choice(["flush", "fsync"]),
    help="With fsync, a lost host also loses what it had not synced.",
)
_isolation_option = click.option(
    "--isolation",
    type=click.Choice(["none", "process"]),
    help="Whether each proc has a process of its own. Default: only a torchrun job's ranks do.",
)


@contextlib.contextmanager
def _in_scratch(program: Script, undisturbed: Callable[[], None], keep: bool) -> Iterator[None]:
    """`undisturbed` runs the program with no faults, if `--same` needs that."""
    if program.scratch is None:
        yield
        return

    def say_where(path: Path) -> None:
        _say(f"the scratch folder is as it was; what the run left there is in {path}")

    with program.scratch.borrowed(say_where if keep else None):
        if program.scratch.same:
            try:
                undisturbed()
            except (Exception, SystemExit) as error:
                program.print_error(error)
                raise click.ClickException("the undisturbed run for --same failed") from None
        yield


def _simulation_options(
    program: Script, step_time: float | None, isolation: str | None, durability: str | None
) -> dict[str, Any]:
    isolation = isolation or ("none" if program.ranks is None else "process")
    return {
        "step_time": step_time or 0.0,
        "isolation": isolation,
        "durability": durability or "flush",
    }


def _simulate_quietly(program: Script, options: dict[str, Any]) -> None:
    from monarch.sim import Simulation

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        Simulation(**options).run(program.simulated)


def _say(text: str) -> None:
    echo(f"monarch: {text}", err=True)


@contextlib.contextmanager
def _exiting_like_python(script: Script) -> Iterator[None]:
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        script.print_error(error)
        sys.last_value = error  # asks for a brisk shutdown
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Ours are about the run, and not about the line of this file that they would point to."""
    show = warnings.showwarning

    def show_plainly(message: Any, category: Any, filename: str, *rest: Any) -> None:
        if Path(filename).parent in (Path(__file__).parent, Path(click.__file__).parent):
            _say(f"warning: {message}")
        else:
            show(message, category, filename, *rest)

    warnings.showwarning = show_plainly  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show


@_script_command
@click.option("--seed", type=int, help="Default: the plan's, or 0.")
@_faults_option
@_trace_option
@_telemetry_option
@click.option("--fake-tensors", is_flag=True, help="cuda tensors keep only their shapes.")
@click.option("--device", metavar="NAME|FILE", help="Such as H100: GPUs have its speed and memory.")
@click.option("--max-time", type=click.FloatRange(0, 1e15), help="Give up after so many seconds.")
@_step_time_option
@_isolation_option
@_durability_option
def sim(
    program: Script,
    step_time: float | None,
    isolation: str | None,
    durability: str | None,
    seed: int | None,
    plan: FaultPlan,
    trace: str | None,
    telemetry: str | None,
    fake_tensors: bool,
    device: str | None,
    max_time: float | None,
) -> None:
    """Runs SCRIPT in the simulator."""
    from monarch.sim import Simulation

    if seed is not None and plan.seed is not None:
        plan = FaultPlan(plan, seed, plan.schedule)
    options: dict[str, Any] = {
        "max_time": max_time,
        "device": device,
        "tensors": "fake" if fake_tensors else "real",
        **_simulation_options(program, step_time, isolation, durability),
    }
    try:
        simulation = Simulation(seed or 0, faults=plan, **options)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    trace = trace and str(Path(trace).absolute())  # the script may change directory
    telemetry = telemetry and str(Path(telemetry).absolute())
    try:
        with (
            _in_scratch(program, lambda: _simulate_quietly(program, options), keep=True),
            _exiting_like_python(program),
            _plain_warnings(),
        ):
            if telemetry:
                config.configure(telemetry=telemetry)
            simulation.run(program.simulated)
    finally:
        for time, fault in simulation.fired:
            _say(f"at {time:.6f} s: {fault}")
        if trace:
            simulation.trace.save(trace)
            _say(f"wrote {trace}")


@_script_command
@click.option("--runs", type=click.IntRange(1), default=200, show_default=True)
@click.option("--jobs", type=click.IntRange(1), default=1, help="Processes to search in.")
@click.option("--seed", type=int, default=0, help="Another seed gives another search.")
@click.option("--kinds", metavar="crash,hang,...", callback=_parse_kinds, help="Faults to try.")
@click.option("--max-faults", type=click.IntRange(0), default=3, show_default=True)
@click.option(
    "--output",
    metavar="PLAN.json",
    callback=check_output,
    help="Default: SCRIPT's name.plan.json.",
)
@_step_time_option
@_isolation_option
@_durability_option
def explore(
    program: Script,
    step_time: float | None,
    isolation: str | None,
    durability: str | None,
    runs: int,
    jobs: int,
    seed: int,
    kinds: list[type[Fault]] | None,
    max_faults: int,
    output: str | None,
) -> None:
    """Searches for faults that make SCRIPT fail. On a find, saves the plan and exits with 1."""
    from monarch.cli._progress import progress_bar
    from monarch.sim import Counterexample, Inconclusive, Nondeterminism
    from monarch.sim._search.explore import search
    from monarch.sim._search.trial import Trials

    source = click.get_current_context().get_parameter_source("max_faults")
    if program.ranks is not None and source is click.core.ParameterSource.DEFAULT:
        # More faults than restarts would fail any script.
        max_faults = min(max_faults, program.ranks.get("max_restarts", 0))
        if not max_faults:
            raise click.UsageError(
                "without --max-restarts any crash fails the job; give that, or else --max-faults"
            )
    if program.scratch and jobs > 1:
        _say("warning: runs cannot share the scratch folder, so they take turns in one process")
        jobs = 1
    options = _simulation_options(program, step_time, isolation, durability)
    stem = program.path if program.is_module else Path(program.path).stem
    path = Path(output) if output else _unused_path(stem)
    destination = path.absolute()

    def replay(plan: FaultPlan, options: dict[str, Any]) -> str:
        limit = f" --max-time {options['max_time']:.0f}" if "max_time" in options else ""
        return f"monarch sim --faults {shlex.quote(str(path))}{limit} {program}"

    try:
        with (
            _in_scratch(program, lambda: _simulate_quietly(program, options), keep=False),
            _plain_warnings(),
            progress_bar(runs) as progress,
        ):
            report = search(
                Trials(program.simulated, options),
                runs,
                seed,
                kinds,
                max_faults,
                jobs,
                progress,
                replay,
            )
    except (Inconclusive, Nondeterminism) as error:
        raise click.ClickException(str(error)) from None
    except Counterexample as found:
        program.print_error(found.error)
        echo(f"\nmonarch: {found._describe(headline(found.error))}")
        found.plan.save(destination)
        echo(f"The plan is saved in {path}.")
        sys.exit(1)
    echo(f"monarch: no failure in {report}")


def _unused_path(stem: str) -> Path:
    """An earlier plan may have been edited, so it is never overwritten unasked."""
    path, number = Path(f"{stem}.plan.json"), 1
    while path.exists():
        number += 1
        path = Path(f"{stem}.plan-{number}.json")
    return path


@_script_command
@_faults_option
@_trace_option
@_telemetry_option
def run(program: Script, plan: FaultPlan, trace: str | None, telemetry: str | None) -> None:
    """Runs SCRIPT on real processes. A plan's faults carry over; its exact schedule cannot."""
    from monarch.actor import shutdown_context
    from monarch.backends.injection import FaultDirector

    def end_job() -> None:
        """No proc may still be writing when the scratch folder changes hands."""
        if program.scratch:
            shutdown_context().get()

    def undisturbed() -> None:
        _say("first, an undisturbed run for --same")
        try:
            program()
        finally:
            end_job()

    trace = trace and str(Path(trace).absolute())  # the script may change directory
    telemetry = telemetry and str(Path(telemetry).absolute())
    with _in_scratch(program, undisturbed, keep=True):
        if telemetry:
            config.configure(telemetry=telemetry)
        if trace:
            config.configure(trace_file=trace)
        scratch = program.scratch.names if program.scratch else []
        director = FaultDirector(plan, _say, scratch) if plan else None
        try:
            with _exiting_like_python(program):
                program()
        finally:
            misses = director.finish() if director else []
            end_job()
            for fault, why, fits_no_mesh in misses:
                _say(
                    f"{fault} cannot strike: {why}"
                    if fits_no_mesh
                    else f"warning: {fault} never fired: {why}"
                )
    if any(fits_no_mesh for _, _, fits_no_mesh in misses):
        sys.exit(1)

"""`monarch apply`, `exec`, `shell`, `kill` and `context`: the job that this folder has cached."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, BinaryIO

import click

from monarch.cli._output import echo
from monarch.runtime.util import one_line

if TYPE_CHECKING:
    from monarch.job import JobTrait
    from monarch.job._console import Place


@contextlib.contextmanager
def _in_this_folder() -> Iterator[None]:
    """The user's modules can be imported, and a job's errors are messages and not tracebacks."""
    from monarch.actor import SupervisionError
    from monarch.job import JobError

    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        yield
    except BrokenPipeError:
        raise
    except (JobError, SupervisionError, OSError) as error:
        raise click.ClickException(str(error)) from None


def _current_job() -> "JobTrait":
    from monarch.job._cache import Cache, current_context
    from monarch.job._job import cached_job

    if (job := cached_job(Cache())) is None:
        raise click.ClickException(
            f"this folder has no job in context {current_context()!r}: `monarch apply` starts one"
        )
    return job


@click.command()
@click.argument("name", metavar="MODULE.JOB")
@_in_this_folder()
def apply(name: str) -> None:
    """Starts the job that a module defines, unless it is running, and waits for its hosts."""
    from monarch.job import _current

    try:
        job = _current.import_job(name)
    except _current.NoSuchJob as error:
        raise click.UsageError(str(error)) from None
    _current.set_current_job(name)
    for mesh, hosts in job.state()._hosts.items():
        echo(f"{one_line(mesh)}: {hosts.size()} host{'s' * (hosts.size() != 1)}")


@click.command()
@_in_this_folder()
def kill() -> None:
    """Ends the current job, and gives its hosts back."""
    echo(_kill(_current_job()))


def _kill(job: "JobTrait") -> str:
    name = job._describe()
    job.kill()
    return f"killed {one_line(name)}"


def _pairs(_: object, __: object, words: tuple[str, ...]) -> dict[str, str]:
    for word in words:
        if "=" not in word or word.startswith("="):
            raise click.BadParameter(f"{word!r} is not like NAME=VALUE")
    return dict(word.split("=", 1) for word in words)


def _rank(_: object, __: object, text: str | None) -> int | None:
    if text is None:
        return None
    if (found := re.fullmatch(r"\s*hosts\s*=\s*(\d+)\s*", text)) is None:
        raise click.BadParameter(f"{text!r} is not like hosts=1")
    return int(found[1])


def _sizes(_: object, __: object, texts: tuple[str, ...]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in (part for whole in texts for part in whole.split(",")):
        if (found := re.fullmatch(r"\s*([^\W\d]\w*)\s*=\s*([1-9][0-9]*)\s*", text)) is None:
            raise click.BadParameter(f"{text!r} is not like gpus=4")
        if found[1] in ("hosts", *sizes):
            raise click.BadParameter(f"there is already a dimension {found[1]!r}")
        sizes[found[1]] = int(found[2])
    return sizes


def _placement(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--kill", "then_kill", is_flag=True, help="Kill the job afterwards."),
        click.option("--workdir", metavar="FOLDER", help="On the host."),
        click.option("--env", "-e", metavar="NAME=VALUE", multiple=True, callback=_pairs),
        click.option("--point", metavar="hosts=N", callback=_rank, help="That host of the mesh."),
        click.option("--mesh", metavar="NAME", help="Default: the first."),
    ):
        function = option(function)
    return function


@contextlib.contextmanager
def _places(
    every_mesh: bool, mesh: str | None, point: int | None, first_only: bool, then_kill: bool
) -> "Iterator[dict[str, Place]]":
    """Single hosts, by label. A mistake in choosing them does not kill the job."""
    from monarch.job._console import Place
    from monarch.shape import Point, Shape

    job = _current_job()
    meshes = job._each_host()
    if mesh is not None and mesh not in meshes:
        raise click.UsageError(f"the job has no mesh {mesh!r}; it has: {', '.join(meshes)}")
    chosen = {}
    for name in meshes if every_mesh else [mesh or next(iter(meshes))]:
        size = len(meshes[name])
        if point is not None and point >= size:
            raise click.UsageError(f"--point does not fit mesh {name}, whose size is {size}")
        for rank in [point or 0] if first_only or point is not None else range(size):
            where = Point(rank, Shape.from_sizes({"hosts": size}))
            chosen[f"{name}/{rank}"] = Place(meshes[name][rank](), where)
    try:
        yield chosen
    finally:
        if then_kill:
            echo(f"monarch: {_kill(job)}", err=True)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--one", is_flag=True, help="On the first host only. The default without --mesh.")
@click.option("--all", "every", is_flag=True, help="On every host of every mesh.")
@click.option(
    "--per-host", metavar="NAME=N", multiple=True, callback=_sizes, help="N times on each host."
)
@click.option("--script", type=click.File("rb"), help="A bash script of this machine; - is stdin.")
@click.option("-m", "module", metavar="MODULE", help="Run a module with the host's Python.")
@_placement
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@_in_this_folder()
def exec_(
    one: bool,
    every: bool,
    per_host: dict[str, int],
    script: BinaryIO | None,
    module: str | None,
    mesh: str | None,
    point: int | None,
    env: dict[str, str],
    workdir: str | None,
    then_kill: bool,
    command: tuple[str, ...],
) -> None:
    """Runs COMMAND on the current job's hosts, and exits with its highest status.

    A COMMAND of one word goes to sh, so it may hold pipes and variables, and a .py file to the
    host's Python. After --script or -m, COMMAND is the arguments; put -- before any option there.
    """
    import asyncio

    from monarch.job import _console
    from monarch.job._commands import Program

    if every and (one or mesh or point is not None):
        raise click.UsageError("--all goes with none of --one, --mesh and --point")
    if script is not None and module is not None:
        raise click.UsageError("give --script or -m, not both")
    if module is not None:
        command = ("-m", module, *command)
    elif script is None and not command:
        raise click.UsageError("give a COMMAND, --script or -m")
    elif script is None and len(command) == 1 and not re.fullmatch(r"[\w./-]+\.py", command[0]):
        command = ("sh", "-c", *command)
    program = Program(command, env, workdir, None if script is None else script.read())
    with _places(every, mesh, point, one or not (every or mesh), then_kill) as places:
        sys.exit(asyncio.run(_console.run_everywhere(places, program, per_host)))


@click.command()
@_placement
@_in_this_folder()
def shell(
    mesh: str | None, point: int | None, env: dict[str, str], workdir: str | None, then_kill: bool
) -> None:
    """Opens a shell on one of the current job's hosts: by default, the first."""
    from monarch.job import _console

    with _places(False, mesh, point, True, then_kill) as places:
        [place] = places.values()
        sys.exit(_console.run_shell(place.host, env, workdir))


@click.group()
def context() -> None:
    """Keeps several jobs in one folder. Scripts and commands use the current context's."""


@context.command()
@click.argument("name")
@_in_this_folder()
def create(name: str) -> None:
    """Makes a context, with no job."""
    from monarch.job import _cache

    _cache.create_context(name)


@context.command()
@click.argument("name")
@_in_this_folder()
def use(name: str) -> None:
    """Makes it the current one. Other contexts' jobs keep running."""
    from monarch.job import _cache

    _cache.use_context(name)


@context.command()
@click.argument("name")
@_in_this_folder()
def rm(name: str) -> None:
    """Kills its job, and removes it."""
    from monarch.job import _cache
    from monarch.job._job import cached_job

    if name == _cache.DEFAULT_CONTEXT:
        raise click.UsageError("the default context stays; `monarch kill` ends its job")
    _cache.require_context(name)
    if job := cached_job(_cache.Cache.of_context(name)):
        job.kill()
    _cache.remove_context(name)


@context.command()
@_in_this_folder()
def ls() -> None:
    """Lists the contexts and their jobs, with * for the current one."""
    from monarch.job import JobError, _cache
    from monarch.job._job import cached_job

    names = _cache.contexts()
    for name in names:
        try:
            job = cached_job(_cache.Cache.of_context(name))
            about = job._describe() if job else "no job"
        except JobError as error:
            about = str(error)
        mark = "*" if name == _cache.current_context() else " "
        echo(f"{mark} {name:{max(map(len, names))}}  {one_line(about)}")


COMMANDS: list[click.Command] = [apply, exec_, shell, kill, context]

"""`monarch apply`, `exec`, `shell`, `kill` and `context`: the job that this folder has cached."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

from monarch.cli._output import echo
from monarch.runtime.util import one_line

if TYPE_CHECKING:
    from monarch.actor import HostMesh
    from monarch.job import JobTrait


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
    job = _import_job(name)
    for mesh, hosts in job.state()._hosts.items():
        echo(f"{one_line(mesh)}: {hosts.size()} host{'s' * (hosts.size() != 1)}")


def _import_job(name: str) -> "JobTrait":
    from monarch.job import JobTrait

    module_name, _, attribute = name.replace(":", ".").rpartition(".")
    if not all(part.isidentifier() for part in (*module_name.split("."), attribute)) or (
        attribute == "py"
    ):
        raise click.UsageError(f"{name!r} is not like cluster.job, for `job` in cluster.py")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module's own import
        raise click.UsageError(f"there is no module {module_name!r} in {os.getcwd()}") from None
    job = getattr(module, attribute, None)
    if not isinstance(job, JobTrait):
        jobs = [key for key, value in vars(module).items() if isinstance(value, JobTrait)]
        raise click.UsageError(
            f"{name} is not a job; {module_name} has {', '.join(jobs) or 'no JobTrait instance'}"
        )
    return job


@click.command()
@_in_this_folder()
def kill() -> None:
    """Ends the current job, and gives its hosts back."""
    job = _current_job()
    name = job._describe()
    job.kill()
    echo(f"killed {one_line(name)}")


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


def _placement(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--workdir", metavar="FOLDER", help="On the host."),
        click.option("--env", "-e", metavar="NAME=VALUE", multiple=True, callback=_pairs),
        click.option("--point", metavar="hosts=N", callback=_rank, help="That host of the mesh."),
        click.option("--mesh", metavar="NAME", help="Default: the first."),
    ):
        function = option(function)
    return function


def _hosts(
    every_mesh: bool, mesh: str | None, point: int | None, first_only: bool
) -> "dict[str, HostMesh]":
    """Single hosts, by label."""
    meshes = _current_job()._each_host()
    if mesh is not None and mesh not in meshes:
        raise click.UsageError(f"the job has no mesh {mesh!r}; it has: {', '.join(meshes)}")
    chosen = {}
    for name in meshes if every_mesh else [mesh or next(iter(meshes))]:
        size = len(meshes[name])
        if point is not None and point >= size:
            raise click.UsageError(f"--point does not fit mesh {name}, whose size is {size}")
        for rank in [point or 0] if first_only or point is not None else range(size):
            chosen[f"{name}/{rank}"] = meshes[name][rank]()
    return chosen


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--one", is_flag=True, help="On the first host only. The default without --mesh.")
@click.option("--all", "every", is_flag=True, help="On every host of every mesh.")
@_placement
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@_in_this_folder()
def exec_(
    one: bool,
    every: bool,
    mesh: str | None,
    point: int | None,
    env: dict[str, str],
    workdir: str | None,
    command: tuple[str, ...],
) -> None:
    """Runs COMMAND on the current job's hosts, and exits with its highest status.

    A COMMAND of one word goes to sh, so it may hold pipes and variables.
    """
    from monarch.job import _console

    if every and (one or mesh or point is not None):
        raise click.UsageError("--all goes with none of --one, --mesh and --point")
    hosts = _hosts(every, mesh, point, first_only=one or not (every or mesh))
    argv = command if len(command) > 1 else ("sh", "-c", *command)
    sys.exit(_console.run_everywhere(hosts, argv, env, workdir))


@click.command()
@_placement
@_in_this_folder()
def shell(mesh: str | None, point: int | None, env: dict[str, str], workdir: str | None) -> None:
    """Opens a shell on one of the current job's hosts: by default, the first."""
    from monarch.job import _console

    [host] = _hosts(False, mesh, point, first_only=True).values()
    sys.exit(_console.run_shell(host, env, workdir))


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

"""`monarch exec` and `monarch shell`, for a script."""

import asyncio
import contextvars
import threading
from collections.abc import Mapping, Sequence

from monarch.actor import Future, HostMesh, _backend_choice, default_bootstrap_cmd
from monarch.job import _console
from monarch.job._cache import StrPath
from monarch.job._commands import Program
from monarch.job._errors import JobError
from monarch.job._worker_job import checked_number, checked_text, checked_words
from monarch.runtime.proc import Promise, context, raising
from monarch.runtime.util import without_loop
from monarch.shape import Point, Shape


def exec_command(
    host_mesh: HostMesh,
    cmd: Sequence[str],
    env: Mapping[str, str] | None = None,
    workdir: StrPath | None = None,
    output_dir: StrPath | None = None,
    rank: int | None = None,
    point: Mapping[str, int] | None = None,
    per_host: Mapping[str, int] | None = None,
) -> Future[int]:
    """Starts a program on each of some hosts, with no input, and prints its output here.

    For each dimension, the program gets its index and the size in variables such as
    `MONARCH_RANK_hosts` and `MONARCH_SIZE_hosts`.

    Args:
        host_mesh: The hosts.
        cmd: The program and its arguments, which no shell sees. If it begins with "-m", or with a
            ".py" file that is not executable, the host's Python runs it.
        env: Variables to add to its environment.
        workdir: The folder on the host to run it in.
        output_dir: A folder on the host in which stdout.txt and stderr.txt get the output instead.
            If several programs run, each has a folder in that, such as "hosts=1".
        rank: Run only on the host with this position in the mesh.
        point: Run only on the hosts with these coordinates, such as `{"hosts": 1}`.
        per_host: Run several on each host, with dimensions such as `{"gpus": 8}`.

    Returns:
        A Future of the highest exit status. That of a program that could not start is 127, and
        that of one whose host was lost 255.

    Raises:
        ValueError: `cmd` is empty, or `rank`, `point` or `per_host` does not fit the mesh.
        JobError: It was called in a simulation, whose hosts run no programs.
    """
    if not (argv := checked_words("cmd", cmd)):
        raise ValueError("cmd is empty")
    program = _program(host_mesh, argv, env, workdir)
    if output_dir is not None:
        program = program._replace(output_folder=checked_text("output_dir", output_dir))
    places = _places(host_mesh, rank, point)
    sizes = dict(per_host or {})
    for label, size in sizes.items():
        checked_number(f"the size of {label!r} in per_host", size, least=1)
        if label in host_mesh.sizes:
            raise ValueError(f"per_host repeats the host mesh's dimension {label!r}")
    ended: Promise[int] = Promise(context.threads(), f"{argv[0]} to end")

    def follow() -> None:
        try:
            status = asyncio.run(_console.run_everywhere(places, program, sizes))
        except Exception as error:
            ended.resolve(raising(error))
        else:
            ended.resolve(lambda: status)

    threading.Thread(target=contextvars.copy_context().run, args=(follow,), daemon=True).start()
    return ended


def shell(
    host_mesh_singleton: HostMesh,
    *,
    env: Mapping[str, str] | None = None,
    workdir: StrPath | None = None,
) -> int:
    """Opens your shell on a host, joined to this process's terminal, and waits for it to exit.

    Args:
        host_mesh_singleton: A mesh of one host, such as `hosts.slice(hosts=0)`.
        env: Variables to add to its environment.
        workdir: The folder on the host to start in.

    Returns:
        The shell's exit status.

    Raises:
        ValueError: The mesh has several hosts.
        JobError: The shell cannot start, or it was called in a simulation.
        SupervisionError: The host was lost.
    """
    program = _program(host_mesh_singleton, None, env, workdir)
    if host_mesh_singleton.size() != 1:
        raise ValueError(f"a shell opens on one host, so slice {host_mesh_singleton!r} first")
    with without_loop():
        return _console.run_shell(host_mesh_singleton, program.env, program.folder)


def _program(
    hosts: HostMesh, argv: list[str] | None, env: Mapping[str, str] | None, workdir: StrPath | None
) -> Program:
    if not isinstance(hosts, HostMesh):
        raise TypeError(f"a program runs on a HostMesh, not on {hosts!r}")
    if _backend_choice.simulating():
        raise JobError("a simulated host runs no program: it would really run, on this machine")
    folder = None if workdir is None else checked_text("workdir", workdir)
    return Program(argv, default_bootstrap_cmd().with_env(env or {}).env, folder)


def _places(
    hosts: HostMesh, rank: int | None, wanted: Mapping[str, int] | None
) -> dict[str, _console.Place]:
    if rank is not None and wanted is not None:
        raise ValueError("give rank or point, not both")
    shape = Shape.from_sizes(hosts.sizes)
    points = [Point(index, shape) for index in range(len(shape)) if rank in (None, index)]
    points = [point for point in points if (wanted or {}).items() <= dict(point).items()]
    if not points:
        raise ValueError(f"{hosts!r} has no host at {rank if wanted is None else wanted!r}")
    return {_console.label_of(at): _console.Place(hosts.slice(**at), at) for at in points}

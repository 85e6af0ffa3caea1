"""`HostMesh.sync_workspace`: copies of the user's folders, on hosts that are other machines."""

import contextlib
import fnmatch
import hashlib
import importlib.machinery
import importlib.util
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final

from monarch.actor._actor import Actor
from monarch.actor._decorators import endpoint
from monarch.actor._host_mesh import HostMesh
from monarch.actor._proc_mesh import ProcMesh
from monarch.runtime import ids
from monarch.runtime.proc import Future, Proc, Promise, context, raising, resolved
from monarch.runtime.proc.owning import remote_launch
from monarch.shape import Shape

_BATCH_BYTES: Final = 16 << 20
_NEVER: Final = (".*", "__pycache__")
_MODULE_SUFFIXES: Final = tuple(importlib.machinery.all_suffixes())

Fingerprint = tuple[bytes, bool]  # the digest, and whether it can be run


class _Synced:
    """What a proc has asked to copy to each worker: by folder, its `exclude` and `max_bytes`."""

    def __init__(self, proc: object) -> None:
        self.by_worker: dict[str, dict[Path, tuple[Sequence[str], int]]] = {}


def sync_again(lost: str, successor: HostMesh) -> None:
    """Gives a host that has come back the folders that it had. It blocks."""
    proc = successor._home
    with proc.mailbox.lock:
        folders = dict(proc.feature(_Synced).by_worker.get(ids.worker_of(lost), {}))
    for folder, (exclude, max_bytes) in folders.items():
        sync(successor, [folder], exclude, max_bytes).get()


def folders_given(
    folders: Sequence[Any], workspace: Any, conda: bool, auto_reload: bool
) -> list[Any]:
    """The folders that the arguments of `sync_workspace` name. A `Workspace` stands for its own."""
    if len(folders) in (2, 3) and all(isinstance(flag, bool) for flag in folders[1:]):
        folders, conda, auto_reload = folders[:1], folders[1], any(folders[2:])  # Meta's order
    if conda:
        raise NotImplementedError(
            "sync_workspace copies no conda environment. Install the packages on the hosts, and"
            " choose that Python with a job's python_exe or with_python_executable()"
        )
    if auto_reload:
        raise NotImplementedError(
            "sync_workspace reloads no modules. Spawn new procs after it, which import the new code"
        )
    given = [*folders] if workspace is None else [*folders, workspace]
    return [folder for it in given or [sys.path[0] or "."] for folder in getattr(it, "dirs", [it])]


def sync(
    hosts: HostMesh,
    given: Sequence[Any],
    exclude: Sequence[str],
    max_bytes: int,
    running: ProcMesh | None = None,
) -> Future[int]:
    """`running` are procs on those hosts that should find the folders too."""
    if isinstance(exclude, str):
        raise TypeError(f"exclude must be a list of patterns, such as [{exclude!r}]")
    folders = {folder: _listing(folder, exclude, max_bytes) for folder in map(_folder, given)}
    for folder in folders:
        if (root := remote_launch.import_root(str(folder), str(folder))) not in sys.path:
            sys.path.insert(0, root)
    caller = context.speaker(hosts._home)
    proc = caller.proc
    by_machine = {ids.worker_of(host): host for host in hosts._hosts}
    by_machine.pop(ids.worker_of(proc.id), None)
    if not folders or (not by_machine and running is None):
        return resolved(proc.backend, 0)
    with proc.mailbox.lock:
        for worker in by_machine:
            its = proc.feature(_Synced).by_worker.setdefault(worker, {})
            its |= dict.fromkeys(folders, (tuple(exclude), max_bytes))
    done: Promise[int] = Promise(proc.backend, f"the workspace to reach {hosts!r}")

    def send_all() -> int:
        shape = Shape.from_sizes({"hosts": len(by_machine)})
        others = HostMesh(proc, (*by_machine.values(),), shape)
        procs = others.spawn_procs(name="sync_workspace", escalate=False)
        try:
            return sum(
                _send(procs.spawn("sync_workspace", _Receiver, _key(folder)), others, folder, files)
                for folder, files in folders.items()
            )
        finally:
            procs.stop().get()

    def run() -> None:
        context.instance_var.set(caller)
        try:
            count = send_all() if by_machine else 0
            if running is not None:
                _extend_path(running, list(map(str, folders)), proc)
        except Exception as error:
            done.resolve(raising(error))
        else:
            done.resolve(lambda: count)

    proc.backend.start_thread("sync_workspace", run)
    return done


def _extend_path(procs: ProcMesh, folders: list[str], sender: Proc) -> None:
    roots = {}
    with sender.mailbox.lock:
        for id in procs._node_ids():
            copies = sender.feature(remote_launch.Workspaces).on(id)
            roots[ids.worker_of(id)] = [
                remote_launch.import_root(it, copies[it].path if it in copies else it)
                for it in folders
            ]
    extenders = procs.spawn("monarch.import_path", _PathExtender)
    try:
        extenders.extend.call(roots).get()
    finally:
        extenders.stop().get()


class _PathExtender(Actor):
    @endpoint
    def extend(self, roots_by_machine: dict[str, list[str]]) -> None:
        running = context.running()
        assert running is not None
        roots = roots_by_machine[ids.worker_of(running.proc.id)]
        sys.path[:0] = [root for root in roots if root not in sys.path]
        importlib.invalidate_caches()


def _folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"sync_workspace takes the paths of folders, not {path!r}")
    if not os.path.isdir(path):
        raise NotADirectoryError(f"cannot sync {os.path.abspath(path)}: it is not a folder")
    return Path(path).resolve()


def _key(folder: Path) -> str:
    """The same from run to run, so that the next finds most files there."""
    digest = hashlib.sha256(os.fsencode(f"{socket.gethostname()}:{folder}")).hexdigest()
    return f"{digest[:16]}/{folder.name}"


def _listing(folder: Path, exclude: Sequence[str], max_bytes: int) -> list[str]:
    sizes, total = {}, 0
    for name in _walk(folder, exclude):
        sizes[name] = (folder / name).stat().st_size
        total += sizes[name]
        if total > max_bytes:
            largest = max(sizes, key=sizes.__getitem__)
            raise ValueError(
                f"cannot sync {folder}: it holds over {max_bytes} bytes, of which {largest} has"
                f" {sizes[largest]}. Leave data out with exclude=[...], or raise max_bytes"
            )
    return list(sizes)


def _walk(
    folder: Path, exclude: Sequence[str], prefix: str = "", above: tuple[Path, ...] = ()
) -> Iterator[str]:
    """Follows links, except in circles, and leaves out virtual environments."""
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        if any(fnmatch.fnmatch(path.name, pattern) for pattern in (*_NEVER, *exclude)) or any(
            fnmatch.fnmatch(name, pattern.rstrip("/")) for pattern in exclude
        ):
            continue
        if path.is_file():
            yield name
        elif path.is_dir() and not (path / "pyvenv.cfg").exists():
            real, trail = path.resolve(), (*above, folder)
            if not any(each.is_relative_to(real) for each in trail):
                yield from _walk(real, exclude, f"{name}/", trail)


def _fingerprint(path: Path) -> Fingerprint:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest(), bool(path.stat().st_mode & 0o100)


def _send(receivers: Any, hosts: HostMesh, folder: Path, names: list[str]) -> int:
    """Returns how many files travelled."""
    ours = {name: _fingerprint(folder / name) for name in names}
    copies, wants = zip(*receivers.compare.call(str(folder), ours).get().values(), strict=True)
    wanted = sorted(set().union(*wants))
    for batch in _batches(folder, wanted):
        writes = [
            receivers.slice(hosts=index).write.call_one(
                [(name, batch[name], ours[name][1]) for name in batch if name in theirs]
            )
            for index, theirs in enumerate(wants)
        ]
        for write in writes:
            write.get()
    proc = hosts._home
    with proc.mailbox.lock:
        for host, copy in zip(hosts._hosts, copies, strict=True):
            proc.feature(remote_launch.Workspaces).on(host)[str(folder)] = copy
    return len(wanted)


def _batches(folder: Path, names: list[str]) -> Iterator[dict[str, bytes]]:
    batch: dict[str, bytes] = {}
    size = 0
    for name in names:
        batch[name] = (folder / name).read_bytes()
        size += len(batch[name])
        if size >= _BATCH_BYTES or name == names[-1]:
            yield batch
            batch, size = {}, 0


class _Receiver(Actor):
    """Hosts that share a home may be writing the same files at the same time."""

    def __init__(self, key: str) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._root = cache.absolute() / "monarch" / "workspaces" / key

    @endpoint
    def compare(
        self, original: str, files: dict[str, Fingerprint]
    ) -> tuple[remote_launch.Copy, set[str]]:
        self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._root.mkdir(exist_ok=True)
        # A module that is gone must not be importable. Anything else may be a run's own output.
        for name in list(_walk(self._root, ())):
            if name.endswith(_MODULE_SUFFIXES) and name not in files:
                (self._root / name).unlink(missing_ok=True)
        wanted = {name for name, ours in files.items() if not self._has(name, ours)}
        return remote_launch.Copy(str(self._root), os.path.isdir(original)), wanted

    @endpoint
    def write(self, files: list[tuple[str, bytes, bool]]) -> None:
        for name, content, runnable in files:
            path = self._root / name
            self._clear_the_way(path)
            descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
            try:
                with open(descriptor, "wb") as file:
                    file.write(content)
                os.chmod(draft, 0o755 if runnable else 0o644)
                os.replace(draft, path)
            except OSError:
                os.unlink(draft)
                raise
            if path.suffix == ".py":  # or an edit in the same second could go unnoticed
                Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)

    def _has(self, name: str, fingerprint: Fingerprint) -> bool:
        with contextlib.suppress(OSError):
            return _fingerprint(self._root / name) == fingerprint
        return False

    def _clear_the_way(self, path: Path) -> None:
        """For a file that has become a folder, or the reverse."""
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        for parent in path.relative_to(self._root).parents:
            if (self._root / parent).is_file():
                (self._root / parent).unlink(missing_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)

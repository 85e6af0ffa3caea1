"""The checks of `monarch doctor`. Each uses Monarch as a program would, and bounds every wait."""

import os
import platform
import resource
import shutil
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Final, NamedTuple

import monarch
from monarch import config
from monarch.actor import (
    Actor,
    ProcMesh,
    current_rank,
    default_bootstrap_cmd,
    endpoint,
    this_host,
)
from monarch.rdma import RDMABuffer
from monarch.shape import Point

_OPEN_FILES_MIN: Final = 1024
_OPEN_FILES_ADVISED: Final = 8192
_SHARED_MEMORY_ADVISED_BYTES: Final = 1 << 30
_CALLS: Final = 200
_RDMA_BYTES: Final = 16 << 20
_REDUCED_ELEMENTS: Final = {"cpu": 1 << 20, "cuda": 1 << 24}
_REDUCTIONS: Final = 5
_ONE_SIDED: Final = (
    "RDMA works, but more slowly. This route needs Linux, and procs that may read each other's"
    " memory. See kernel.yama.ptrace_scope, and a container's seccomp profile or SYS_PTRACE."
)
_NCCL: Final = (
    "Run again with NCCL_DEBUG=WARN to see NCCL's reason. The usual ones are a small /dev/shm, the"
    " wrong NCCL_SOCKET_IFNAME, and peer-to-peer copies that hang (try NCCL_P2P_DISABLE=1)."
)
_NCCL_ON_ONE_GPU: Final = (
    "With one GPU, this check has two ranks share it over loopback sockets. A job with one rank"
    " for each GPU may still work. Run again with NCCL_DEBUG=WARN to see NCCL's reason."
)


class Problem(Exception):
    """What a check found. It may have a remedy of its own, in place of the check's."""

    def __init__(self, finding: str, remedy: str = "", is_warning: bool = False) -> None:
        super().__init__(finding)
        self.remedy = remedy
        self.is_warning = is_warning


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # returns what it found, or raises
    remedy: str
    needs: str | None = None  # the name of a check that must have worked
    only_warns: bool = False


class _Probe(Actor):
    @endpoint
    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


def procs_on_gpus(
    hosts: Any, gpus: int, count: int, bootstrap: Callable[[], object] | None = None
) -> ProcMesh:
    """`count` procs that NCCL accepts, even if the machine has only one GPU."""

    def sharing(point: Point) -> Any:
        # NCCL refuses a shared GPU only among ranks that it takes to be on one host.
        variables = {
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"),
            "NCCL_HOSTID": f"monarch-rank-{point.rank}",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
        }
        return default_bootstrap_cmd().with_env(variables)

    command = sharing if gpus == 1 else None
    procs: ProcMesh = hosts.spawn_procs(
        {"gpus": count}, bootstrap, bootstrap_command=command, escalate=False
    )
    return procs


class Examination:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._gpus = 0
        self._procs: Any = None
        self._probes: Any = None

    def checks(self) -> Iterator[Check]:
        """Run each before asking for the next, since later ones depend on what it finds."""
        yield Check(
            "open files",
            _open_files,
            "Raise the hard limit, with ulimit -Hn, systemd's LimitNOFILE or docker's --ulimit.",
        )
        yield Check(
            "shared memory",
            _shared_memory,
            "NCCL and DataLoader's workers need /dev/shm. Give docker --shm-size or --ipc=host.",
            only_warns=True,
        )
        yield Check(
            "job folder",
            _job_folder,
            "monarch status and monarch debug find jobs there. Set MONARCH_RUNTIME_DIR to a folder"
            " that is yours alone.",
        )
        yield Check(
            "spawning",
            self._spawning,
            "Procs need the loopback interface, and room for more processes (ulimit -u, pids.max).",
        )
        yield Check(
            "calls", self._calls, "See whether a firewall filters loopback traffic.", "spawning"
        )
        yield Check("torch", self._torch, "Install torch again, for this Python.", "calls")
        for route in ("shm", "cma", "tcp"):
            remedy = "Set the rdma_route setting to a route that works."
            yield Check(f"RDMA by {route}", partial(self._rdma, route), remedy, "torch")
        yield Check(
            "GPUs",
            self._find_gpus,
            "Install a CUDA build of torch that the driver supports, and see whether nvidia-smi"
            " works and CUDA_VISIBLE_DEVICES names GPUs that exist.",
            "torch",
        )
        if not self._gpus:
            remedy = "Gloo needs the loopback interface. See whether a firewall filters it."
            yield from self._collectives("cpu", remedy, "torch", False)
            return
        remedy = "See nvidia-smi for a GPU that is full, has failed or is in exclusive mode."
        yield Check("each rank's GPU", self._devices, remedy, "GPUs")
        yield Check("CUDA messages", self._messages, remedy, "each rank's GPU")
        is_shared = self._gpus == 1
        remedy = _NCCL_ON_ONE_GPU if is_shared else _NCCL
        yield from self._collectives("cuda", remedy, "each rank's GPU", is_shared)

    def _collectives(
        self, device: str, remedy: str, needs: str, only_warns: bool
    ) -> Iterator[Check]:
        yield Check("all-reduce", partial(self._all_reduce, device), remedy, needs, only_warns)
        remedy = "After a DeviceException, start a whole new proc mesh, not replace_failed()."
        yield Check("recovery", partial(self._recovery, device), remedy, "all-reduce", only_warns)

    def _on_each(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return list(self._probes.run.call(function, *args).get(self._timeout_s).values())

    def _on(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        return self._probes.slice(gpus=rank).run.call_one(function, *args).get(self._timeout_s)

    def _start(self, gpus: int) -> None:
        self._procs = procs_on_gpus(this_host(), gpus, max(gpus, 2))
        self._probes = self._procs.spawn("doctor", _Probe).get(self._timeout_s)

    def _spawning(self) -> str:
        start_s = time.monotonic()
        self._start(0)
        took_s = time.monotonic() - start_s
        _expect("distinct processes", len({os.getpid(), *self._on_each(_pid)}), 3)
        return f"2 procs in {took_s:.2f} s, with Python {platform.python_version()}"

    def _calls(self) -> str:
        large = bytes(range(256)) * 4096
        _expect("large messages intact", self._on_each(bytes, large).count(large), 2)
        one, start_s = self._probes.slice(gpus=0), time.monotonic()
        for number in range(_CALLS):
            _expect("as a reply", one.run.call_one(abs, -number).get(self._timeout_s), number)
        return f"{(time.monotonic() - start_s) / _CALLS * 1e6:.0f} microseconds there and back"

    def _torch(self) -> str:
        version, cuda = self._on_each(_torch_build)[0]
        return f"{version}, built {f'for CUDA {cuda}' if cuda else 'without CUDA'}"

    def _rdma(self, route: str) -> str:
        buffer = self._on(0, _lend, route)
        try:
            taken, is_right, took_s = self._on(1, _read_and_write, buffer, self._timeout_s)
        finally:
            buffer.drop().get(self._timeout_s)
        if not is_right:
            raise Problem("the data came back changed")
        if taken != route:
            raise Problem(f"it took the {taken} route instead", _ONE_SIDED, is_warning=True)
        return _speed(_RDMA_BYTES, took_s)

    def _find_gpus(self) -> str:
        self._gpus, name = self._on(0, _gpus_seen)
        if self._gpus:
            return f"{self._gpus} x {name}"
        if present := this_host()._home.backend.gpu_count():
            raise Problem(f"{present} should be visible, and torch can use none")
        return "none, so the checks below use CPU tensors"

    def _devices(self) -> str:
        self._procs.stop().get(self._timeout_s)
        self._start(self._gpus)
        with self._procs.activate():
            import torch

            ask = monarch.remote(_device_of).call(torch.ones(1, device="cuda"))
            found = list(ask.get(self._timeout_s).values())
        _expect("distinct GPUs", len({identity for _, identity in found}), self._gpus)
        return ", ".join(f"cuda:{index}" for index, _ in found)

    def _messages(self) -> str:
        last = len(self._procs) - 1
        self._on_each(_use_own_gpu)
        arrived = self._on(0, _send_cuda_tensor, self._probes.slice(gpus=last), self._timeout_s)
        _expect("at another rank", arrived, (f"cuda:{last % self._gpus}", [1, 3]))
        _expect("here", _describe(self._on(last, _cuda_tensor)), ("cpu", [1, 3]))
        return f"from cuda:0 to {arrived[0]}, and to this process's CPU"

    def _all_reduce(self, device: str) -> str:
        import torch

        with self._procs.activate() as mesh:
            self._require_right_sum(mesh, device)
            x = torch.ones(_REDUCED_ELEMENTS[device], device=device)
            clock = monarch.remote(_time_when_done)
            start = clock.call(x.reduce("gpus"))
            for _ in range(_REDUCTIONS):
                total = x.reduce("gpus")
            end = clock.call(total)
        start_s, end_s = (it.get(self._timeout_s).values()[0] for it in (start, end))
        size_bytes, library = x.numel() * 4, "NCCL" if device == "cuda" else "gloo"
        speed = _speed(size_bytes, (end_s - start_s) / _REDUCTIONS)
        return f"right on {len(mesh)} ranks; {size_bytes >> 20} MiB over {library} at {speed}"

    def _require_right_sum(self, mesh: Any, device: str) -> None:
        import torch

        count, pattern = len(mesh), torch.arange(4096, device=device)
        total = (pattern + mesh.rank("gpus")).float().reduce("gpus")
        wrong = (total != pattern * count + sum(range(count))).sum()
        found = monarch.remote(int).call(wrong).get(self._timeout_s).values()
        _expect("wrong elements in the sum", sum(found), 0)

    def _recovery(self, device: str) -> str:
        import torch

        self._probes.stop().get(self._timeout_s)  # or the death of one would be printed
        start_s = time.monotonic()
        with self._procs.activate() as mesh:
            with mesh.slice(gpus=len(mesh) - 1).activate():
                monarch.remote(_die).broadcast()
            total = torch.ones(16, device=device).reduce("gpus")
            error = monarch.fetch_shard(total).exception(self._timeout_s)
        if not isinstance(error, monarch.DeviceException):
            raise Problem(f"a killed rank gave {error!r}, and not a DeviceException")
        self._procs = self._procs.replace_failed().get(self._timeout_s)
        with self._procs.activate() as mesh:
            self._require_right_sum(mesh, device)
        took_s = time.monotonic() - start_s
        return f"a killed rank was replaced, and all reduced again, in {took_s:.1f} s"


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise Problem(f"expected {expected} {what}, and found {found}")


def _speed(size_bytes: int, took_s: float) -> str:
    return f"{size_bytes / max(took_s, 1e-9) / 1e9:.2f} GB/s"


def _open_files() -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if limit == resource.RLIM_INFINITY:
        return "no limit"
    if limit < _OPEN_FILES_ADVISED:
        finding = f"at most {limit}, and a process needs one for each proc that it talks to"
        raise Problem(finding, is_warning=limit >= _OPEN_FILES_MIN)
    return f"at most {limit}"


def _shared_memory() -> str:
    free_bytes = shutil.disk_usage("/dev/shm").free
    finding = f"{free_bytes >> 20} MiB free in /dev/shm"
    if free_bytes < _SHARED_MEMORY_ADVISED_BYTES:
        raise Problem(finding)
    return finding


def _job_folder() -> str:
    from monarch.backends.control import running_jobs

    return f"usable, and lists {len(running_jobs())} of your jobs"


# The rest runs in the procs.


def _pid() -> int:
    return os.getpid()


def _torch_build() -> tuple[str, str | None]:
    import torch

    return str(torch.__version__), torch.version.cuda


def _lend(route: str) -> RDMABuffer:
    import torch

    data = torch.zeros(_RDMA_BYTES, dtype=torch.uint8)
    if route == "shm" and not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        data.share_memory_()  # this torch cannot move it there later
    with config.configured(rdma_route=route):
        return RDMABuffer(data)


def _read_and_write(buffer: RDMABuffer, timeout_s: float) -> tuple[str, bool, float]:
    sent, received = bytearray(range(256)) * (_RDMA_BYTES // 256), bytearray(_RDMA_BYTES)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the table says so if it takes another route
        buffer.write_from(sent, timeout=timeout_s).get()
        start_s = time.monotonic()
        buffer.read_into(received, timeout=timeout_s).get()
        took_s = time.monotonic() - start_s
        return buffer.backend, received == sent, took_s


def _gpus_seen() -> tuple[int, str]:
    import torch

    if not torch.cuda.is_available():
        return 0, ""
    return torch.cuda.device_count(), torch.cuda.get_device_name(0)


def _device_of(tensor: Any) -> tuple[int, str]:
    import torch

    _expect("from a kernel", (tensor + 1).item(), 2)
    index = tensor.device.index
    return index, str(getattr(torch.cuda.get_device_properties(index), "uuid", index))


def _use_own_gpu() -> None:
    import torch

    torch.cuda.set_device(current_rank().rank % torch.cuda.device_count())


def _cuda_tensor() -> Any:
    import torch

    return torch.arange(4, device="cuda")[1::2]


def _describe(tensor: Any) -> tuple[str, list[int]]:
    return str(tensor.device), tensor.tolist()


def _send_cuda_tensor(peer: Any, timeout_s: float) -> Any:
    return peer.run.call_one(_describe, _cuda_tensor()).get(timeout_s)


def _time_when_done(tensor: Any) -> float:
    tensor[0].item()
    return time.monotonic()


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)

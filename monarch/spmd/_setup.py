"""Sets torchrun's variables on every proc of a mesh."""

import os
from typing import Any

from monarch.actor import ProcMesh, ValueMesh, endpoint
from monarch.runtime.util import either
from monarch.spmd._actor import SPMDActor


class _Preparer(SPMDActor):
    @endpoint
    def kept_its_rank(self) -> bool:
        return os.environ["RANK"] == str(self.rank)


def setup_torch_elastic_env(
    procs: ProcMesh | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: object = None,
    *,
    proc_mesh: ProcMesh | None = None,
) -> None:
    """Sets torchrun's environment variables on every proc of a mesh, so that actors there can call
    `torch.distributed.init_process_group`.

    It returns once they are set. Call it again after `replace_failed`.

    Args:
        procs: A proc mesh, or a slice of one. `LOCAL_RANK` counts its procs on each host.
        master_addr: The value of `MASTER_ADDR`; by default, the name of rank 0's host.
        master_port: The value of `MASTER_PORT`; by default, a port that is free there.
        use_ipaddr: If true, the default address is that host's IPv4 address and not its name.
            "ipv6" gives its IPv6 address.
        proc_mesh: Another name for `procs`.

    Raises:
        AssertionError: Only one of `master_addr` and `master_port` is given.
        ValueError: The port is out of range, or the procs share one environment, as those of
            `local_proc_mesh` do.
    """
    procs = either("setup_torch_elastic_env", procs=procs, proc_mesh=proc_mesh)
    master, actors = _begin(procs, master_addr, master_port)
    try:
        master = master or actors.slice(**_origin(procs)).get_host_port.call_one(use_ipaddr).get()
        actors.setup_env.call(*master).get()
        _require_apart(actors.kept_its_rank.call().get())
    finally:
        stopped = actors.stop()
    stopped.get()


async def setup_torch_elastic_env_async(
    procs: ProcMesh | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: object = None,
    *,
    proc_mesh: ProcMesh | None = None,
) -> None:
    """Sets torchrun's variables on every proc, as `setup_torch_elastic_env` does, in async code.

    Args:
        procs: A proc mesh, or a slice of one. `LOCAL_RANK` counts its procs on each host.
        master_addr: The value of `MASTER_ADDR`; by default, the name of rank 0's host.
        master_port: The value of `MASTER_PORT`; by default, a port that is free there.
        use_ipaddr: If true, the default address is that host's IPv4 address and not its name.
            "ipv6" gives its IPv6 address.
        proc_mesh: Another name for `procs`.

    Raises:
        AssertionError: Only one of `master_addr` and `master_port` is given.
        ValueError: The port is out of range, or the procs share one environment, as those of
            `local_proc_mesh` do.
    """
    procs = either("setup_torch_elastic_env_async", procs=procs, proc_mesh=proc_mesh)
    master, actors = _begin(procs, master_addr, master_port)
    try:
        master = master or await actors.slice(**_origin(procs)).get_host_port.call_one(use_ipaddr)
        await actors.setup_env.call(*master)
        _require_apart(await actors.kept_its_rank.call())
    finally:
        stopped = actors.stop()
    await stopped


def _begin(procs: ProcMesh, addr: str | None, port: int | None) -> tuple[Any, Any]:
    if not isinstance(procs, ProcMesh):
        raise TypeError(f"the environment is set up on a ProcMesh, not on {procs!r}")
    if (addr is None) != (port is None):
        raise AssertionError("give both master_addr and master_port, or neither")
    if port is not None and not (str(port).isdigit() and 0 < int(port) < 2**16):
        raise ValueError(f"master_port must be from 1 to 65535, not {port!r}")
    return None if addr is None else (addr, port), procs.spawn("monarch.elastic_env", _Preparer)


def _require_apart(kept: ValueMesh[bool]) -> None:
    if not all(kept.values()):
        raise ValueError(
            "these procs share one os.environ, as those of local_proc_mesh() do, so they cannot"
            " each have a RANK; use proc_mesh() or a Simulation"
        )


def _origin(procs: ProcMesh) -> dict[str, int]:
    return dict.fromkeys(procs.extent, 0)


setup_env_for_distributed = setup_torch_elastic_env_async

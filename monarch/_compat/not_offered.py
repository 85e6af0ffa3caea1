"""Names that import, and raise an error which says what to use instead. Most are for TorchX."""

from collections.abc import Callable
from typing import NoReturn

_FOR_SPMD = "run the script on its hosts with monarch.spmd.SPMDActor"


def _refuse(name: str, instead: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} is for launching through TorchX, which this Monarch does not offer. Make a job"
        " instead, such as monarch.job.SlurmJob, SSHJob, ProcessJob or"
        f" monarch.job.kubernetes.KubernetesJob, and {instead}. See docs/jobs.md"
    )


class _Allocator:
    """A class, so that annotations and subclasses of it still load."""

    def __new__(cls, *args: object, **kwargs: object) -> NoReturn:
        _refuse(cls.__name__, "take the hosts from its state()")


class AllocConstraints(_Allocator):
    pass


class RemoteAllocator(_Allocator):
    pass


class TorchXRemoteAllocInitializer(_Allocator):
    pass


class SPMDJob:
    def __new__(cls, *args: object, **kwargs: object) -> NoReturn:
        _refuse(cls.__name__, _FOR_SPMD)


class PortForwarder:
    def __new__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "this Monarch does not offer PortForwarder. Reach a port with `ssh -L` or `kubectl"
            " port-forward`, and a cluster's workers with out_of_cluster=True. See docs/jobs.md"
        )


def _command(name: str, instead: str) -> Callable[..., NoReturn]:
    def command(*args: object, **kwargs: object) -> NoReturn:
        _refuse(f"{name}()", instead)

    command.__name__ = command.__qualname__ = name
    return command


create = _command("create", "call its apply()")
get_or_create = _command("get_or_create", "call its state()")
host_mesh = _command("host_mesh", "give it the size of each mesh")
info = _command("info", "read its `active`")
kill = _command("kill", "call its kill()")
kill_and_confirm = _command("kill_and_confirm", "call its kill()")
serve = _command("serve", _FOR_SPMD)
server_ready = _command("server_ready", "call its state()")

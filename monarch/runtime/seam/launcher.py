"""How a host agent starts procs, and what it starts them with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from monarch.runtime.errors import Cause
from monarch.runtime.util import Payload


class ProcOptions(TypedDict, total=False):
    """What may differ between the procs of one launch."""

    env: dict[str, str]
    program: str
    own_packages: bool  # that program's installed packages come before its host's
    bind: dict[str, str]


class LaunchSpec(TypedDict):
    """What the procs of a mesh start with."""

    name: str
    labels: Sequence[str]
    sizes: Sequence[int]
    per_host: int
    controller: str
    launcher: str  # the proc that asked for them
    env: dict[str, str]
    cwd: str
    path: Sequence[str]
    settings: dict[str, Any]
    preload: Sequence[str]  # modules that they will need, which a host may import for them


class Launcher(ABC):
    """How a host agent makes procs."""

    @abstractmethod
    def launch(
        self,
        proc: str,
        spec: LaunchSpec,
        options: ProcOptions,
        bootstrap: Payload,
        on_exit: Callable[[Cause], None],
    ) -> None:
        """Runs `launched.boot` in a new proc. `on_exit` is called once, even if it never starts."""

    @abstractmethod
    def kill(self, proc: str) -> None:
        """Does nothing if it has already exited."""

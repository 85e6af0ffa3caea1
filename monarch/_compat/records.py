"""The plain data of Meta's `monarch.tools`."""

import dataclasses
import enum
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

Folder = str | os.PathLike[str]


class Workspace:
    """A record of the folders that hold a project's code, which `sync_workspace` accepts.

    Args:
        dirs: The folders; or a mapping from each to a name, which is kept but not used.
        env: A description of a Python environment, which is kept but never copied.
    """

    def __init__(
        self, dirs: Iterable[Folder] | Mapping[Folder, str] | None = None, env: object = None
    ) -> None:
        if isinstance(dirs, str | os.PathLike):
            raise TypeError(f"dirs must be a list of folders, such as [{dirs!r}]")
        if not isinstance(dirs, Mapping):
            dirs = {folder: Path(folder).name for folder in dirs or ()}
        self.dirs = {Path(folder): name for folder, name in dirs.items()}
        self.env = env

    @staticmethod
    def null() -> "Workspace":
        """Returns a workspace that has no folders."""
        return Workspace()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workspace) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Workspace(dirs={self.dirs}, env={self.env!r})"


@dataclasses.dataclass
class Config:
    """A record of the options for a launch through TorchX. Nothing here reads it."""

    scheduler: str = "__NOT_SET__"
    scheduler_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    workspace: Workspace = dataclasses.field(default_factory=Workspace)
    dryrun: bool = False
    appdef: Any = None


class AddrType(enum.Enum):
    """The families of IP address, as `setup_torch_elastic_env` takes them in `use_ipaddr`."""

    Default = 1
    IPv4 = 2
    IPv6 = 3

"""Tells of a module as soon as it has been imported, so that a stand-in meets its first use."""

import importlib.abc
import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher(importlib.abc.MetaPathFinder):
    """Calls `on_import` once for each of those modules, when it is complete."""

    def __init__(self, names: Collection[str], on_import: Callable[[ModuleType], None]) -> None:
        self._awaited = dict.fromkeys(names)
        self._on_import = on_import

    def catch_up(self) -> None:
        """For those that were imported while this was not in `sys.meta_path`."""
        for name in list(self._awaited):
            module = sys.modules.get(name)
            if module is not None and not getattr(module.__spec__, "_initializing", False):
                self._tell(name, module)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            loader, execute = spec.loader, spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                self._tell(name, module)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def _tell(self, name: str, module: ModuleType) -> None:
        if name in self._awaited:
            del self._awaited[name]
            self._on_import(module)

"""The hash of a value's pickle, by which a sender tells whether that value has changed.

A fingerprint is shallow: it leaves out the globals that a function uses, and has only the id of any
definition inside it, since those have fingerprints of their own.
"""

import functools
import hashlib
import itertools
import math
from types import SimpleNamespace
from typing import Any

from monarch.runtime.proc.pickling.reducing import Reducer
from monarch.runtime.proc.pickling.script import Scripts
from monarch.runtime.proc.pickling.supplied_values import supplied
from monarch.runtime.proc.pickling.wrappers import Recipe

_never_the_same = (b"%d" % number for number in itertools.count())


class TooLarge(Exception):
    pass


class Fingerprint(Reducer):
    def __init__(
        self, scripts: Scripts, value: object, in_full: object = None, bytes_max: float = math.inf
    ) -> None:
        """`in_full` is the one definition that is not left out, if any."""
        hashed, size_bytes = hashlib.sha256(), 0

        def add(data: Any) -> None:
            nonlocal size_bytes
            if (size_bytes := size_bytes + len(data)) > bytes_max:
                raise TooLarge
            hashed.update(data)

        super().__init__(SimpleNamespace(write=add), scripts, lambda buffer: add(buffer.raw()))
        self._in_full = in_full
        self._has_supplied_value = False  # its pickle is only a key, and says nothing of it
        self.dump(value)
        self.digest = next(_never_the_same) if self._has_supplied_value else hashed.digest()[:16]

    @functools.cached_property
    def objects(self) -> dict[int, object]:
        """All that is in the value, by id()."""
        return {id: obj for id, (_, obj) in self.memo.copy().items()}

    def _reduce_function(self, function: Any) -> Any:
        self._has_supplied_value |= function is supplied
        return super()._reduce_function(function)

    def _meet_script_function(
        self, function: Any, slots: dict[str, Any], used: dict[str, Any]
    ) -> object:
        slots["_cloudpickle_submodules"] = []  # these grow as the sender imports more
        return None

    def _by_value(
        self, obj: Any, recipe: Recipe, is_definition: bool, names: dict[str, Any], used: list[str]
    ) -> tuple[Any, ...]:
        if is_definition and obj is not self._in_full:
            return str, (self._scripts.definitions.entry(obj).id,)
        return recipe.make, recipe.args, recipe.state, None, None, recipe.fill

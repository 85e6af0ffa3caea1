"""Spares a message that holds an instance of a script's class the cost of pickling that class.

A *bundle* is the pickle of one class with all that it uses. It is made once, and serves until its
witness sees a change. A proc that has answered a call which carried it *holds* it, and is sent only
its number from then on. The proc that made the class is sent only the class's id.

Only classes that their maker keeps for good are bundled (`definitions.py`). A message with any
other code of the script in it has no bundles, since that code may share objects with theirs.
"""

import itertools
import pickle
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Final

from monarch.runtime.proc.pickling.definitions import is_kept, is_kept_by
from monarch.runtime.proc.pickling.script import Scripts, receiving
from monarch.runtime.proc.pickling.witness import Witness
from monarch.runtime.util import OwnLock

_HOLDERS_MAX: Final = 4096
_WASTED_MAX: Final = 3  # bundles in a row that served one message, before a class is given up

_storing = OwnLock()


@dataclass(eq=False)
class Bundle:
    data: bytes
    witness: Witness | None
    # Whatever was sent of its parts in other messages, which a receiver may have taken instead.
    editions: Callable[[], object]
    has_shareable_globals: bool = False
    number: int = 0
    wasted: int = 0
    holders: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._editions_then = self.editions()

    def is_current(self) -> bool:
        assert self.witness is not None
        return self.witness.is_unchanged() and self.editions() == self._editions_then

    def add_holder(self, proc: str) -> None:
        if len(self.holders) >= _HOLDERS_MAX:
            self.holders.clear()
        self.holders.add(proc)


@dataclass
class _Received:
    number: int
    data: bytes
    cls: type
    refills: int  # of this proc's definitions, when it was last loaded


class Bundles:
    """Those that one proc has made and received."""

    def __init__(self, scripts: Scripts) -> None:
        self._scripts = scripts
        self._numbers = itertools.count(1)
        self._made: dict[str, Bundle] = {}  # by the class's id
        self.received: dict[tuple[str, str], _Received] = {}  # by that id and the sender

    def reduce(
        self,
        cls: type,
        receivers: Collection[str],
        make: Callable[[type], Bundle],
        used: list[Bundle],
        carried: list[Bundle],
    ) -> tuple[Any, ...] | None:
        """`receivers` is empty if unknown. The bundle goes in `used`, and if whole, `carried`."""
        scripts = self._scripts
        if not is_kept(id := scripts.definitions.entry(cls).id):
            return None
        if len(receivers) == 1 and is_kept_by(id, *receivers):
            return _find_kept, (id,)
        bundle = self._made.get(id)
        if bundle is not None and (bundle.witness is None or bundle.wasted >= _WASTED_MAX):
            return None
        if bundle is not None and bundle.is_current():
            bundle.wasted = 0
        else:
            wasted = bundle.wasted + 1 if bundle else 0
            bundle = make(cls)
            bundle.number, bundle.wasted = next(self._numbers), wasted
            self._made[id] = bundle
            if bundle.witness is None:
                return None
        used.append(bundle)
        if receivers and bundle.holders.issuperset(receivers):
            return _open, (id, scripts.proc, bundle.number)
        carried.append(bundle)
        return _open, (id, scripts.proc, bundle.number, bundle.data)


def bundles_of(scripts: Scripts) -> Bundles:
    if scripts.bundles is None:
        scripts.bundles = Bundles(scripts)
    bundles: Bundles = scripts.bundles
    return bundles


def _find_kept(id: str) -> type:
    return receiving().definitions.kept[id]


def _open(id: str, sender: str, number: int, data: bytes = b"") -> type:
    scripts = receiving()
    received, definitions = bundles_of(scripts).received, scripts.definitions
    last = received.get((id, sender))
    if last is None or number > last.number:
        cls = pickle.loads(data)
        with _storing:  # another actor may have loaded a later one meanwhile
            if (last := received.get((id, sender))) is None or number > last.number:
                last = received[id, sender] = _Received(number, data, cls, definitions.refills)
    elif last.refills != definitions.refills:  # an older message may have undone it
        pickle.loads(last.data)
        last.refills = definitions.refills
    return last.cls

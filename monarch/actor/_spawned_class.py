"""Finds the class of a mesh that was received, by asking the proc that spawned it.

The class does not travel with a mesh: its holder may be unable to import it, and one from the
script would bring its globals along in every message.
"""

from typing import Any

from monarch.actor._actor import Actor
from monarch.actor._decorators import endpoint
from monarch.actor._singletons import singleton
from monarch.runtime.proc import Proc, context
from monarch.runtime.roster import Roster
from monarch.runtime.util import without_loop


class ClassLookup(Actor):
    @endpoint
    def class_of(self, key: str) -> Any:
        running = context.running()
        assert running is not None
        return _owned_class(running.proc, key)


def of(home: Proc, roster: Roster) -> Any:
    assert roster.creator is not None
    caller, spawner = context.speaker(home), roster.creator.proc_id
    if caller.proc.id == spawner:
        found = _owned_class(caller.proc, roster.key)
    else:
        with without_loop():
            lookup = singleton("monarch.classes", ClassLookup, caller, spawner)
            found = lookup.class_of.call_one(roster.key).get()
    if found is None:
        raise RuntimeError(f"the class of {roster.name} is no longer known, since it was stopped")
    return found


def _owned_class(proc: Proc, key: str) -> Any:
    owned = proc.owned.actors_of(key)
    return None if owned is None else getattr(owned.handle, "_class", None)

"""Lets a proc ask the controller for a class or function of the script that it has not been sent.

Stock pickle needs that to load a checkpoint which names one, in an actor whose own code does not.
"""

import sys

from monarch.actor._actor import Actor
from monarch.actor._decorators import endpoint
from monarch.actor._singletons import singleton
from monarch.runtime.proc import context
from monarch.runtime.proc.pickling import MainModule
from monarch.runtime.util import without_loop


class ScriptLookup(Actor):
    @endpoint
    def definition(self, name: str) -> object:
        found = vars(sys.modules["__main__"]).get(name)
        is_code = hasattr(found, "__qualname__") and getattr(found, "__module__", "") == "__main__"
        return found if is_code else None


def _ask_controller(name: str) -> object:
    running = context.running()
    if running is None or running.proc.mailbox.is_locked():
        return None
    with without_loop():
        return singleton("monarch.script", ScriptLookup).definition.call_one(name).get()


MainModule.ask_controller = staticmethod(_ask_controller)

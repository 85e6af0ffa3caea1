"""Lets a proc ask the controller for a global of the script that it has not been sent.

Stock pickle needs that to load a checkpoint which names a class, in an actor whose own code does
not. So does code from a peer, which leaves out the globals that are large or cannot be pickled.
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
    def user_of(self, name: str, only_code: bool) -> object:
        """A function that uses the global, and so takes it along."""
        names = vars(sys.modules["__main__"])
        found = names.get(name)
        is_code = hasattr(found, "__qualname__") and getattr(found, "__module__", "") == "__main__"
        if name in names and name.isidentifier() and (is_code or not only_code):
            return eval(f"lambda: {name}", names)
        return None


def _ask_controller(name: str, only_code: bool) -> None:
    running = context.running()
    if running is None or running.proc.is_inherited or running.proc.mailbox.is_locked():
        return
    with without_loop():
        singleton("monarch.script", ScriptLookup).user_of.call_one(name, only_code).get()


MainModule.ask_controller = staticmethod(_ask_controller)

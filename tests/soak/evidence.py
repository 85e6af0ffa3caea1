"""Facts that pass between processes as files, so that they rest on nothing that is under test.

A complaint is written at once, and so counts even if its author is killed a moment later.
"""

import faulthandler
import fcntl
import os
import signal

STACKS_SIGNAL = signal.SIGRTMIN + 1


def offer_stacks():
    faulthandler.register(STACKS_SIGNAL)


class Evidence:
    def __init__(self, folder):
        self._folder = str(folder)

    def complain(self, problem):
        with open(f"{self._folder}/complaints", "a") as file:
            file.write(f"pid {os.getpid()}: {problem}\n")

    def complaints(self):
        with open(f"{self._folder}/complaints", "a+") as file:
            file.seek(0)
            return file.read()

    def condemn(self, name):
        """Call it just before the signal that ends that party, or has it given up."""
        open(f"{self._folder}/condemned {name}", "x").close()

    def is_condemned(self, name):
        return os.path.exists(f"{self._folder}/condemned {name}")

    def occupy(self, rank):
        """Takes a lock that no fork inherits, and that only the end of this process releases."""
        descriptor = os.open(f"{self._folder}/rank {rank}", os.O_CREAT | os.O_RDWR)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.complain(f"rank {rank} has started beside the process that it replaces")

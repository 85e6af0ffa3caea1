"""Runs a generator function in a new interpreter, and brings back what it yields."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import cloudpickle

from monarch.runtime.util import python_command, standard_streams


class FreshInterpreter:
    def __init__(self, work: Callable[[], Iterator[Any]], env: Mapping[str, str]) -> None:
        try:
            request = cloudpickle.dumps(work)
        except Exception as error:
            error.add_note("The program must be picklable, since it runs in another interpreter.")
            raise
        standard_streams.plug()
        readable, writable = os.pipe()
        self._results: IO[bytes] = open(readable, "rb")  # noqa: SIM115
        self._process = subprocess.Popen(
            python_command(sys.executable, __name__, writable),
            stdin=subprocess.PIPE,
            pass_fds=[writable],
            env={**os.environ, **env},
            start_new_session=True,  # Ctrl-C is for us; we then close it
        )
        os.close(writable)
        assert self._process.stdin is not None
        with self._process.stdin:
            self._process.stdin.write(request)

    def __next__(self) -> Any:
        try:
            return pickle.load(self._results)
        except EOFError:
            status = self._process.wait()
            raise RuntimeError(f"a helper interpreter exited early, with status {status}") from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._results.close()


def main(descriptor: int) -> None:
    standard_streams.replace_missing()
    del sys.argv[1:]
    work = pickle.loads(sys.stdin.buffer.read())
    with open(descriptor, "wb") as results:
        for result in work():
            pickle.dump(result, results)
            results.flush()

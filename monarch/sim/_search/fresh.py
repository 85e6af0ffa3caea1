"""Calls a function in a new interpreter, once for each value that it is sent, and in order."""

import contextlib
import io
import marshal
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from types import CodeType
from typing import IO, Any

import cloudpickle

from monarch.runtime.util import python_command, standard_streams


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        if type(obj) is CodeType:  # cloudpickle would drop its file's name
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


class FreshInterpreter:
    def __init__(self, work: Callable[[Any], Any], env: Mapping[str, str]) -> None:
        try:
            _Pickler(request := io.BytesIO()).dump(work)
        except Exception as error:
            error.add_note("The program must be picklable, since it runs in another interpreter.")
            raise
        standard_streams.plug()
        readable, writable = os.pipe()
        self._results: IO[bytes] = open(readable, "rb")  # noqa: SIM115
        theirs, ours = os.pipe()
        self._requests: IO[bytes] = open(ours, "wb")  # noqa: SIM115
        self._process = subprocess.Popen(
            python_command(sys.executable, __name__, theirs, writable),
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs, writable],
            env={**os.environ, **env},
            start_new_session=True,  # Ctrl-C is for us; we then close it
        )
        os.close(writable)
        os.close(theirs)
        self.send(request.getvalue())

    def send(self, value: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` says what became of it
            pickle.dump(value, self._requests)
            self._requests.flush()

    def receive(self) -> Any:
        try:
            return pickle.load(self._results)
        except EOFError:
            status = self._process.wait()
            raise RuntimeError(f"a helper interpreter exited early, with status {status}") from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._results.close()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()


def main(readable: int, writable: int) -> None:
    standard_streams.replace_missing()
    del sys.argv[1:]
    with open(readable, "rb") as requests, open(writable, "wb") as results:
        work = pickle.loads(pickle.load(requests))
        while requests.peek():
            pickle.dump(work(pickle.load(requests)), results)
            results.flush()

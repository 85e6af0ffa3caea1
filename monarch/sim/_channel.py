"""Calls between the controller's process and an isolated proc's, nested as calls in one thread are.

Values travel as copies. Callbacks, and instances of `Stays`, stay where they are, and the other
side gets a `Far` through which it uses them. A container that is read through a `Far` is a copy
too, so shared state is changed by calling a method or by setting an attribute.
"""

import functools
import gc
import importlib
import io
import pickle
import socket
import struct
import sys
import weakref
from collections.abc import Callable
from operator import getitem, setitem
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, Final, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_HEADER: Final = struct.Struct("<Q")
_CALL, _RETURN, _RAISE = range(3)
_run_at_caller: set[object] = set()
_decoding: list["Channel"] = []


class Stays:
    """An instance is never copied to another process."""

    __slots__ = ()


class Lent:
    """Is unpickled as a `Far` for an object of any class."""

    def __init__(self, value: object) -> None:
        self.value = value


def runs_at_caller(method: F) -> F:
    """For a method that blocks. Called on a `Far`, it runs here, with that `Far` for `self`."""
    _run_at_caller.add(method)
    return method


class Far:
    """An object of the process at the other end of a channel."""

    _channel: "Channel"
    _id: int
    _kind: type

    def __init__(self, channel: "Channel", id: int, kind: type) -> None:
        vars(self).update(_channel=channel, _id=id, _kind=kind)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._kind, name, None)
        if not isinstance(member, FunctionType):
            return self._channel.call(getattr, self, name)
        if member in _run_at_caller:
            return MethodType(member, self)
        return lambda *args, **kwargs: self._channel.call(_call_method, self, name, args, kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        self._channel.call(setattr, self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._channel.call(_call_method, self, "__call__", args, kwargs)

    def __getitem__(self, key: object) -> Any:
        return self._channel.call(getitem, self, key)

    def __setitem__(self, key: object, value: object) -> None:
        self._channel.call(setitem, self, key, value)

    def __str__(self) -> str:
        return str(self._channel.call(str, self))


def _call_method(target: object, name: str, args: Any, kwargs: Any) -> Any:
    return getattr(target, name)(*args, **kwargs)


class _Loan(weakref.ref[Far]):
    id: int
    count: int  # how often it has been received


class Channel:
    """One end. Once it is closed, every call returns None."""

    def __init__(self, sock: socket.socket) -> None:
        self.is_open = True
        self.depth = 0  # calls of ours that are waiting for their answers
        self.proc: object = None  # this end's object for the proc, which is sent as the other's
        self._socket = sock
        self._reader = sock.makefile("rb")
        self._lent: dict[int, list[Any]] = {}  # by id(): the object, and how often it was sent
        self._borrowed: dict[int, _Loan] = {}
        self._dropped: list[_Loan] = []

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a function that both sides can import, over there."""
        if not self.is_open:
            return None
        data = self._encode(_CALL, (function, args))
        self.depth += 1
        try:
            kind, value = self._exchange(data)
        finally:
            self.depth -= 1
        if kind == _RAISE:
            raise value
        return value

    def serve(self) -> None:
        """Answers calls until the other end closes."""
        self._exchange(b"")

    def close(self) -> None:
        self.is_open = False
        self._lent.clear()
        self._reader.close()
        self._socket.close()

    def news(self) -> object:
        """Rides on every message, for the other end's `hear`."""
        return None

    def hear(self, news: Any) -> None:
        pass

    def reduce(self, obj: object) -> Any:
        return NotImplemented

    def _exchange(self, data: bytes) -> tuple[int, Any]:
        while incoming := self._send_and_receive(data):
            try:
                kind, value = self._decode(incoming)
                if kind != _CALL:
                    return kind, value
                function, args = value
                data = self._encode(_RETURN, function(*args))
            except Exception as error:
                if incoming[0] != _CALL:
                    raise
                data = self._encode(_RAISE, error)
            except BaseException:
                self.close()  # Ctrl-C, and the other side will never get its answer
                raise
            value = function = args = None
        return _RETURN, None

    def _send_and_receive(self, data: bytes) -> bytes:
        # A finalizer must not start a call of its own while it is the other side's turn.
        was_collecting, incoming = gc.isenabled(), b""
        gc.disable()
        try:
            if self.is_open:
                self._socket.sendall(data and _HEADER.pack(len(data)) + data)
                if len(header := self._reader.read(_HEADER.size)) == _HEADER.size:
                    [size] = _HEADER.unpack(header)
                    incoming = body if len(body := self._reader.read(size)) == size else b""
        except ConnectionError:
            pass
        finally:
            if was_collecting:
                gc.enable()
            if not incoming:
                self.close()
        return incoming

    def _encode(self, kind: int, value: object) -> bytes:
        stream = io.BytesIO()
        stream.write(bytes([kind]))
        _Pickler(stream, self).dump(value)
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        for loan in dropped:
            if self._borrowed.get(loan.id) is loan:
                del self._borrowed[loan.id]
        pickle.dump((self.news(), [(loan.id, loan.count) for loan in dropped]), stream, 5)
        return stream.getvalue()

    def _decode(self, data: bytes) -> tuple[int, Any]:
        stream = io.BytesIO(data)
        stream.seek(1)
        _decoding.append(self)
        try:
            value = _Unpickler(stream).load()
        finally:
            _decoding.pop()
        news, dropped = pickle.load(stream)
        self.hear(news)
        for id, count in dropped:
            entry = self._lent[id]
            entry[1] -= count
            if not entry[1]:
                del self._lent[id]
        return data[0], value

    def _lend(self, obj: object, kind: type) -> tuple[Any, ...]:
        self._lent.setdefault(id(obj), [obj, 0])[1] += 1
        return _borrow, (id(obj), kind)


def _borrow(id: int, kind: type) -> Far:
    channel = _decoding[-1]
    loan = channel._borrowed.get(id)
    if loan is None or (far := loan()) is None:
        far = Far(channel, id, kind)
        loan = channel._borrowed[id] = _Loan(far, channel._dropped.append)
        loan.id, loan.count = id, 0
    loan.count += 1
    return far


def _take_back(id: int) -> object:
    return _decoding[-1]._lent[id][0]


def the_proc() -> Any:
    """While a message is unpickled: this end's object for the proc."""
    return _decoding[-1].proc


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("monarch.sim._torch.") and "torch" not in sys.modules:
            # Importing torch imports those modules, so it must not happen halfway through one.
            importlib.import_module("torch")
        return super().find_class(module, name)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, channel: Channel) -> None:
        super().__init__(stream, 5)
        self._channel = channel

    def reducer_override(self, obj: Any) -> Any:
        kind, channel = type(obj), self._channel
        if kind is FunctionType:
            return channel._lend(obj, object) if "<" in obj.__qualname__ else NotImplemented
        if obj is channel.proc:
            return the_proc, ()
        if kind is Far:
            is_ours = obj._channel is channel
            return (_take_back, (obj._id,)) if is_ours else channel._lend(obj, object)
        if kind is Lent:
            return channel._lend(obj.value, type(obj.value))
        if isinstance(obj, Stays):
            return channel._lend(obj, kind)
        if kind in (MethodType, BuiltinMethodType):
            is_bound = not isinstance(obj.__self__, type | ModuleType | None)
            return channel._lend(obj, object) if is_bound else NotImplemented
        if kind is functools.partial:
            return channel._lend(obj, object)
        return (memoryview, (bytes(obj),)) if kind is memoryview else channel.reduce(obj)


def in_controllers_process(function: F) -> F:
    """For a function of shared state, whose first argument is the proc that calls it."""

    @functools.wraps(function)
    def stand_in(proc: Any, *args: Any, **kwargs: Any) -> Any:
        if proc.channel is None:
            return function(proc, *args, **kwargs)
        return proc.channel.call(_call_method, stand_in, "__call__", (proc, *args), kwargs)

    return stand_in  # type: ignore[return-value]

"""Describes all that two nodes must agree on. Run it to record a new version of the protocol."""

import dataclasses
import importlib
import inspect
import io
import pickle
import struct
import sys
from pathlib import Path
from unittest import mock

from monarch.actor import Actor, Channel, endpoint, proc_mesh
from monarch.rdma import RDMABuffer
from monarch.runtime import messages
from monarch.runtime.proc import context
from monarch.runtime.transport.mailbox import Mailbox
from monarch.sim import Simulation

RECORD = Path(__file__).parents[1] / "fixtures" / f"protocol_v{messages.PROTOCOL_VERSION}.txt"

# The records and constants of these modules travel between machines.
MODULES = [
    "monarch.runtime.messages",
    "monarch.runtime.errors",
    "monarch.runtime.roster",
    "monarch.runtime.transport.wire",
    "monarch.runtime.seam.launcher",
    "monarch.runtime.seam.inspector",
    "monarch.runtime.observe.status",
    "monarch.runtime.observe.log_forwarding",
    "monarch.backends.trust.handshake",
    "monarch.backends.trust.credentials",
    "monarch.backends.net.admission",
    "monarch.backends.net.gateway",
    "monarch.backends.workers.protocol",
    "monarch.actor._interface",
    "monarch.rdma._requests",
    "monarch.telemetry._records",
    "monarch.runtime.proc.pickling.definitions",
    "monarch.runtime.proc.pickling.sharing",
    "monarch.tensor_engine._wire.commands",
    "monarch.tensor_engine._wire.kernel",
    "monarch.tensor_engine._wire.layout",
    "monarch.tensor_engine._wire.trees",
]


class Peer(Actor):
    @endpoint
    def echo(self, value):
        return value


def definitions(path):
    for name, value in vars(importlib.import_module(path)).items():
        if isinstance(value, type) and value.__module__ == path:
            is_record = issubclass(value, tuple | dict) or dataclasses.is_dataclass(value)
            if is_record and not name.startswith("_"):
                kind = f" = {messages.KINDS[value]}" if value in messages.KINDS else ""
                yield f"{name}({', '.join(value.__annotations__)}){kind}"
            elif "._wire." in path:  # its plain classes are pickled too
                yield f"{name}({', '.join(inspect.signature(value).parameters)})"
        elif name.isupper() and not name.startswith("_") and "_MAX" not in name:
            if isinstance(value, struct.Struct):
                yield f"{name} = {value.format!r}"
            elif isinstance(value, int | str | bytes):
                yield f"{name} = {value!r}"


def bare_tuples():
    """Calls and replies have no record, so their lengths are taken from live ones."""
    mesh, lengths, send = proc_mesh(gpus=1).spawn("peer", Peer).get(), set(), Mailbox.send

    def spy(mailbox, peer, message, lane=None):
        if type(message) is tuple:
            detail = message[messages.DETAIL] if message[0] == messages.CALL else ()
            lengths.add(f"kind {message[0]}: {len(message)} fields, {len(detail)} details")
        return send(mailbox, peer, message, lane)

    with mock.patch.object(Mailbox, "send", spy):
        mesh.echo.call_one(1).get()
    return sorted(lengths)


def pickled_names():
    """What the receiver of each kind of handle must be able to import."""

    class ByValue:
        pass

    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}:{name}")
            return super().find_class(module, name)

    procs = proc_mesh(gpus=1)
    mesh, (port, _receiver) = procs.spawn("peer", Peer), Channel.open()
    values = mesh.echo.call(1).get()
    handles = [procs, procs.host_mesh, mesh, mesh.echo, port, values, RDMABuffer(b"."), ByValue]
    proc = context.running().proc
    token = context.unpickling_var.set(proc)
    Unpickler(io.BytesIO(proc.serializer.dumps(handles))).load()
    context.unpickling_var.reset(token)
    return sorted(name for name in names if name.startswith("monarch"))


def describe():
    sections = {path: list(definitions(path)) for path in MODULES}
    with Simulation():
        sections |= {"bare tuples": bare_tuples(), "pickled by name": pickled_names()}
    return "".join(
        f"{title}\n" + "".join(f"  {line}\n" for line in lines) for title, lines in sections.items()
    )


if __name__ == "__main__":
    if RECORD.exists():
        sys.exit(f"{RECORD.name} is already recorded: raise PROTOCOL_VERSION first")
    RECORD.write_text(describe())

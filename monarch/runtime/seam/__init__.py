"""The seam: all that the runtime needs from the world, as interfaces that a backend implements.

`backend` is the main one. The others are its parts: connections, threads, launching procs, devices,
remote memory, inspection, observers and the control server.

Threads: a backend may be called from any thread, and it calls back on its I/O thread.

Lock: a backend knows nothing of it. The runtime may hold it during any call here, except for those
whose docstrings say that they block.
"""

from monarch.runtime.seam.backend import Backend, Cancellable
from monarch.runtime.seam.connection import Connection, PlacingReceiver, Receiver
from monarch.runtime.seam.control import ControlServer, Visit, services
from monarch.runtime.seam.devices import DeviceQueue, Devices, process_group_of, span
from monarch.runtime.seam.inspector import STREAMS, Frame, Inspector, OnOutput, Pipe, Stack, Vitals
from monarch.runtime.seam.launcher import Launcher, LaunchSpec, ProcOptions
from monarch.runtime.seam.observer import Observer
from monarch.runtime.seam.remote_memory import Exposure, Region, RemoteMemory, Ticket
from monarch.runtime.seam.segments import OutOfReach, Segments, SharedPayload
from monarch.runtime.seam.threads import Doorbell, OsDoorbell, Threads

__all__ = [
    "STREAMS",
    "Backend",
    "Cancellable",
    "Connection",
    "ControlServer",
    "DeviceQueue",
    "Devices",
    "Doorbell",
    "Exposure",
    "Frame",
    "Inspector",
    "LaunchSpec",
    "Launcher",
    "Observer",
    "OnOutput",
    "OsDoorbell",
    "OutOfReach",
    "Pipe",
    "PlacingReceiver",
    "ProcOptions",
    "Receiver",
    "Region",
    "RemoteMemory",
    "Segments",
    "SharedPayload",
    "Stack",
    "Threads",
    "Ticket",
    "Visit",
    "Vitals",
    "process_group_of",
    "services",
    "span",
]

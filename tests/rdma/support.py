"""What the RDMA tests share. Workers import this module, so it leaves pytest and torch out."""

import os
import random
import re
import time
from pathlib import Path

from monarch.actor import Actor, endpoint
from monarch.rdma import RDMABuffer

MIB = 1 << 20
PATIENCE_S = 30
REAL_ROUTES = ["shm", "cma", "tcp"]
ROUTES = ["sim", *REAL_ROUTES]


class Holder(Actor):
    @endpoint
    def lend(self, make, kind=RDMABuffer):
        self.data = make()
        self.buffer = kind(self.data)
        return self.buffer

    @endpoint
    def run(self, function, *args):
        return function(self, *args)


class Remote:
    """A Holder in another proc, whose calls are waited for."""

    def __init__(self, procs):
        self.procs = procs
        self.actor = procs.spawn("holder", Holder)

    def lend(self, make, kind=RDMABuffer):
        return self.actor.lend.call_one(make, kind).get(PATIENCE_S)

    def run(self, function, *args):
        return self.actor.run.call_one(function, *args).get(PATIENCE_S)

    def bytes(self):
        return self.run(lambda holder: raw(holder.data))


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def filled(size, value=0):
    """A tensor of bytes in torch's own memory, which every route can take."""
    import torch

    return torch.full((size,), value, dtype=torch.uint8)


def tensor_of(data):
    import torch

    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def raw(data):
    """Its bytes. A tensor is cloned, since lending it to numpy would change its route."""
    if hasattr(data, "detach"):
        import torch

        data = data.detach().cpu().clone().reshape(-1).view(torch.uint8).numpy()
    return data.tobytes() if hasattr(data, "tobytes") else bytes(data)


def read(buffer):
    data = bytearray(buffer.size())
    assert buffer.read_into(data).get(PATIENCE_S) == len(data)
    return data


def values_in(data):
    """The distinct bytes: quicker than `set`, and shorter than the data in a failure's report."""
    values = set()
    while data:
        values.add(data[0])
        data = data.translate(None, data[:1])
    return values


def soon(condition, timeout_s=PATIENCE_S / 2):
    deadline_s = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline_s:
        time.sleep(0.01)
    return condition()


def status_bytes(field, pid="self"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def transfer(peer, buffer, writing, offset, length, salt):
    """In the peer, which has no need of torch. Gives its memory, with a margin on each side."""
    local = bytearray(b"<" + peer.noise[salt : salt + length] + b">")
    try:
        (buffer.write_from if writing else buffer.read_into)(memoryview(local)[1:-1], offset).get()
    except ValueError:
        return False, local
    return True, local


def route_of_tensors(route):
    """Older versions of torch cannot move a storage to shared memory under its views."""
    import torch

    shm = "shm" if hasattr(torch.UntypedStorage, "_swap_data_ptr_") else "cma"
    return {"sim": "tcp", "shm": shm}.get(route, route)

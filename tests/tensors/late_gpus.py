"""GPUs and NCCL for the real backend's devices, on the CPU, as late and as strict as they may be.

Nothing runs until a thread waits for it, and then only what that wait depends on. Until then a
result is NaN. So a missing event or wait gives a wrong number every time, where a GPU would give
one now and then. What NCCL forbids is noted in `LateGpus.faults`.

The procs must be those of `local_proc_mesh`. Their "cuda" is the torch device "cpu:1".
"""

import itertools
import os
import threading
import weakref
from collections import defaultdict, deque
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from monarch.backends.node import devices

DEVICE = torch.device("cpu", 1)


class LateGpus:
    """It stands in for `torch.cuda`."""

    def __init__(self, monkeypatch, count):
        self.faults = []
        self.groups = []  # weak references to the NCCL groups
        self.launches = defaultdict(list)  # by device, the name of each launch's group
        self.whole_waits = 0
        self.ruined = {}  # by device, the error
        self.before_launch = lambda group: None
        self.changed = threading.Condition()
        self.queued = defaultdict(dict)  # by group name and number, each member's collective
        self._count = count
        self._thread = threading.local()
        self._streams = []
        self._defaults = [Stream(self, index) for index in range(count)]
        self._memory = weakref.WeakSet()
        self.aborting = threading.local()
        monkeypatch.setattr(devices, "gpus", self)
        monkeypatch.setattr(devices, "process_group_of", Group)
        monkeypatch.setattr(devices.RealQueue, "cuda", lambda queue: DEVICE)
        monkeypatch.setattr(devices.RealQueue, "is_cuda", lambda queue, it: self.holds(it))
        nccl = type("ProcessGroupNCCL", (Nccl,), {"gpus": self})
        monkeypatch.setattr(dist, "ProcessGroupNCCL", nccl, raising=False)

    def is_available(self):
        return True

    def device_count(self):
        return self._count

    def set_device(self, device):
        if not hasattr(self._thread, "index"):
            Kernels(self).__enter__()
        self._thread.index = getattr(device, "index", device)

    def current_device(self):
        return self._thread.index

    def Stream(self, device):
        return Stream(self, device.index)

    def set_stream(self, stream):
        self._thread.stream = stream

    def current_stream(self, device=None):
        index = self._thread.index if device is None else device.index
        return getattr(self._thread, "stream", self._defaults[index])

    def synchronize(self, device):
        self.whole_waits += 1
        for stream in list(self._streams):
            if stream.index == device.index:
                stream.synchronize()

    def holds(self, value):
        return isinstance(value, torch.Tensor) and value.untyped_storage() in self._memory

    def hold(self, tensor):
        self._memory.add(tensor.untyped_storage())
        tensor.fill_(torch.nan if tensor.is_floating_point() else 1)


class Stream:
    """Each step returns False if it must wait for a launch that no thread has made yet."""

    def __init__(self, gpus, index):
        self.gpus, self.index = gpus, index
        self._steps = deque()
        self._given = self._done = 0
        gpus._streams.append(self)

    def add(self, step):
        with self.gpus.changed:
            self._steps.append(step)
            self._given += 1
            self.gpus.changed.notify_all()

    def record_event(self):
        count = self._given
        return lambda: self._run_to(count)

    def wait_event(self, event):
        self.add(event)

    def synchronize(self):
        with self.gpus.changed, torch._C._DisableTorchDispatch():
            self.gpus.changed.wait_for(self.record_event())
        self.query()

    def query(self):
        if self.index in self.gpus.ruined:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def _run_to(self, count):
        while self._done < count:
            try:
                if self._steps[0]() is False:
                    return False
            except IndexError as error:
                self.gpus.ruined[self.index] = error
            self._steps.popleft()
            self._done += 1
        return True


class Kernels(TorchDispatchMode):
    """Queues each op that touches the device."""

    def __init__(self, gpus):
        super().__init__()
        self._gpus = gpus

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # importing it takes seconds

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        gpus, kwargs = self._gpus, kwargs or {}
        on_device = any(map(gpus.holds, tree_leaves((args, kwargs))))
        goes_there = kwargs.get("device") == DEVICE if kwargs.get("device") else on_device
        if op.is_view or not (on_device or goes_there):
            return op(*args, **kwargs)
        stream = gpus.current_stream()
        stream.query()
        if not goes_there or op is torch.ops.aten._local_scalar_dense.default:
            stream.synchronize()
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            stream.add(lambda: op(*args, **kwargs))
            return args[0]
        result = op(*args, **kwargs)
        gpus.hold(result)
        stream.add(lambda: result.copy_(op(*args, **kwargs)))
        return result


class Nccl:
    gpus: LateGpus
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        gpus = self.gpus
        if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0":
            gpus.faults.append("a group has torch's watchdog")
        self.name = store.compare_set("name", "", str(id(self)))
        self.rank, self.size, self.index = rank, size, gpus.current_device()
        self.error = "SUCCESS"
        self._state = SimpleNamespace(is_aborted=False, unfinished=0)
        self._stream = Stream(gpus, self.index)
        self._numbers = itertools.count()
        gpus.groups.append(weakref.ref(self))

    def allreduce(self, tensors, options):
        def add(parts):
            total = sum(part for (part,) in parts)
            for (part,) in parts:
                part.copy_(total)

        return self._launch(add, *tensors)

    def broadcast(self, tensors, options):
        def spread(parts):
            for (part,) in parts:
                part.copy_(parts[options.rootRank][0])

        return self._launch(spread, *tensors)

    def _launch(self, kernel, *tensors):
        gpus, state, size, stream = self.gpus, self._state, self.size, self.gpus.current_stream()
        gpus.before_launch(self)
        self._stream.wait_event(stream.record_event())
        ours = SimpleNamespace(kind=kernel.__name__, tensors=tensors, has_run=False, group=state)
        ours.inputs_ready = self._stream.record_event()

        def step():
            if state.is_aborted or ours.has_run:
                return True
            if len(members) < size or any(it.group.is_aborted for it in members.values()):
                return False
            parts = [members[rank] for rank in range(size)]
            if not all(part.inputs_ready() for part in parts):
                return False
            if len({(part.kind, part.tensors[0].shape) for part in parts}) > 1:
                gpus.faults.append("the ranks launched different collectives")
            else:
                kernel([part.tensors for part in parts])
            for part in parts:
                part.has_run = True
                part.group.unfinished -= 1
            return True

        with gpus.changed:
            members = gpus.queued[self.name, next(self._numbers)]
            members[self.rank] = ours
            state.unfinished += 1
            gpus.launches[self.index].append(self.name)
            self._stream.add(step)
        ended = self._stream.record_event()
        return SimpleNamespace(wait=lambda: gpus.current_stream().wait_event(ended))

    def get_error(self):
        return SimpleNamespace(name=self.error)

    def _group_start(self):
        self.gpus.aborting.together = True

    def _group_end(self):
        self.gpus.aborting.together = False

    def abort(self):
        if not getattr(self.gpus.aborting, "together", False):
            self.gpus.faults.append("a group was aborted by itself")
        self.__del__()

    def __del__(self):
        with self.gpus.changed:
            self._state.is_aborted = True
            self.gpus.changed.notify_all()


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, backends):
        super().__init__(rank, size)
        self._backends = {device: backend for device, (_, backend) in backends.items()}

    @property
    def _device_types(self):
        return [*map(torch.device, self._backends)]

    def _get_backend(self, device):
        return self._backends[device.type]

    def allreduce(self, tensors, opts):
        return self._backends["cuda"].allreduce(tensors, opts)

    def broadcast(self, tensors, opts):
        return self._backends["cuda"].broadcast(tensors, opts)

"""What an RDMABuffer takes, moves and refuses."""

import array
import asyncio
import ctypes
import importlib
import pickle

import numpy as np
import pytest
import torch

import monarch.rdma
from monarch import config
from monarch.actor import ActorError, context
from monarch.rdma import RDMAAction, RDMABuffer
from rdma.support import MIB, REAL_ROUTES, filled, noise, raw, read, route_of_tensors, tensor_of

TRANSFER_WARNINGS = ["RDMAReadTransferWarning", "RDMAWriteTransferWarning"]
in_the_simulator = pytest.mark.parametrize("route", ["sim"], indirect=True)
pytestmark = pytest.mark.filterwarnings("error::monarch.rdma.RDMATcpFallbackWarning")


def test_names_and_availability():
    rdma, engine = monarch.rdma, importlib.import_module("monarch.tensor_engine")
    for name in ["RDMABuffer", "is_available", *TRANSFER_WARNINGS]:
        assert getattr(engine, name) is getattr(rdma, name)
    for name in ["RDMATcpFallbackWarning", *TRANSFER_WARNINGS]:
        assert issubclass(getattr(rdma, name), Warning)
    assert rdma.is_available() is True
    assert rdma.is_ibverbs_available() is rdma.is_rdma_available() is False
    assert rdma.get_rdma_backend() == "tcp"


def test_an_unknown_route_is_refused():
    with pytest.raises(ValueError, match=r"rdma_route.*'ibverbs'"):
        config.configure(rdma_route="ibverbs")


def test_a_handle_is_small_and_describes_its_memory(owner):
    buffer = owner.lend(lambda: torch.zeros(MIB))
    assert buffer.size() == 4 * MIB
    assert buffer.owner == str(owner.run(lambda _: context().actor_instance.actor_id))
    assert "holder" in repr(buffer)
    assert len(pickle.dumps(buffer)) < 1024


def test_backend_names_the_fastest_route_allowed(route, owner):
    assert owner.lend(lambda: filled(8)).backend == route_of_tensors(route)
    shared = owner.lend(lambda: filled(8).share_memory_())
    assert shared.backend == {"sim": "tcp"}.get(route, route)
    immovable = "cma" if route in ("shm", "cma") else "tcp"
    assert owner.lend(lambda: bytearray(8)).backend == immovable
    assert owner.lend(lambda: torch.from_numpy(np.zeros(8))).backend == immovable


def test_each_side_sees_the_others_writes(owner):
    buffer = owner.lend(lambda: filled(4, 1))
    assert read(buffer) == b"\1\1\1\1"
    owner.run(lambda holder: holder.data.add_(1))
    assert read(buffer) == b"\2\2\2\2"
    assert buffer.write_from(b"ab").get() is None
    buffer.write(b"z", 3).get()
    assert owner.bytes() == b"ab\2z"


@pytest.mark.parametrize("size", [8, 2 * MIB + 1])
def test_the_controller_can_own_a_buffer_and_use_its_own(owner, size):
    data = filled(size, 1)
    buffer = RDMABuffer(data)
    owner.run(lambda _: buffer.write_from(read(buffer).replace(b"\1", b"\2")).get())
    assert (data == 2).all()
    buffer.write_from(noise(size)).get()
    assert raw(data) == read(buffer) == noise(size)
    buffer.drop().get()


@pytest.mark.parametrize("size", [8, 9 * MIB])
def test_transfers_can_be_awaited(owner, size):
    buffer, back = owner.lend(lambda: filled(size)), bytearray(size)

    async def there_and_back():
        await buffer.write_from(noise(size))
        count = await buffer.read_into(back)
        await buffer.drop()
        return count

    assert asyncio.run(there_and_back()) == size
    assert owner.bytes() == back == noise(size)


KINDS = {
    "float32 matrix": lambda: torch.rand(3, 5),
    "bfloat16": lambda: torch.rand(7).bfloat16(),
    "complex": lambda: torch.rand(3, dtype=torch.complex128),
    "bool": lambda: torch.rand(64) > 0.5,
    "scalar": lambda: torch.randint(1 << 60, ()),
    "parameter": lambda: torch.nn.Parameter(torch.rand(4)),
    "inference": lambda: torch.inference_mode()(torch.rand)(4),
    "view": lambda: torch.rand(9, 4)[2:5],
    "already shared": lambda: torch.rand(2000).share_memory_()[1500:],
    "array": lambda: np.random.rand(3, 4),
    "array view": lambda: np.random.rand(9)[2:5],
    "dates": lambda: np.random.randint(1 << 30, size=4).astype("datetime64[s]"),
    "bytearray": lambda: bytearray(np.random.bytes(9)),
    "memoryview": lambda: memoryview(bytearray(np.random.bytes(9)))[2:7],
    "array.array": lambda: array.array("d", np.random.rand(3)),
    "empty tensor": lambda: torch.empty(0, 3),
    "empty array": lambda: np.empty((0, 3)),
    "empty bytearray": lambda: bytearray(),
}


def test_any_contiguous_memory_serves_at_either_end(owner):
    for kind, make in KINDS.items():
        buffer, destination, source = owner.lend(make), make(), make()
        assert buffer.read_into(destination).get() == buffer.size() == len(raw(source)), kind
        assert raw(destination) == owner.bytes(), kind
        sent = raw(source)
        buffer.write_from(source).get()
        assert owner.bytes() == raw(source) == sent, kind


def test_views_use_exactly_their_own_bytes(owner):
    buffer = owner.lend(lambda: torch.arange(3000), lambda data: RDMABuffer(data[1001:1004]))
    local = torch.full((6,), -1)
    buffer.read_into(local[1:4]).get()
    assert local.tolist() == [-1, 1001, 1002, 1003, -1, -1]
    buffer.write_from(local[3:5], offset=8).get()
    around = owner.run(lambda holder: holder.data[1000:1005].tolist())
    assert around == [1000, 1001, 1003, -1, 1004]


def test_a_numpy_alias_stays_alive(owner):
    def with_alias():
        tensor = filled(MIB)
        return tensor, tensor.numpy()

    buffer = owner.lend(with_alias, lambda pair: RDMABuffer(pair[0]))
    buffer.write_from(b"\7").get()
    assert owner.run(lambda holder: [int(each[0]) for each in holder.data]) == [7, 7]


@pytest.mark.parametrize("route", REAL_ROUTES, indirect=True)
def test_a_dlpack_alias_is_not_left_dangling(route):
    tensor = filled(MIB)
    alias = np.from_dlpack(tensor)
    RDMABuffer(tensor).drop().get()
    addresses = alias.ctypes.data, tensor.data_ptr()  # to look at its contents might crash
    assert addresses[0] == addresses[1]


def test_a_tensor_never_moves_out_from_under_its_handle(owner):
    def share(holder):
        holder.data.share_memory_().fill_(2)

    buffer = owner.lend(lambda: filled(4096, 1))
    if buffer.backend == "cma":  # peers hold its address
        with pytest.raises(ActorError, match="until its RDMABuffer is dropped"):
            owner.run(share)
        assert set(read(buffer)) == {1}
        buffer.drop().get()
        owner.run(share)
    else:
        owner.run(share)
        assert set(read(buffer)) == {2}


def test_a_storage_that_was_freed_is_never_touched(owner):
    def try_to_free(holder):
        try:
            holder.data.untyped_storage().resize_(0)
        except RuntimeError:
            return False
        return True

    buffer = owner.lend(lambda: filled(MIB, 1))
    if not owner.run(try_to_free):
        assert read(buffer) == b"\1" * MIB
        return
    for future in buffer.read_into(bytearray(MIB)), buffer.write_from(bytes(MIB)):
        with pytest.raises(RuntimeError, match="freed"):
            future.get()


def test_only_a_read_without_an_offset_may_have_room_to_spare(owner):
    buffer, roomy = owner.lend(lambda: tensor_of(b"abcd")), bytearray(b"......")
    assert (buffer.read_into(roomy).get(), roomy) == (4, b"abcd..")
    assert (buffer.read_into(memoryview(roomy)[:2], 2).get(), roomy) == (2, b"cdcd..")
    assert buffer.read_into(bytearray(), offset=4).get() == 0
    with pytest.raises(ValueError, match="do not fit"):
        buffer.read_into(roomy, offset=0)


def test_a_window_outside_the_buffer_is_refused(owner):
    buffer = owner.lend(lambda: filled(12), lambda data: RDMABuffer(data[4:8]))
    for offset, size in [(-1, 1), (-4, 0), (4, 1), (1, 4), (5, 0), (0, 5), (1 << 64, 1)]:
        local = bytearray(b"x" * size)
        for transfer in buffer.read_into, buffer.write_from:
            with pytest.raises(ValueError, match="offset"):
                transfer(local, offset)
        assert local == b"x" * size
    assert owner.bytes() == bytes(12)


def test_read_only_memory_can_be_read_but_not_written(owner):
    for make in lambda: b"a" * MIB, lambda: np.frombuffer(b"a" * MIB):
        buffer = owner.lend(make)
        with pytest.raises(ValueError, match="read-only"):
            buffer.write_from(b"b")
        with pytest.raises(ValueError, match="read-only"):
            buffer.read_into(make())
        assert read(buffer) == b"a" * MIB


@in_the_simulator
def test_unsuitable_memory_is_refused_at_either_end(route):
    buffer = RDMABuffer(bytearray(1024))
    for data, why in [
        (torch.zeros(2, 3).T, "contiguous"),
        (torch.zeros(1).expand(4), "contiguous"),
        (np.zeros(8)[::-1], "contiguous"),
        (np.zeros((2, 3), order="F"), "contiguous"),
        (memoryview(bytearray(8))[::2], "contiguous"),
        (np.array([None]), "Python objects"),
        ((ctypes.py_object * 2)(), "Python objects"),
        (torch.zeros(2, device="meta"), "dense"),
        (torch.zeros(2).to_sparse(), "dense"),
        ([1, 2], "list"),
        (None, "NoneType"),
    ]:
        for use in RDMABuffer, buffer.read_into, buffer.write_from:
            with pytest.raises(ValueError, match=why):
                use(data)


@in_the_simulator
def test_a_structure_is_not_refused_for_its_field_names(route):
    class Header(ctypes.Structure):
        _fields_ = (("Offset", ctypes.c_uint8),)

    assert read(RDMABuffer(Header(7))) == b"\7"


@in_the_simulator
def test_bad_arguments_are_refused_at_the_call(route):
    buffer = RDMABuffer(bytearray(4))
    for transfer in buffer.read_into, buffer.write_from:
        for timeout in 0, -1, float("nan"), "3":
            with pytest.raises(ValueError, match="timeout"):
                transfer(bytearray(1), timeout=timeout)
        with pytest.raises(TypeError, match="offset"):
            transfer(bytearray(1), offset=1.0)


def test_an_action_runs_its_batch_each_time_it_is_submitted(owner):
    inbound = owner.lend(lambda: tensor_of(b"abc"))
    outbound = owner.lend(lambda: filled(3))
    destination, source = bytearray(3), bytearray(b"one")
    action = RDMAAction().read_remote(destination, inbound).write_remote(outbound, source)
    assert destination == owner.bytes() == bytes(3)
    assert action.submit().get() is None
    assert (destination, owner.bytes()) == (b"abc", b"one")
    inbound.write_from(b"def").get()
    source[:] = b"two"
    action.submit(timeout=30).get()
    assert (destination, owner.bytes()) == (b"def", b"two")


def test_an_action_fails_only_once_its_other_transfers_are_over(owner):
    dropped, live = owner.lend(lambda: filled(1)), owner.lend(lambda: filled(3 * MIB, 1))
    destination = filled(3 * MIB)
    action = RDMAAction().read_remote(bytearray(1), dropped).read_remote(destination, live)
    dropped.drop().get()
    with pytest.raises(RuntimeError, match="dropped"):
        action.submit().get()
    assert destination.all()


@in_the_simulator
def test_an_action_checks_each_step_as_it_is_added(route):
    buffer, action = RDMABuffer(bytearray(4)), RDMAAction()
    with pytest.raises(ValueError, match="do not fit"):
        action.write_remote(buffer, bytes(5))
    with pytest.raises(ValueError, match="read-only"):
        action.read_remote(bytes(4), buffer)
    with pytest.raises(TypeError, match="RDMABuffer"):
        action.read_remote(buffer, bytearray(4))
    assert action.submit().get() is None

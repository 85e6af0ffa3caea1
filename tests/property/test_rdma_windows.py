"""Random windows of a buffer behave as those of a bytearray, on every route."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rdma.support import MIB, ROUTES, Remote, noise, raw, route_of_tensors, tensor_of, transfer

from monarch import config
from monarch.actor import proc_mesh, shutdown_context
from monarch.rdma import RDMABuffer
from monarch.sim import Simulation

NOISE = noise(3 * MIB)
# Around a page, the largest inline payload, the smallest stepped copy, and a chunk.
EDGES = [0, 4096, 16 << 10, 64 << 10, MIB, 2 * MIB]
near_edges = st.builds(int.__add__, st.sampled_from(EDGES), st.integers(-2, 2))
lengths = st.integers(0, 40) | near_edges.map(abs)


@st.composite
def cases(draw):
    size = draw(lengths)
    offsets = st.integers(0, size) | st.sampled_from([-1, 0, size, size + 1])
    steps = []
    for _ in range(draw(st.integers(1, 6))):
        offset = draw(offsets)
        left = max(size - offset, 0)
        length = draw(st.integers(0, left) | st.sampled_from([left, left + 1]) | lengths)
        steps.append((draw(st.booleans()), offset, length))
    return draw(st.sampled_from([0, 1, 4095, 4097])), size, steps


@contextlib.contextmanager
def job(route):
    if route == "sim":
        with Simulation():
            yield
        return
    try:
        with config.configured(rdma_route=route):
            yield
    finally:
        shutdown_context().get()


@pytest.mark.parametrize("route", ROUTES)
def test_windows_match_a_bytearray(route):
    @settings(max_examples=settings().max_examples // 2)
    @given(cases())
    def check(case):
        start, size, steps = case
        model = bytearray(NOISE[-(start + size + 8) :])
        whole = tensor_of(model)
        buffer = RDMABuffer(whole[start : start + size])
        assert not size or peer.run(lambda _: buffer.backend) == route_of_tensors(route)
        for salt, (writing, offset, length) in enumerate(steps):
            expected, fits = NOISE[salt : salt + length], 0 <= offset <= size - length
            window = slice(start + offset, start + offset + length)
            if fits and writing:
                model[window] = expected
            elif fits:
                expected = model[window]
            accepted, local = peer.run(transfer, buffer, writing, offset, length, salt)
            assert (accepted, local == b"<" + expected + b">") == (fits, True)
        buffer.drop().get()
        matches = raw(whole) == model
        assert matches

    with job(route):
        peer = Remote(proc_mesh(gpus=1))
        peer.run(lambda holder: setattr(holder, "noise", noise(3 * MIB)))
        check()

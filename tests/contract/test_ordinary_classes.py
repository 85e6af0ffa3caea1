"""Actor classes as people write them."""

import asyncio
import dataclasses
import functools
import logging
from typing import Generic, TypeVar

import pytest
from lifecycle.actors import Worker

from monarch.actor import Actor, ActorError, endpoint, this_host, this_proc

T = TypeVar("T")


def supplies_batch(method):
    @functools.wraps(method)
    def wrapper(self, *args, **kwargs):
        return method(self, 7, *args, **kwargs)

    return wrapper


def takes_retries(method):
    @functools.wraps(method)
    def wrapper(self, retries):
        return [method(self)] * retries

    return wrapper


class Base(Actor):
    @endpoint
    def names(self):
        return ["base"]

    @endpoint
    async def awaited(self):
        return ["base"]


class Middle(Base):
    @endpoint
    def names(self):
        return [*Base.names(self), "middle"]


class Child(Middle):
    @endpoint
    def names(self):
        return [*super().names(), "child"]

    @endpoint
    async def awaited(self):
        return [*await super().awaited(), "child"]

    @endpoint
    def calls_itself(self):
        return self.names()

    @endpoint
    @supplies_batch
    def supplied(self, batch, scale):
        return batch * scale

    @endpoint
    @takes_retries
    def retried(self):
        return 1

    @endpoint
    async def awaits_cancelled_child(self):
        task = asyncio.ensure_future(asyncio.sleep(60))
        asyncio.get_running_loop().call_soon(task.cancel)
        await task


@dataclasses.dataclass
class Box(Actor, Generic[T]):
    value: T

    @endpoint
    def read(self):
        return self.value


@pytest.fixture
def child(backend):
    return backend.proc_mesh(gpus=1).spawn("child", Child)


def test_an_override_can_call_the_endpoint_that_it_overrides(child):
    assert child.names.call_one().get() == ["base", "middle", "child"]
    assert child.awaited.call_one().get() == ["base", "child"]
    assert "cannot be called directly" in str(child.calls_itself.call_one().exception())


def test_a_decorator_may_change_the_signature(child):
    assert child.supplied.call_one(2).get() == 14
    assert child.retried.call_one(retries=2).get() == [1, 1]
    with pytest.raises(TypeError, match="retries"):
        child.retried.call_one()


def test_a_child_tasks_cancellation_fails_only_the_call(child):
    with pytest.raises(ActorError, match="CancelledError"):
        child.awaits_cancelled_child.call_one().get()
    assert child.supplied.call_one(1).get() == 7


def test_a_generic_class_can_be_spawned_with_its_parameters(backend):
    assert backend.proc_mesh(gpus=1).spawn("box", Box[int], 3).read.call_one().get() == 3


def test_a_bootstrap_can_call_an_actor_on_its_own_proc(isolated_backend):
    def bootstrap():
        assert this_proc().get().spawn("inner", Box, 1).read.call_one().get() == 1

    assert (
        this_host().spawn_procs(bootstrap=bootstrap).spawn("box", Box, 2).read.call_one().get() == 2
    )


def test_the_log_prefix_stays_out_of_records_that_are_data(backend, tmp_path):
    def log():
        logger = logging.getLogger(str(tmp_path).replace(".", ""))
        logger.addHandler(handler := logging.FileHandler(tmp_path / "log"))
        logger.warning("for people")
        logger.warning("")
        logger.propagate = False
        logger.warning('{"loss": 1}')
        handler.close()

    backend.proc_mesh(gpus=1).spawn("worker", Worker).run.call_one(log).get()
    prefixed, *untouched = (tmp_path / "log").read_text().splitlines()
    assert prefixed.startswith("[actor=") and untouched == ["", '{"loss": 1}']

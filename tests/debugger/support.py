import asyncio
import time

from monarch.actor import Actor, current_rank, debug_client, endpoint
from monarch.actor._debugging import relayed_var


def halve(number):
    if number % 2:
        raise ValueError(f"{number} is odd")
    return number // 2


class Debuggee(Actor):
    def __init__(self):
        self.mark = 0

    @endpoint
    def work(self):
        rank = current_rank().rank
        breakpoint()
        total = rank + 100
        total += self.mark
        return total

    @endpoint
    async def work_async(self):
        breakpoint()
        await asyncio.sleep(0.01)
        return self.mark

    @endpoint
    async def work_in_a_task(self):
        async def task():
            breakpoint()
            await asyncio.sleep(0)
            return 0

        return await asyncio.create_task(task())

    @endpoint
    async def work_on_a_thread(self):
        def thread():
            breakpoint()
            return 0

        return await asyncio.to_thread(thread)

    @endpoint
    def halve(self, number):
        breakpoint()
        return halve(number)

    @endpoint
    def halve_unwatched(self, number):
        return halve(number)

    @endpoint
    def ask(self, other):
        breakpoint()
        answer = other.halve_unwatched.call_one(8).get()
        return answer


def line_of(text):
    with open(__file__) as source:
        return next(n for n, line in enumerate(source, 1) if line.strip() == text)


def parked(count):
    """The list, once it has that length."""
    deadline = time.monotonic() + 60
    while len(ranks := debug_client().list.call_one().get(60)) != count:
        assert time.monotonic() < deadline, ranks
        time.sleep(0.01)
    return ranks


class Stream(Actor):
    @endpoint
    def run(self):
        relayed_var.set(True)
        self.value = current_rank().rank
        breakpoint()
        return self.value

"""A round trip in a bare discrete-event simulator: two processes and two stores."""

from collections.abc import Iterator

import measure
import simpy

BATCH = 1_000


def _batch() -> None:
    env = simpy.Environment()
    requests, replies = simpy.Store(env), simpy.Store(env)

    def server() -> Iterator[object]:
        while True:
            value = yield requests.get()
            yield replies.put(value)

    def client() -> Iterator[object]:
        for _ in range(BATCH):
            yield requests.put(1)
            yield replies.get()

    env.process(server())
    env.run(env.process(client()))


def sim_greenlets() -> float:
    return BATCH / measure.median_s(_batch)


def sim_threads() -> float:
    return sim_greenlets()


if __name__ == "__main__":
    measure.main(simpy, [sim_greenlets, sim_threads])

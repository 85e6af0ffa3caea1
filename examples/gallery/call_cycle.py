"""A replaced worker asks the coordinator for its vocabulary, while the coordinator is waiting for
that worker. An actor handles one call at a time, so both wait for ever.

With --fixed the coordinator sends the vocabulary to each new worker before it sends any work.
"""

import sys

from monarch.actor import Actor, SupervisionError, endpoint, local_host_mesh, proc_mesh, this_proc

WORDS = ["to", "be", "or", "not", "to", "be"]
VOCABULARY = {"to": 0, "be": 1, "or": 2, "not": 3}


class Worker(Actor):
    def __init__(self, coordinator: "Coordinator") -> None:
        self.coordinator = coordinator
        self.vocabulary: dict[str, int] | None = None

    @endpoint
    def load(self, vocabulary: dict[str, int]) -> None:
        self.vocabulary = vocabulary

    @endpoint
    def encode(self, word: str) -> int:
        if self.vocabulary is None:
            print("no vocabulary; asking the coordinator", flush=True)
            self.vocabulary = self.coordinator.vocabulary.call_one().get()
        return self.vocabulary[word]


class Coordinator(Actor):
    @endpoint
    def vocabulary(self) -> dict[str, int]:
        return VOCABULARY

    @endpoint
    def set_up(self, worker: Worker) -> bool:
        return worker.load.call_one(VOCABULARY).exception() is None

    @endpoint
    def dispatch(self, worker: Worker, word: str) -> int | None:
        try:
            return worker.encode.call_one(word).get()
        except SupervisionError:
            return None


def main(fixed: bool) -> None:
    coordinator = this_proc().spawn("coordinator", Coordinator)
    worker = proc_mesh(gpus=1).spawn("worker", Worker, coordinator)
    spares = local_host_mesh(3)
    coordinator.set_up.call_one(worker).get()
    tokens: list[int] = []
    while len(tokens) < len(WORDS):
        token = coordinator.dispatch.call_one(worker, WORDS[len(tokens)]).get()
        if token is not None:
            tokens.append(token)
            continue
        try:
            worker = worker.replace_failed(spares).get()
        except SupervisionError:
            continue
        if fixed:
            coordinator.set_up.call_one(worker).get()
    assert tokens == [0, 1, 2, 3, 0, 1], f"wrong tokens: {tokens}"
    print("ok")


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)

"""A queue forgets a job once a worker has taken it, so the job dies with that worker.

With --fixed the queue keeps each job until it is finished, and hands it out again.
"""

import sys
import time

from monarch.actor import Actor, SupervisionError, endpoint, local_host_mesh, proc_mesh, this_proc

JOBS = range(6)


class Queue(Actor):
    def __init__(self, fixed: bool) -> None:
        self.fixed = fixed
        self.waiting = list(JOBS)
        self.results: dict[int, int] = {}

    @endpoint
    def take(self) -> int | None:
        return self.waiting.pop(0) if self.waiting else None

    @endpoint
    def finish(self, job: int, result: int) -> None:
        self.results[job] = result

    @endpoint
    def end_round(self) -> bool:
        """Is there work left?"""
        if self.fixed:
            self.waiting = [job for job in JOBS if job not in self.results]
        return bool(self.waiting)

    @endpoint
    def finished(self) -> list[int]:
        return sorted(self.results)


class Worker(Actor):
    @endpoint
    def drain(self, queue: Queue) -> None:
        while (job := queue.take.call_one().get()) is not None:
            time.sleep(0.1)
            queue.finish.call_one(job, job * job).get()


def main(fixed: bool) -> None:
    queue = this_proc().spawn("queue", Queue, fixed)
    workers = proc_mesh(hosts=2, gpus=1).spawn("workers", Worker)
    spares = local_host_mesh(3)
    workers.initialized.exception()  # so that they start together
    while queue.end_round.call_one().get():
        try:
            workers = workers.replace_failed(spares).get()
        except SupervisionError:
            continue
        for reply in workers.drain.stream(queue):
            try:
                reply.get()
            except SupervisionError:
                print("a worker died; the others carry on")
    finished = queue.finished.call_one().get()
    assert finished == list(JOBS), f"the queue is empty, but only jobs {finished} were done"
    print("ok")


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)

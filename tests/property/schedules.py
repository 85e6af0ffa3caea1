"""Checks the runtime's promises under very many random fault schedules. It is no part of CI.

The scenarios and the checks are those of `traffic`, drawn without Hypothesis, which would take most
of the time. Most use two procs on greenlets, which is quicker. Every twentieth uses ten on threads,
and so the relayed route too.
"""

import argparse
import contextlib
import io
import random
import sys
import time
import warnings
from collections import Counter

import traffic

from monarch.faults.kinds import WHOLE_HOST, make_fault
from monarch.sim import AtMessage, FaultPlan, InCall
from monarch.sim._search.space import DELAYS_S, DURATIONS_S, FACTORS


def scenario(chance):
    def selection():
        whole = {"hosts": chance.randrange(traffic.HOSTS), "gpus": chance.randrange(traffic.GPUS)}
        return dict(list(whole.items())[: chance.randrange(3)])

    def send():
        return chance.choice(["call", "broadcast"]), selection(), chance.random() < 0.2

    def step():
        sends = [send() for _ in range(chance.randint(1, 3))]
        messenger = chance.randrange(traffic.HOSTS * traffic.GPUS)
        pause_s = chance.choice([1e-4, 0.01, 1.0, 40.0])
        others = [("via", messenger, sends), ("sleep", pause_s), ("replace", pause_s)]
        return chance.choice([("send", sends), ("stale", send()), *others])

    def fault():
        kind, on = chance.choice(traffic.KINDS), selection()
        on = {"hosts": chance.randrange(traffic.HOSTS)} if kind in WHOLE_HOST else on
        in_call = InCall(chance.choice(["take", "take", "forward"]), chance.randint(1, 2))
        time_s = chance.random() * chance.choice([0.01, 0.01, 10])
        at = chance.choice([in_call, AtMessage(chance.randint(1, 4)), time_s])
        lasting = chance.choice(DURATIONS_S), chance.choice(FACTORS), chance.random() < 0.3
        return make_fault(kind, on, at, *lasting)

    steps = [("send", [send()]), *(step() for _ in range(chance.randint(1, 4)))]
    faults = [fault() for _ in range(chance.randint(1, 4))]
    delays = {chance.randint(1, 60): chance.choice(DELAYS_S) for _ in range(chance.randrange(3))}
    return steps, FaultPlan._drawn(faults, chance.randrange(1 << 16), sorted(delays.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="each schedule's number is its seed")
    parser.add_argument("--count", type=int, default=100_000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    fired, failed, began_s = Counter(), [], time.monotonic()
    for done, number in enumerate(range(options.first, options.first + options.count), 1):
        traffic.GPUS = 1 if number % 20 else 5
        drawn = scenario(random.Random(number))
        traffic.SPARES = max(1, sum(isinstance(fault, WHOLE_HOST) for fault in drawn[1]))
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # each failure is reported there
                sim = traffic.check(drawn, carrier="greenlet" if number % 20 else "thread")
            fired.update(type(fault).__name__ for _, fault in sim.fired)
        except Exception as error:
            failed.append(number)
            print(f"schedule {number} failed: {error!r}\n  {drawn}", flush=True)
        if done % 5000 == 0 or done == options.count:
            print(f"{done} in {time.monotonic() - began_s:.0f} s; {dict(fired)}", flush=True)
    sys.exit(f"{len(failed)} failed: {failed[:20]}" if failed else 0)


if __name__ == "__main__":
    main()

"""The command line. A count of 0 skips that phase."""

import argparse
import os
import random
import sys

from monarch.actor import shutdown_context
from soak import chaos, forks, watchdog
from soak.measure import Growth, require_no_orphans
from soak.wear import Wear


def parse_options():
    parser = argparse.ArgumentParser(prog="soak", description="Wears a real job down.")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="else random")
    parser.add_argument("--kills", type=int, default=10_000, help="of procs, in the chaos phase")
    parser.add_argument("--cycles", type=int, default=500, help="of spawn, call, kill or stop")
    parser.add_argument("--actors", type=int, default=5000, help="spawned on one long-lived proc")
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--payload-mib", type=int, default=2100)
    parser.add_argument("--only-chaos", action="store_true", help="skip the other phases")
    return parser.parse_args()


def end_job():
    """A fork that outlives the job must not keep any of it alive."""
    watchdog.expect_progress()
    with forks.bystander() as pid:
        shutdown_context().get()
        require_no_orphans({os.getpid(), pid}, "shutdown_context()", patience_s=0)


def soak(options, folder):
    growth = Growth()
    if not options.only_chaos:
        Wear(options.seed, growth).run(
            options.actors, options.cycles, options.calls, options.payload_mib
        )
        end_job()
    if options.kills:
        chaos.run(options.seed, options.kills, folder, growth)
        end_job()
    growth.require_none()


def main():
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    print(f"seed {options.seed}")
    if problem := watchdog.watch(lambda folder: soak(options, folder)):
        sys.exit(f"soak failed with --seed {options.seed}: {problem}")
    print("soak passed")


if __name__ == "__main__":
    main()

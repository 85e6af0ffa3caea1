import contextlib
import faulthandler
import gc
import sys
import warnings
from collections import Counter

import torch

import monarch
from monarch.actor import proc_mesh
from monarch.sim import Simulation

from .cases import subjects
from .compare import Refusal, difference


def check(name, cases):
    """Prints each difference and refusal, and counts the verdicts."""
    mesh, verdicts = monarch.spawn_tensor_engine(proc_mesh(gpus=1)), Counter()
    for case in cases:
        for device in case.devices:
            found = difference(case, mesh, device)
            verdict = "refused" if isinstance(found, Refusal) else "differ" if found else "agree"
            verdicts[verdict] += 1
            if found:
                print(f"{verdict}: {name} [{case.label}] on {device}: {' '.join(found.split())}")
    with contextlib.suppress(monarch.RemoteException):  # from the cases that fail in eager too
        mesh.exit()
    return verdicts


def main(names):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    everything, verdicts = subjects(), Counter()
    gc.freeze()  # or each collection would go through all of torch's tables
    for name in names or everything:
        print(name, file=sys.stderr, flush=True)  # after a crash, the last one is to blame
        torch.manual_seed(0)
        cases = list(everything[name]())  # which is several times slower in a simulation
        with Simulation():
            verdicts += check(name, cases)
    print(", ".join(f"{verdicts[it]} {it}" for it in ("agree", "refused", "differ")))
    return bool(verdicts["differ"])


sys.exit(main(sys.argv[1:]))

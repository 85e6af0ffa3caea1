"""Steps, backward passes, collectives and writes: where faults strike, and a step's time."""

from functools import cache
from typing import Any

from monarch.faults import calls, gradients, moments
from monarch.faults.kinds import AtStep, BadGradient
from monarch.runtime.proc import context
from monarch.sim._backend import SimProc
from monarch.sim._carriers import here
from monarch.sim._stand_ins.registry import STAND_INS, register


def reach(proc: SimProc, moment: str, path: str = "") -> None:
    if context.call_var.get() is None and here.carrier in (None, proc.main_carrier):
        # As on real processes.
        return
    raises, traps = proc.world.injector.reached(proc.id, moment, path)
    for _, number in traps:
        proc.world.injector.spring(number)
        proc.halt_if_dead()
    if raises:
        raise calls.injected_error(raises.error)


def _reached(moment: str) -> None:
    proc = here.proc
    if proc is None or proc.is_controller or proc.dead:
        return
    if moment == AtStep.__name__ and (step_time_s := proc.world.injector.step_time()):
        proc.sleep(step_time_s, "its step_time to pass")
    reach(proc, moment)


def _meets_bad_gradient(takes: bool) -> bool:
    proc = here.proc
    if proc is None or proc.is_controller or proc.dead:
        return False
    return proc.world.injector.take(proc.id, BadGradient.__name__, takes) is not None


@cache
def register_torch(torch: Any) -> None:
    for stand_in in moments.torch_stand_ins(torch, _reached):
        register(*stand_in)
    place = (torch.autograd, "_engine_run_backward")  # which the simulated GPU also watches
    inner = next((it.replacement for it in STAND_INS if it[:2] == place), None)
    register(*gradients.torch_stand_in(torch, _meets_bad_gradient, inner))

"""Stand-ins that report the moments of training at which a fault can strike, on either backend."""

import functools
from collections.abc import Callable
from typing import Any, Final

from monarch.faults.files import StandIn
from monarch.faults.kinds import AtCollective, AtStep

# Only under these names, so that one which calls another inside torch counts once.
_COLLECTIVES: Final = (
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_gather_single",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "gather",
    "gather_object",
    "monitored_barrier",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
    "scatter_object_list",
)


def torch_stand_ins(torch: Any, reached: Callable[[str], None]) -> list[StandIn]:
    """`reached` gets the name of a trigger's class."""

    def reporting(owner: Any, name: str, moment: str) -> StandIn:
        original = getattr(owner, name)

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                reached(moment)
            return original(*args, **kwargs)

        return owner, name, original, stand_in

    # torch calls this empty method after each step. Unlike a hook, it is undone with the rest.
    targets = [(torch.optim.Optimizer, "_optimizer_step_code", AtStep.__name__)]
    targets += [(torch.distributed, name, AtCollective.__name__) for name in _COLLECTIVES]
    return [reporting(*target) for target in targets if hasattr(*target[:2])]

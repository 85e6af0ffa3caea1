"""What failures and checkpoints leave of a job's time, by the model of `examples/daly.py`."""

import math
from typing import NamedTuple

from monarch._public import public


@public("monarch.estimate")
class Goodput(NamedTuple):
    """What failures cost a job that saves checkpoints at the best interval.

    Attributes:
        useful_share: The share of its time that goes to steps which are kept.
        checkpoint_interval_seconds: The work between checkpoints that makes that share largest.
    """

    useful_share: float
    checkpoint_interval_seconds: float


def goodput(mtbf_s: float, checkpoint_s: float, restart_s: float) -> Goodput:
    """Work of length w takes M exp(R/M) (exp((w + C)/M) - 1) on average."""
    # In units of M, that is least for each unit of work where (1 - w) exp(w + C) = 1.
    cost, low, high = checkpoint_s / mtbf_s, 0.0, 1.0
    while low < (work := (low + high) / 2) < high:
        low, high = (work, high) if math.log1p(-work) + work + cost > 0 else (low, work)
    work = low if cost else 0.0
    return Goodput((1 - work) * math.exp(-restart_s / mtbf_s), work * mtbf_s)

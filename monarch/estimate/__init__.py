"""Estimates of a torchrun job's step time and memory, with no GPU. See docs/estimates.md."""

from monarch.estimate._estimate import estimate
from monarch.estimate._failures import Goodput
from monarch.estimate._result import Estimate, EstimateError, RankEstimate

__all__ = ["Estimate", "EstimateError", "Goodput", "RankEstimate", "estimate"]

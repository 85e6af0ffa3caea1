"""Pipeline parallelism on the tensor engine. See docs/training.md."""

from monarch.parallel._pipeline import PipelineParallelism
from monarch.parallel._stages import get_parameter_udf

__all__ = ["PipelineParallelism", "get_parameter_udf"]

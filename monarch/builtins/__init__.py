"""Small remote functions that many programs need."""

from monarch.builtins import random
from monarch.builtins.log import log_remote, set_logging_level_remote

__all__ = ["log_remote", "random", "set_logging_level_remote"]

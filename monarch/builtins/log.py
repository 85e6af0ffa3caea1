"""Logging on the workers, in order with their tensor ops."""

import logging

from monarch.tensor_engine._calls.remote import remote

__all__ = ["log_remote", "set_logging_level_remote"]

_logger = logging.getLogger(__name__)


def _log(msg: object, *args: object, level: int = logging.WARNING) -> None:
    """Logs on each rank of the active mesh."""
    _logger.log(level, msg, *args)


def _set_level(level: int) -> None:
    """Sets the level of the logger that `log_remote` uses."""
    _logger.setLevel(level)


log_remote = remote(_log, propagate="inspect")
set_logging_level_remote = remote(_set_level, propagate="inspect")

"""Logging on the workers, in order with their tensor ops."""

import logging

from monarch.tensor_engine._calls.remote import remote

__all__ = ["log_remote", "set_logging_level_remote"]

_logger = logging.getLogger(__name__)


def _log(msg: object, *args: object, level: int = logging.WARNING) -> None:
    """Logs a message on each rank of the active mesh, to the logger `monarch.builtins.log`.

    Args:
        msg: The message, which may have `%` fields.
        *args: The fields' values. A Tensor shows that rank's data.
        level: The message's logging level.
    """
    _logger.log(level, msg, *args)


def _set_level(level: int) -> None:
    """Sets the level of the logger that `log_remote` uses, on each rank of the active mesh.

    Args:
        level: The least level that is logged.
    """
    _logger.setLevel(level)


log_remote = remote(_log, propagate="inspect")
set_logging_level_remote = remote(_set_level, propagate="inspect")

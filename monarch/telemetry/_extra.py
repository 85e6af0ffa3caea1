"""The libraries of the `telemetry` extra, which are imported when first needed."""

import importlib
from functools import cache
from typing import Any


@cache
def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not name.startswith(error.name or "\0"):
            raise
        raise ModuleNotFoundError(
            f"this needs {name.partition('.')[0]}, from Monarch's extra `telemetry`."
            " In a clone, run: pip install '.[telemetry]'",
            name=error.name,
        ) from None

"""Runs a script's cases in order, and saves what each returned or which error it raised."""

import asyncio
import inspect
import json
import sys

_cases = []


def case(function):
    _cases.append(function)
    return function


def outcome(function, *args, **kwargs):
    """An error counts by its kind, since the wording is each implementation's own."""
    try:
        value = function(*args, **kwargs)
        return asyncio.run(value) if inspect.iscoroutinefunction(function) else value
    except Exception as error:
        return f"raises {type(error).__name__}"


def main():
    outcomes = {function.__name__: outcome(function) for function in _cases}
    with open(sys.argv[1], "w") as file:
        json.dump(outcomes, file)

"""A user's values as bounded JSON."""

import json
import math
from collections.abc import Mapping
from itertools import islice
from typing import Final

_FIELDS_MAX: Final = 32
_CHARACTERS_MAX: Final = 4000
NAME_CHARACTERS_MAX: Final = 200


def to_json(fields: Mapping[str, object]) -> str:
    kept = islice(fields.items(), _FIELDS_MAX)
    return json.dumps({str(key)[:NAME_CHARACTERS_MAX]: _plain(value) for key, value in kept})


def _plain(value: object) -> object:
    if value is None or (isinstance(value, int) and value.bit_length() < 64):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    try:
        text = str(value)
    except Exception:
        return f"<{type(value).__name__} that cannot be printed>"
    half = _CHARACTERS_MAX // 2
    return text if len(text) <= _CHARACTERS_MAX else f"{text[:half]} [...] {text[-half:]}"

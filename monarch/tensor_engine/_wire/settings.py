"""Torch's process-wide settings that change an op's numbers, which ranks take from the script."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Final, NamedTuple

import torch

_C: Final = torch._C


class Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]
    default: Any


def _get_deterministic() -> tuple[bool, bool]:
    return _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()


def _set_deterministic(value: tuple[bool, bool]) -> None:
    if value[0]:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # or cuBLAS may refuse
    _C._set_deterministic_algorithms(value[0], warn_only=value[1])


def _plain(name: str, default: Any) -> Setting:
    get, put = getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")

    def get_one() -> Any:
        value = get()
        return value[0] if value == (default, default) else value  # some became pairs after 2.6

    return Setting(get_one, lambda it: put(*it) if isinstance(it, tuple) else put(it), default)


def _precision(backend: str, op: str) -> Setting:
    get = partial(_C._get_fp32_precision_getter, backend, op)
    put = partial(_C._set_fp32_precision_setter, backend, op)
    return Setting(get, put, "tf32" if backend == "cuda" and op in ("conv", "rnn") else "none")


# Each has a `_get_` and a `_set_` in torch's C++, though not in every version.
DEFAULTS: Final = {
    "float32_matmul_precision": "highest",
    "cudnn_allow_tf32": True,
    "cudnn_enabled": True,
    "cudnn_benchmark": False,
    "cudnn_deterministic": False,
    "mkldnn_enabled": True,
    "mkldnn_deterministic": False,
    "cublas_allow_fp16_reduced_precision_reduction": True,
    "cublas_allow_bf16_reduced_precision_reduction": True,
    "cublas_allow_fp16_accumulation": False,
}
_PRECISIONS: Final = [
    ("generic", "all"),
    *((it, op) for it in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]
# In the order in which to set them, as the general ones overwrite the particular.
SETTINGS: Final = {
    "deterministic": Setting(_get_deterministic, _set_deterministic, (False, False)),
    **{name: _plain(name, it) for name, it in DEFAULTS.items() if hasattr(_C, f"_get_{name}")},
    **{
        f"{backend}.{op}.fp32_precision": _precision(backend, op)
        for backend, op in _PRECISIONS
        if hasattr(_C, "_get_fp32_precision_getter")
    },
}


def current() -> dict[str, Any]:
    values = {}
    for name, setting in SETTINGS.items():
        try:
            values[name] = setting.get()
        except RuntimeError:
            continue  # an older way to ask, which cannot express what a newer one has set
    return values


def configure(values: dict[str, Any]) -> None:
    for name, value in values.items():
        SETTINGS[name].set(value)

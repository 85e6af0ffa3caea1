"""Passes the script's settings for determinism and precision on to the ranks.

That happens when one is set under a mesh, and when a mesh is activated. Only changes travel, so a
setting that the script leaves alone stays as each rank has it.
"""

import weakref
from functools import partial
from typing import Any, Final

import torch
import torch.backends.cudnn.rnn

from monarch.tensor_engine._ops import hooks
from monarch.tensor_engine._values import errands
from monarch.tensor_engine._values.sites import EngineMesh
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._wire import settings as on_rank

_DEFAULTS: Final = {name: setting.default for name, setting in on_rank.SETTINGS.items()}
# By engine, what its ranks were last told.
_told: Final[weakref.WeakKeyDictionary[Any, dict[str, Any]]] = weakref.WeakKeyDictionary()


def catch_up(mesh: EngineMesh) -> None:
    if state.recording is None:
        _tell(mesh, _told.get(mesh._engine, _DEFAULTS))


def _tell(mesh: EngineMesh, known: dict[str, Any]) -> None:
    engine, now = mesh._engine, on_rank.current()
    changes = {name: value for name, value in now.items() if known.get(name) != value}
    if changes and not engine.exited:
        everyone = mesh._new_with_shape(engine.client.procs.shape)
        errands.run(everyone._site(state.stream), on_rank.configure, changes)
        # A recording may never run, so what it holds is told again at the next activation.
        told = changes if state.recording is None else dict.fromkeys(changes)
        _told[engine] = _told.get(engine, _DEFAULTS) | told


def _set(name: str | None, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The setting with that name travels even if it stays the same, as the ranks' may differ."""
    if (mesh := hooks.active_mesh()) is None:
        return original(*args, **kwargs)
    before = on_rank.current()
    result = original(*args, **kwargs)
    _tell(mesh, {it: value for it, value in before.items() if it != name})
    return result


def _install() -> None:
    for name in ("use_deterministic_algorithms", "set_deterministic_debug_mode"):
        hooks.wrap(name, partial(_set, "deterministic"), torch)
    setters = {f"_set_{name}": name for name in on_rank.DEFAULTS}
    setters["_set_cublas_allow_tf32"] = "float32_matmul_precision"
    for setter in (*setters, "_set_fp32_precision_setter"):
        if hasattr(torch._C, setter):
            hooks.wrap(setter, partial(_set, setters.get(setter)), torch._C)
    # These properties of `torch.backends` took hold of their setters when it was imported.
    for module in (torch.backends, torch.backends.cudnn.rnn):
        if hasattr(module, "ContextProp"):
            hooks.wrap("__set__", partial(_set, None), module.ContextProp)


_install()

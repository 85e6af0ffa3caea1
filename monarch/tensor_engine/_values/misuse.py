"""The checks that each use of a value passes before anything is sent."""

from collections.abc import Container, Sequence
from typing import Any

import torch

from monarch.tensor_engine import _stacks
from monarch.tensor_engine._values.handles import Storage
from monarch.tensor_engine._values.sites import Site
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._values.wrapping import RemoteValue


def check(
    what: object,
    values: Sequence[Any],
    site: Site | None,
    mutated: Container[int] = (),
    differentiable: bool = True,
) -> None:
    """`values` are the call's tensors, local ones too, and `mutated` has positions among them."""
    problems = [
        _problems(value, site, index in mutated, differentiable)
        for index, value in enumerate(values)
    ]
    if any(problems):
        shown = [" ".join([_show(v), *tags]) for v, tags in zip(values, problems, strict=True)]
        notes = dict.fromkeys(f"{tag}: {why}" for tags in problems for tag, why in tags.items())
        state.misuse = TypeError(
            f"Mismatched arguments to a distributed tensor operation:\n\n"
            f"  {what}({', '.join(shown)})\n\n" + "\n".join(notes)
        )
        raise state.misuse
    for value in values:
        if origin := value._handle.storage.origin:
            origin.before_use()


def _show(value: Any) -> str:
    if isinstance(value, RemoteValue):
        return f"<{value._handle.layout or 'opaque'}>"
    return f"<local {list(value.shape)}>" if isinstance(value, torch.Tensor) else repr(value)


def _problems(value: Any, site: Site | None, writes: bool, differentiable: bool) -> dict[str, str]:
    if not isinstance(value, RemoteValue):
        return {
            "LOCAL_TENSOR": "an ordinary tensor cannot be part of a remote op. Make it while the"
            " mesh is active, send a copy there with torch.tensor(it), or work on it under"
            " no_mesh.activate()."
        }
    storage = value._handle.storage
    if storage.restricted:
        storage.end_abandoned_loans()
    problems = access_problems(storage, writes)
    if site is not None and storage.site.engine is not site.engine:
        problems["WRONG_MESH"] = (
            "the arguments belong to different tensor engines: of two proc meshes, or from before"
            " and after a failure or exit(). Carry the data over with inspect and torch.tensor."
        )
    elif site is not None and storage.site.mesh != site.mesh:
        problems["WRONG_MESH"] = (
            f"it is on {storage.site.mesh}, and the op runs on {site.mesh}. Copy it with to_mesh."
        )
    if site is not None and storage.site.stream is not site.stream:
        problems["WRONG_STREAM"] = (
            f"it is on {storage.site.stream}, and the op runs on {site.stream}."
            " Activate its stream, or borrow it."
        )
    if not differentiable and torch.is_grad_enabled() and getattr(value, "requires_grad", False):
        problems["REQUIRES_GRAD"] = "no gradient flows through this. Detach it, or use no_grad."
    return problems


def access_problems(storage: Storage, writes: bool) -> dict[str, str]:
    if storage.dropped is not None:
        return {"DROPPED": f"it was dropped at\n{_stacks.describe(storage.dropped)}"}
    for loan in storage.loans:
        if loan.mutable:
            return {"BORROWED": f"it was lent, mutably, at\n{_stacks.describe(loan.stack)}"}
    for loan in (*storage.loans, *filter(None, [storage.origin])):
        if writes and not loan.mutable:
            where = _stacks.describe(loan.stack)
            return {"MUTATING_BORROW": f"nobody may write it during the borrow made at\n{where}"}
    return {}

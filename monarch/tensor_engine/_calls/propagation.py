"""How the controller learns what a user's code will return, without waiting for it.

A propagator runs here, on aliases of the real Tensors and under a recording that is thrown away, so
its aliasing and writes are seen. Without one, the function has a trial on the first rank, once for
each form of its arguments, and its writes are not seen. Either way the ranks check the real
result's shapes, dtypes and devices against the `Prediction`.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from monarch.tensor_engine._calls import fetch
from monarch.tensor_engine._calls.arguments import Arguments
from monarch.tensor_engine._objects.opaque import wrap_opaque
from monarch.tensor_engine._objects.tensor import Tensor
from monarch.tensor_engine._values.handles import Handle, Storage
from monarch.tensor_engine._values.issuing import in_force, make_handles
from monarch.tensor_engine._values.recording import DryRun
from monarch.tensor_engine._values.sites import Site
from monarch.tensor_engine._values.state import Activation, state
from monarch.tensor_engine._values.wrapping import RemoteValue, wrap
from monarch.tensor_engine._wire.layout import Predicted, layout_of
from monarch.tensor_engine._wire.trees import Described, describe, in_order

_PREDICTIONS_KEPT_MAX: Final = 4096
MODES: Final = (None, "cached", "inspect", "mocked")


class Prediction(NamedTuple):
    result: Any = None  # a tree with Described leaves
    mutated: Sequence[int] = ()  # among the arguments' values

    @property
    def outputs(self) -> list[Predicted]:
        return [leaf.predicted for leaf in in_order(self.result, (Described,))]

    def realize(self, site: Site, arguments: Arguments) -> tuple[list[Handle], Any]:
        """Handles for the outputs, and the result made of them."""
        leaves = in_order(self.result, (Described,))
        handles = make_handles(site, [leaf.predicted for leaf in leaves], arguments.handles)
        made = dict(zip(leaves, handles, strict=True))
        return handles, tree_map_only(Described, lambda leaf: wrap_any(made[leaf]), self.result)

    def written(self, arguments: Arguments) -> list[Handle]:
        for index in self.mutated:
            arguments.handles[index].storage.constant = False
            if isinstance(value := arguments.values[index], torch.Tensor):
                torch.autograd.graph.increment_version(value)
        return [arguments.handles[index] for index in self.mutated]


def wrap_any(handle: Handle) -> Any:
    return wrap_opaque(handle) if handle.layout is None else wrap(handle)


def declare_written(value: RemoteValue) -> None:
    """In a propagator: if the call fails, so does this."""
    assert state.recording is not None
    state.recording.written[value._handle.storage] = None


def check_mode(propagate: object) -> None:
    if not callable(propagate) and propagate not in MODES:
        raise ValueError(f"propagate must be a function or one of {MODES}, not {propagate!r}")


def by_propagator(
    propagator: Callable[..., Any], site: Site, arguments: Arguments, args: Any, kwargs: Any
) -> Prediction:
    """Runs it on aliases of the real Tensors, with nothing sent."""
    run = DryRun()
    storages = [handle.storage for handle in arguments.handles]
    fresh: dict[Storage | int, int] = {}

    def predict(value: Any) -> Predicted:
        if not isinstance(value, RemoteValue):
            layout = layout_of(value, cuda=not value.is_cpu)
            return Predicted(layout, -1, fresh.setdefault(id(value), len(fresh)))
        handle = value._handle
        if handle.storage in storages:
            return Predicted(handle.layout, storages.index(handle.storage), -1)
        return Predicted(handle.layout, -1, fresh.setdefault(handle.storage, len(fresh)))

    args, kwargs = tree_map_only(Tensor, lambda t: wrap(t._handle), (args, kwargs))
    try:
        with in_force(run), Activation("mesh", site.mesh):
            result = describe(propagator(*args, **kwargs), (RemoteValue, torch.Tensor), predict)
    except Exception as error:
        error.add_note(f"in the propagator of {arguments.name}, on the controller")
        raise
    run.disown()
    return Prediction(result, [n for n, storage in enumerate(storages) if storage in run.written])


def by_trial(site: Site, arguments: Arguments) -> Prediction:
    """Runs it once on one rank, for each form of its arguments."""
    digest = hashlib.blake2b(digest_size=16)
    for part in [arguments.payload] if isinstance(arguments.payload, bytes) else arguments.payload:
        digest.update(part)
    storages = [handle.storage for handle in arguments.handles]
    key = (
        digest.digest(),
        site.mesh._shape,
        *(handle.layout or handle.ref for handle in arguments.handles),
        *map(storages.index, storages),
        *(getattr(value, "requires_grad", False) for value in arguments.values),
        *(group.size() for group in arguments.groups),
    )
    known = site.engine.predictions
    if key not in known:
        if len(known) >= _PREDICTIONS_KEPT_MAX:
            del known[next(iter(known))]
        known[key] = Prediction(fetch.probe(site, arguments))
    arguments.may_be_written()
    prediction: Prediction = known[key]
    return prediction

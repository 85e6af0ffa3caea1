"""`compile`: record a function's commands once, keep them on the ranks, and replay them.

A recording's refs are fixed. A replay aliases its arguments to the recording's own, runs it, and
aliases the results to fresh refs. It is one entry in the history, so a failure fails all its
results.

A recording is used again only for arguments of the same form and aliasing, and while the Tensors
that it captured have not been reshaped. Each replay checks their borrows and drops anew.
"""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, cast

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from monarch.tensor_engine import _stacks
from monarch.tensor_engine._calls.propagation import wrap_any
from monarch.tensor_engine._ops import autocast, generators
from monarch.tensor_engine._values import misuse
from monarch.tensor_engine._values.handles import Handle, Storage
from monarch.tensor_engine._values.issuing import entry, in_force, make_handles
from monarch.tensor_engine._values.recording import Recording
from monarch.tensor_engine._values.sites import Site
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._values.wrapping import RemoteValue
from monarch.tensor_engine._wire.commands import (
    Alias,
    ForgetRecording,
    Free,
    Give,
    Replay,
    Run,
    RunKernel,
    StoreRecording,
    Take,
    Work,
)
from monarch.tensor_engine._wire.layout import Predicted
from monarch.tensor_engine._wire.trees import flatten

_VARIANTS_KEPT_MAX: Final = 256


def _is_placed(leaf: object) -> bool:
    return isinstance(leaf, RemoteValue | torch.Tensor)


class _Replayable(Recording):
    """Its refs are fixed. Each replay points the first at its arguments, and takes the last."""

    is_replayed = True
    is_verified = False
    _id: int | None = None

    def __init__(self, name: str, call: Callable[[list[Any]], Any], given: list[Handle]) -> None:
        super().__init__()
        self._name = name
        with in_force(self):
            formals = [Handle(it.storage.site, it.layout, self, it.storage) for it in given]
            results, self._rebuild = flatten(call([*map(wrap_any, formals)]), _is_placed)
            misuse.check(name, results, None, differentiable=False)
            if any(it.generation or it.storage.dropped is not None for it in formals):
                raise RuntimeError(
                    f"{name} drops an argument or reshapes it in place: compile cannot."
                    " Do that outside, or to a clone."
                )
        outputs = [result._handle for result in results]
        self.capture(outputs)
        self._formals = [handle.ref for handle in formals]
        self._results = [(handle.storage.site, handle.ref) for handle in outputs]
        self._generations = [handle.generation for handle in self.captured.values()]
        self._aliasing = self._aliasing_of(given)
        storages = [handle.storage for handle in self._inputs(given)]
        self._mutated = [index for index, it in enumerate(storages) if it in self.written]
        self._outputs = [_predict(handle, storages) for handle in outputs]
        self._leftovers: dict[Site, list[int]] = {}
        for handle in self.survivors():
            self._leftovers.setdefault(handle.storage.site, []).append(handle.ref)
        # Those that the function itself drops are its own, and do not stand in a replay's way.
        self.groups = {group: None for group in self.groups if not group.dropped}
        self.empty_bin()
        self.disown()
        entries = [step.entry for step in self.steps if step.entry is not None]
        self._sites = dict.fromkeys(cast(Site, step.destination) for step in self.steps)
        self._stacks = {seq: stack for seq, stack, _, _ in entries}

    def fits(self, given: list[Handle]) -> bool:
        generations = [handle.generation for handle in self.captured.values()]
        return generations == self._generations and self._aliasing == self._aliasing_of(given)

    def require_same(self, other: "_Replayable") -> None:
        end: tuple[object, _stacks.Stack] = (None, [])
        pairs = itertools.zip_longest(self._essence(), other._essence(), fillvalue=end)
        for number, ((ours, first), (theirs, second)) in enumerate(pairs, 1):
            if ours != theirs:
                raise RuntimeError(
                    f"{self._name} diverges from its recording at step {number}, so a replay would"
                    " be wrong. Pass whatever changes as an argument. It was recorded at\n"
                    f"{_stacks.describe(first) or '  its end'}\nand is now at\n"
                    f"{_stacks.describe(second) or '  its end'}"
                )
        self.is_verified = True

    def replay(self, given: list[Handle]) -> Any:
        engine, inputs = self.engine, self._inputs(given)
        if any(handle.storage.restricted for handle in inputs):
            misuse.check(self._name, [*map(wrap_any, inputs)], None, self._mutated)
        for group in self.groups:
            group._require_undropped(self._name)
        if engine is None:
            return self._rebuild([wrap_any(self.captured[ref]) for _, ref in self._results])
        for site in self._sites:
            generators.before_draw(site)
        fresh: dict[int, Storage] = {}
        outputs = [
            make_handles(site, [predicted], inputs, fresh)[0]
            for (site, _), predicted in zip(self._results, self._outputs, strict=True)
        ]
        mutated = [inputs[index] for index in self._mutated]
        for handle in mutated:
            handle.storage.constant = False
        seq, _, reads, writes = entry(next(engine.numbers), inputs, outputs, mutated)
        with engine.lock:
            if self._id is None:
                self._id = seq
                engine.submit(None, StoreRecording(seq, self._runs()))
            for handle, formal in zip(given, self._formals, strict=True):
                engine.submit(handle.storage.site, Alias(0, [handle.ref], [formal]))
            engine.submit(None, Replay(seq, self._id), (seq, self._stacks, reads, writes))
            for (site, ref), handle in zip(self._results, outputs, strict=True):
                engine.submit(site, Alias(0, [ref], [handle.ref]))
            for site, refs in self._leftovers.items():
                engine.submit(site, Free(refs))
            for crossing in dict.fromkeys(self.crossings):
                engine.cross(*crossing)
        engine.count(len(self.steps) // 4)
        engine.keep_pace()
        return self._rebuild([*map(wrap_any, outputs)])

    def __del__(self) -> None:
        if self.engine is not None and self._id is not None:
            self.engine.bin.add(None, ForgetRecording(self._id))

    def _inputs(self, given: list[Handle]) -> list[Handle]:
        return [*self.captured.values(), *given]

    def _aliasing_of(self, given: list[Handle]) -> list[int]:
        first: dict[Storage, int] = {}
        return [first.setdefault(it.storage, n) for n, it in enumerate(self._inputs(given))]

    def _runs(self) -> list[Run]:
        return [
            Run(to.name, to.ranks, [step.command for step in steps])
            for to, steps in itertools.groupby(self.steps, key=lambda step: step.destination)
        ]

    def _essence(self) -> Iterator[tuple[object, _stacks.Stack]]:
        """Its steps with its own refs renumbered, less the frees, which the collector moves."""
        numbers = {ref: index for index, ref in enumerate(self._formals)}

        def renumbered(refs: Sequence[int]) -> list[int]:
            return [-r if r in self.captured else numbers.setdefault(r, len(numbers)) for r in refs]

        for destination, command, _ in self.steps:
            work = RunKernel._make(command) if type(command) is tuple else command
            if isinstance(work, Work):
                stack = self._stacks.get(work.seq, [])
                if isinstance(work, Give | Take):
                    work = work._replace(queue=numbers.setdefault(work.queue, len(numbers)))
                inputs, outputs = renumbered(work.inputs), renumbered(work.outputs)
                work = work._replace(seq=0, inputs=inputs, outputs=outputs)
                yield (destination, type(work), work), stack
        returned = self._rebuild(renumbered([ref for _, ref in self._results]))
        yield [*map(_identity, tree_leaves(returned))], []


def _predict(handle: Handle, inputs: list[Storage]) -> Predicted:
    if handle.storage in inputs:
        return Predicted(handle.layout, inputs.index(handle.storage), -1)
    return Predicted(handle.layout, -1, handle.storage.ref)


def _identity(leaf: object) -> object:
    try:
        hash(leaf)
    except TypeError:
        return type(leaf), pickle.dumps(leaf)
    return type(leaf), leaf


@dataclass(frozen=True)
class _Variant:
    structure: Any = field(hash=False)  # torch 2.6 cannot hash one
    facts: tuple[object, ...]


def compile(fn: Callable[..., Any] | None = None, verify: bool = True) -> Any:
    """Wraps a function so that later calls replay the tensor ops of its first, without running its
    Python.

    Other non-tensor arguments, or Tensors of another form, get a recording of their own. A Tensor
    that leaves `fn` other than by `return` is dropped.

    Args:
        fn: The function. Without it, the result is a decorator.
        verify: Whether the second call runs `fn` once more, to check that it gives the same ops.

    Returns:
        A function that takes what `fn` takes. Calling it raises RuntimeError if the check fails, or
        if `fn` drops an argument or reshapes one in place.

    Raises:
        TypeError: `fn` is not callable.
    """
    if fn is None:
        return functools.partial(compile, verify=verify)
    if not callable(fn):
        raise TypeError(f"compile takes a function, not {fn!r}")
    name = getattr(fn, "__qualname__", repr(fn))
    variants: dict[_Variant, list[_Replayable]] = {}

    @functools.wraps(fn)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if state.recording is not None:
            return fn(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        values = [leaf for leaf in leaves if _is_placed(leaf)]
        misuse.check(name, values, None, differentiable=False)
        given = [value._handle for value in values]
        forms = [
            (it._handle.layout, it._handle.storage.site) if _is_placed(it) else _identity(it)
            for it in leaves
        ]
        modes = (state.mesh, state.stream, torch.is_grad_enabled(), *autocast.dtypes())
        key = _Variant(structure, (*modes, *forms))

        def call(formals: list[Any]) -> Any:
            stand_ins = iter(formals)
            replaced = [next(stand_ins) if _is_placed(leaf) else leaf for leaf in leaves]
            args, kwargs = tree_unflatten(replaced, structure)
            return fn(*args, **kwargs)

        known = variants.get(key, [])
        recording = next((it for it in known if it.fits(given)), None)
        if recording is None:
            recording = _Replayable(name, call, given)
            variants[key] = [recording, *known[:7]]
            if len(variants) > _VARIANTS_KEPT_MAX:
                del variants[next(iter(variants))]
        elif verify and not recording.is_verified:
            recording.require_same(_Replayable(name, call, given))
        return recording.replay(given)

    return compiled

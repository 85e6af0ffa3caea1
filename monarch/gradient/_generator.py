"""A backward pass in stages, one for each target.

An edge's stage is the index of the first target that needs it. A node runs in each stage in which
it has an output. Whatever needs one of its outputs needs all of its inputs, so these are complete
by its first stage, and are kept until its last.
"""

import contextlib
import inspect
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch

from monarch._public import public
from monarch.gradient import _nodes
from monarch.gradient._graph import Differentiable, Edge, Graph, Vertex

ContextRestorer = (
    Callable[[int], contextlib.AbstractContextManager[Any]] | Callable[[Any], Iterator[Any]]
)


@dataclass(slots=True)
class _Task:
    """What is still needed of one node. The keys are positions among its outputs."""

    vertex: Vertex
    inputs: list[Edge]
    undelivered: dict[int, Edge]
    computed: dict[int, torch.Tensor | None] = field(default_factory=dict)


@public("monarch.gradient")
class GradientGenerator:
    """An iterator over the gradients of a backward pass, which does only the work that the next one
    needs. `grad_generator` is the usual way to make one.

    It yields None for a target that no root depends on. `.grad` is untouched, and no hook fires.

    Args:
        roots: A list of the tensors or `GradientEdge`s to differentiate.
        with_respect_to: A list of the targets, in the order in which to yield their gradients.
        grad_roots: A list of the roots' own gradients. Any that is missing or None is ones.
        context_restorer: Takes a node's sequence number, and returns a context manager to run that
            node in. A plain generator function is given the node instead, and must yield once.

    Raises:
        TypeError: One of the lists is not a list, or has an item of the wrong type.
        RuntimeError: A tensor does not require grad, or a root's gradient has the wrong shape.
    """

    def __init__(
        self,
        roots: list[Differentiable],
        with_respect_to: list[Differentiable],
        grad_roots: list[torch.Tensor | None] | None = None,
        context_restorer: ContextRestorer | None = None,
    ) -> None:
        grad_roots = [] if grad_roots is None else grad_roots
        lists = {"roots": roots, "with_respect_to": with_respect_to, "grad_roots": grad_roots}
        for name, value in lists.items():
            if not isinstance(value, list):
                raise TypeError(f"{name} must be a list, not {type(value).__name__}")
        if len(grad_roots) > len(roots):
            raise TypeError(f"{len(grad_roots)} grad_roots were given for {len(roots)} roots")
        if context_restorer is not None and not callable(context_restorer):
            raise TypeError(f"context_restorer must be callable, not {context_restorer!r}")

        self._restorer: Any = context_restorer
        self._engine = _nodes.AutogradEngine()
        self._failure: str | None = None
        # In some versions of torch, only tensors keep the node of a custom function alive.
        self._graph_owners = list(roots)
        self._sums: dict[Edge, torch.Tensor] = {}
        self._readers: Counter[Edge] = Counter()
        self._stages: deque[tuple[Edge, deque[tuple[_Task, list[int]]]]] = deque()

        graph = Graph(roots, with_respect_to)
        self._divide_into_stages(graph)
        padded = grad_roots + [None] * (len(roots) - len(grad_roots))
        for index, (root, edge, grad) in enumerate(zip(roots, graph.roots, padded, strict=True)):
            with torch.no_grad(), self._context_of(edge.vertex):
                self._add(edge, _root_gradient(root, grad, f"grad_roots[{index}]"))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> torch.Tensor | None:
        if self._failure is not None:
            raise RuntimeError(f"this backward pass cannot go on after {self._failure}")
        if not self._stages:
            raise StopIteration
        target, visits = self._stages.popleft()
        try:
            while visits:
                self._visit(*visits.popleft())
        except BaseException as error:
            self._failure = repr(error)
            raise
        if not self._stages:
            self._graph_owners.clear()
        gradient = self._sums.get(target)
        self._done_reading(target)
        return gradient

    def _divide_into_stages(self, graph: Graph) -> None:
        stage_of = graph.stages()
        self._stages.extend((target, deque()) for target in graph.targets)
        self._readers.update(graph.targets)
        for vertex in graph.backward_order():
            needed = {at: edge for at, edge in vertex.outputs.items() if edge in stage_of}
            if not needed:
                continue
            inputs = [Edge(vertex, nr) for nr in range(len(vertex.node._input_metadata))]
            self._readers.update(inputs)
            task = _Task(vertex, inputs, needed)
            by_stage: dict[int, list[int]] = {}
            for position, edge in needed.items():
                by_stage.setdefault(stage_of[edge], []).append(position)
            for stage, positions in by_stage.items():
                self._stages[stage][1].append((task, positions))

    def _visit(self, task: _Task, due: list[int]) -> None:
        node = task.vertex.node
        wanted = {at: edge for at, edge in task.undelivered.items() if at not in task.computed}
        if len(wanted) > len(due) and not _nodes.runs_once(node):
            wanted = {position: wanted[position] for position in due}
        with self._context_of(task.vertex):
            self._engine.run(partial(self._run, task, list(wanted), due), node, wanted.values())

    def _run(self, task: _Task, wanted: list[int], due: list[int]) -> None:
        node = task.vertex.node
        if wanted:
            results = _nodes.call(node, [self._sums.get(edge) for edge in task.inputs])
            task.computed.update((position, results[position]) for position in wanted)
            if len(task.computed) == len(task.undelivered):
                _nodes.release(node)
                for edge in task.inputs:
                    self._done_reading(edge)
        for position in due:
            edge, grad = task.undelivered.pop(position), task.computed.pop(position)
            if grad is not None:
                self._add(edge, _nodes.conform(grad, edge, node))

    def _add(self, edge: Edge, grad: torch.Tensor) -> None:
        if edge not in self._readers:
            return
        # Never in place: a node may pass one tensor to several edges, or it may be the caller's.
        if (earlier := self._sums.get(edge)) is not None:
            grad = grad + earlier if earlier.is_sparse else earlier + grad
        self._sums[edge] = grad

    def _done_reading(self, edge: Edge) -> None:
        self._readers[edge] -= 1
        if not self._readers[edge]:
            del self._readers[edge]
            self._sums.pop(edge, None)

    def _context_of(self, vertex: Vertex) -> Any:
        if self._restorer is None or vertex.leaf is not None:
            return contextlib.nullcontext()
        if inspect.isgeneratorfunction(self._restorer):
            return contextlib.contextmanager(self._restorer)(vertex.node)
        return self._restorer(vertex.sequence_nr)


def _root_gradient(root: Differentiable, grad: Any, what: str) -> torch.Tensor:
    is_tensor = isinstance(root, torch.Tensor)
    like = root if is_tensor else root.node._input_metadata[root.output_nr]
    if grad is None:
        if is_tensor:
            return torch.ones_like(root)
        return torch.ones(like.shape, dtype=like.dtype, device=like.device)
    if not isinstance(grad, torch.Tensor):
        raise TypeError(f"{what} must be a tensor or None, not {type(grad).__name__}")
    if list(grad.shape) != list(like.shape):
        raise RuntimeError(
            f"{what} has shape {list(grad.shape)}, but its root has shape {list(like.shape)}"
        )
    if grad.dtype.is_complex != like.dtype.is_complex:
        raise RuntimeError(f"{what} is {grad.dtype}, but its root is {like.dtype}")
    return grad if grad.dtype == like.dtype else grad.to(like.dtype)

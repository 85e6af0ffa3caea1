"""The autograd graph below some roots, as plain data. Reading it issues no tensor op."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd.graph import GradientEdge

Differentiable: TypeAlias = torch.Tensor | GradientEdge


@dataclass(eq=False, slots=True)
class Vertex:
    """A backward node, or a leaf tensor. A leaf has a node only once an edge has shown it."""

    node: Any = None
    leaf: torch.Tensor | None = None
    # By position among the node's outputs. Those that lead nowhere are left out.
    outputs: dict[int, "Edge"] = field(default_factory=dict)
    # Who sends it gradients: the consumers of its forward results, once for each use.
    senders: list[tuple["Vertex", "Edge"]] = field(default_factory=list)

    @property
    def sequence_nr(self) -> int:
        return int(self.node._sequence_nr())


class Edge(NamedTuple):
    """Where the gradient of one forward tensor is summed."""

    vertex: Vertex
    input_nr: int


def as_list(values: Any, what: str) -> list[Any]:
    if isinstance(values, torch.Tensor | GradientEdge):
        return [values]
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping):
        raise TypeError(f"{what} must be a tensor or a sequence, not {type(values).__name__}")
    return list(values)


class Graph:
    def __init__(self, roots: list[Differentiable], targets: list[Differentiable]) -> None:
        self._vertices: dict[int, Vertex] = {}
        self.roots = [self._edge_of(root, f"roots[{i}]") for i, root in enumerate(roots)]
        self._walk()
        self.targets = [self._edge_of(t, f"with_respect_to[{i}]") for i, t in enumerate(targets)]

    def _edge_of(self, value: Differentiable, what: str) -> Edge:
        if isinstance(value, GradientEdge):
            if not 0 <= value.output_nr < len(value.node._input_metadata):
                raise ValueError(f"{what}: {value.node.name()} has no output {value.output_nr}")
            return Edge(self._vertex_of(value.node), value.output_nr)
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"{what} must be a tensor or a GradientEdge, not {type(value).__name__}"
            )
        if not value.requires_grad:
            raise RuntimeError(f"{what} does not require grad, so it is in no autograd graph")
        if value.grad_fn is None:
            # torch finds a leaf's node by taking a view, which a mesh would have to run.
            return Edge(self._vertices.setdefault(id(value), Vertex(leaf=value)), 0)
        return Edge(self._vertex_of(value.grad_fn), value.output_nr)

    def _vertex_of(self, node: Any) -> Vertex:
        leaf = node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None
        vertex = self._vertices.setdefault(id(node if leaf is None else leaf), Vertex(leaf=leaf))
        vertex.node = node
        return vertex

    def _walk(self) -> None:
        unwalked = [edge.vertex for edge in self.roots]
        while unwalked:
            vertex = unwalked.pop()
            if vertex.leaf is not None or vertex.outputs:
                continue
            for position, (node, input_nr) in enumerate(vertex.node.next_functions):
                if node is not None:
                    edge = vertex.outputs[position] = Edge(self._vertex_of(node), input_nr)
                    edge.vertex.senders.append((vertex, edge))
                    unwalked.append(edge.vertex)

    def stages(self) -> dict[Edge, int]:
        """For each edge that some target needs, the index of the first target that does."""
        stages: dict[Edge, int] = {}
        needed: set[Vertex] = set()
        for stage, target in enumerate(self.targets):
            stages.setdefault(target, stage)
            unvisited = consumers(target)
            while unvisited:
                vertex = unvisited.pop()
                if vertex not in needed:
                    needed.add(vertex)
                    for sender, edge in vertex.senders:
                        stages.setdefault(edge, stage)
                        unvisited.append(sender)
        return stages

    def backward_order(self) -> list[Vertex]:
        """Latest created first, but never before a sender: each thread numbers its own nodes."""
        nodes = [vertex for vertex in self._vertices.values() if vertex.outputs]
        rank = {vertex: (-vertex.sequence_nr, i) for i, vertex in enumerate(nodes)}
        waiting = Counter({vertex: len(vertex.senders) for vertex in nodes})
        ready = sorted(rank[vertex] for vertex in nodes if not vertex.senders)
        order = []
        while ready:
            order.append(nodes[heapq.heappop(ready)[1]])
            for receiver, _ in order[-1].outputs.values():
                waiting[receiver] -= 1
                if waiting[receiver] == 0:
                    heapq.heappush(ready, rank[receiver])
        return order

    def __del__(self) -> None:
        # Without these back references, the nodes die at once and not at the next collection.
        for vertex in self._vertices.values():
            vertex.senders.clear()
            vertex.outputs = {}


def consumers(edge: Edge) -> list[Vertex]:
    return [sender for sender, received_at in edge.vertex.senders if received_at == edge]


def gradient_execution_order(roots: Any, with_respect_to: Any) -> list[int]:
    """Finds the order in which a backward pass finishes the gradients of some targets.

    Args:
        roots: The tensor or `GradientEdge` to differentiate, or a sequence of them.
        with_respect_to: The targets, likewise.

    Returns:
        The targets' indices, in that order. Those that no root depends on come first.

    Raises:
        TypeError: A root or target is neither a tensor nor a `GradientEdge`.
        RuntimeError: A tensor does not require grad.
    """
    graph = Graph(as_list(roots, "roots"), as_list(with_respect_to, "with_respect_to"))
    first_use = [
        min((consumer.sequence_nr for consumer in consumers(target)), default=math.inf)
        for target in graph.targets
    ]
    return sorted(range(len(first_use)), key=lambda index: -first_use[index])

"""Two interpreters of one small language: on a 2x2 mesh, and in plain torch for each rank.

A program is a list of steps, (name, a, b). The numbers choose among the values made so far. Every
value is a matrix of 2x2 whole numbers, so that any step takes any value, and results are exact.
"""

import contextlib
from dataclasses import dataclass, field

import torch

import monarch

RANKS = range(4)
DIMS = ("hosts", "gpus")

FRESH = {
    "add": lambda a, b: a + b,
    "matmul": lambda a, b: a @ b,
    "where": lambda a, b: torch.where(a > b, a, 1 - b),
    "slice of a larger": lambda a, b: torch.cat([a, b], 1)[:, 1::2],
    "constant": lambda a, b: torch.tensor([[1, 2], [3, 4]]),
}
VIEWS = {
    "transpose": lambda a: a.t(),
    "detach": lambda a: a.detach(),
    "reshape in place": lambda a: a.detach().t_(),
}
# Each copies what it reads, since torch leaves writes over their own input undefined.
WRITES = {
    "add_": lambda a, b: a.add_(b.clone()),
    "set a row": lambda a, b: a[1].copy_(b[:, 0].clone()),
    "out": lambda a, b: torch.neg(b.clone(), out=a),
}
COLLECTIVES = ("sum", "max", "all to all", "reduce_", "broadcast", "by way of a slice")
OTHERS = ("fail", "fail while writing", "borrow", "borrow mutably", "forget", "drop", "fetch")
STEPS = (*FRESH, *VIEWS, *WRITES, *COLLECTIVES, *OTHERS)


def start(rank):
    return torch.arange(4).view(2, 2) * (rank + 1) + rank


def _checked(x, rank, culprit, step):
    if rank == culprit:
        raise ArithmeticError(step)
    return x + 1


def _write_checked(x, rank, culprit, step):
    _checked(x.add_(1), rank, culprit, step)


checked = monarch.remote(_checked, propagate=lambda x, *_: x + 1)
write_checked = monarch.remote(_write_checked, propagate=lambda x, *_: (x.add_(1), None)[1])


class Interpreter:
    """`run` gives what each fetch saw: the ranks' values, or the step whose failure it raised."""

    def run(self, program):
        self.values, seen = [self.start()], []
        for step, (name, a, b) in enumerate(program):
            x, y = self.values[-1 - a % len(self.values)], self.values[-1 - b % len(self.values)]
            if name == "fetch":
                seen.append(self.fetch(x))
            elif name in ("forget", "drop"):
                self.values = self.without(x, name == "drop") or [self.start()]
            elif (made := self.step(step, name, x, y, b)) is not None:
                self.values.append(made)
        return [observe() for observe in (*seen, *map(self.fetch, self.values))]


@dataclass(eq=False)
class Memory:
    failed_at: int | None = None


@dataclass(eq=False)
class Value:
    shards: list
    memory: Memory = field(default_factory=Memory)


def earliest(*steps):
    return min((step for step in steps if step is not None), default=None)


class Plain(Interpreter):
    def start(self):
        return Value([start(rank) for rank in RANKS])

    def fetch(self, x):
        failed_at, shards = x.memory.failed_at, [shard.tolist() for shard in x.shards]
        return lambda: shards if failed_at is None else failed_at

    def without(self, x, aliases):
        return [it for it in self.values if not (it.memory is x.memory if aliases else it is x)]

    def step(self, step, name, x, y, number):
        of_x, of_both = x.memory.failed_at, earliest(x.memory.failed_at, y.memory.failed_at)
        if name in FRESH:
            cause = None if name == "constant" else of_both
            return Value([*map(FRESH[name], x.shards, y.shards)], Memory(cause))
        if name in VIEWS:
            return Value([*map(VIEWS[name], x.shards)], x.memory)
        if name in WRITES:
            for a, b in zip(x.shards, y.shards, strict=True):
                WRITES[name](a, b)
            x.memory.failed_at = of_both
        elif name == "reduce_":
            for shard, total in zip(x.shards, self.collective("sum", x, number), strict=True):
                shard.copy_(total)
        elif name in COLLECTIVES:
            return Value(self.collective(name, x, number), Memory(of_x))
        elif name in ("fail", "borrow"):
            cause = earliest(of_x, step if name == "fail" and number in RANKS else None)
            return Value([shard + 1 for shard in x.shards], Memory(cause))
        else:
            for shard in x.shards:
                shard.add_(1)
            x.memory.failed_at = earliest(of_x, step if number in RANKS else None)
        return None

    def collective(self, name, x, number):
        bit = 1 if DIMS[number % 2] == "gpus" else 2

        def result(rank):
            first, second = x.shards[rank & ~bit], x.shards[rank | bit]
            row = int(bool(rank & bit))
            return {
                "sum": first + second,
                "max": first.maximum(second),
                "all to all": torch.stack([first[row], second[row]]),
                "broadcast": second.clone(),
                "by way of a slice": -first,
            }[name]

        return [result(rank) for rank in RANKS]


class OnMesh(Interpreter):
    def __init__(self, mesh):
        self.mesh = mesh
        self.rank = mesh.rank(DIMS)
        self.main, self.side = monarch.get_active_stream(), monarch.Stream("side")

    def start(self):
        return start(self.rank)

    def fetch(self, x):
        futures = [monarch.fetch_shard(x, hosts=rank // 2, gpus=rank % 2) for rank in RANKS]
        known = None
        with contextlib.suppress(RuntimeError):
            known = x.tolist()

        def observe():
            if causes := {it.exception().exception.args[0] for it in futures if it.exception()}:
                assert len(causes) == 1 and all(it.exception() for it in futures) and known is None
                return causes.pop()
            shards = [future.result().tolist() for future in futures]
            assert known is None or shards == [known] * 4, "the controller's own copy is stale"
            return shards

        return observe

    def without(self, x, aliases):
        if aliases:
            x.drop()
        return [it for it in self.values if not it.dropped and it is not x]

    def step(self, step, name, x, y, number):
        dim, mesh = DIMS[number % 2], self.mesh
        if name in FRESH:
            return FRESH[name](x, y)
        if name in VIEWS:
            return VIEWS[name](x)
        if name in ("sum", "max"):
            return x.reduce(dim, name)
        if name == "all to all":
            return x.reduce(dim, "stack", scatter=True)
        if name == "broadcast":
            return x.slice_mesh(**{dim: 1}).to_mesh(mesh)
        if name == "by way of a slice":
            half = x.slice_mesh(**{dim: 0}).to_mesh(mesh.slice(**{dim: 1}), self.side)
            with self.side.activate():
                return (-half).to_mesh(mesh, self.main)
        if name == "fail":
            return checked(x, self.rank, number, step)
        if name == "borrow":
            lent, borrow = self.side.borrow(x)
            with borrow, self.side.activate():
                return (lent + 1).to_mesh(mesh, self.main)
        if name in WRITES:
            WRITES[name](x, y)
        elif name == "reduce_":
            x.reduce_(dim)
        elif name == "fail while writing":
            write_checked(x, self.rank, number, step)
        else:
            lent, borrow = self.side.borrow(x, mutable=True)
            with borrow, self.side.activate():
                write_checked(lent.t(), mesh.rank(DIMS), number, step)
        return None

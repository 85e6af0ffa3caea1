"""`TensorBuffer`: a handle to a whole tree of tensors, such as a state dict."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from monarch._public import public
from monarch.rdma._action import together
from monarch.rdma._buffer import DEFAULT_TIMEOUT_S, RDMABuffer, lend
from monarch.rdma._regions import Memory, is_tensor, memory_of, require_plain
from monarch.rdma._transfers import check_timeout
from monarch.runtime.proc import Future
from monarch.runtime.settings import MESSAGES, RDMA_ROUTES

Path = tuple[Any, ...]

_MISMATCHES_SHOWN_MAX = 10


class _Leaf:
    """Takes a tensor's place in the tree."""


class _Tensor(NamedTuple):
    buffer: RDMABuffer
    shape: tuple[int, ...]
    dtype: Any
    order: tuple[int, ...]  # its dimensions as they lie in memory, outermost first


def _map(tree: Any, function: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A tree like this one, with `function`'s results for leaves."""
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, dict) else {}  # a state dict has attributes
        for key, value in tree.items():
            mapped[key] = _map(value, function, (*path, key))
        return mapped
    if isinstance(tree, list | tuple):
        items = [_map(item, function, (*path, index)) for index, item in enumerate(tree)]
        return getattr(type(tree), "_make", type(tree))(items)
    return function(path, tree)


def _tensors(tree: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    _map(tree, lambda path, leaf: found.setdefault(path, leaf) if is_tensor(leaf) else leaf)
    return found


def _name(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path) or "the tensor"


def _memory(path: Path, tensor: Any, order: tuple[int, ...]) -> Memory:
    require_plain(tensor, _name(path))  # refuses what cannot even be permuted
    return memory_of(tensor.detach().permute(order), _name(path), any_strides=True)


def _order(tensor: Any) -> tuple[int, ...]:
    """A transposed or channels-last tensor is contiguous in this order, and needs no staging."""
    if tensor.is_contiguous():
        return tuple(range(tensor.ndim))
    return tuple(sorted(range(tensor.ndim), key=lambda dimension: -tensor.stride(dimension)))


@public("monarch.rdma")
class TensorBuffer:
    """A handle to all the tensors in a tree, such as a state dict, through which other actors can
    read and write them. It is to a tree what `RDMABuffer` is to one block of memory.

    Its transfers and its lifetime follow the same rules as an `RDMABuffer`'s.

    Args:
        tree: Nested dicts, lists and tuples, with tensors of any dtypes and strides. Other leaves
            are copied now, and only `read()` gives them back.

    Raises:
        ValueError: The tree holds no tensor, or a sparse, meta or quantized one.
    """

    def __init__(self, tree: Any) -> None:
        tensors = _tensors(tree)
        if not tensors:
            raise ValueError(
                f"this {type(tree).__name__} holds no tensor; for a module, pass its state_dict()"
            )
        for path, tensor in tensors.items():
            require_plain(tensor, _name(path))  # before any is lent
        self._skeleton = _map(tree, lambda _, x: _Leaf() if is_tensor(x) else copy.deepcopy(x))
        self._tensors = {}
        for path, tensor in tensors.items():
            order = _order(tensor)
            buffer = lend(_memory(path, tensor, order))
            self._tensors[path] = _Tensor(buffer, tuple(tensor.shape), tensor.dtype, order)

    @property
    def owner(self) -> str:
        """The id of the actor whose tensors these are."""
        return self._buffers()[0].owner

    @property
    def backend(self) -> str:
        """The slowest route from the caller to any of the tensors: "shm", "cma" or "tcp"."""
        routes = (buffer.backend for buffer in self._buffers() if buffer.size())
        return max(routes, key=RDMA_ROUTES.index, default=MESSAGES)

    def size(self) -> int:
        """Returns the size of all the tensors together, in bytes."""
        return sum(buffer.size() for buffer in self._buffers())

    def read_into(self, tree: Any, timeout: float | None = DEFAULT_TIMEOUT_S) -> Future[int]:
        """Copies the owner's tensors into local ones.

        Args:
            tree: A tree whose tensors have the same keys, shapes and dtypes as the owner's.
            timeout: The most seconds that it may take, or None for no limit.

        Returns:
            A Future of the number of bytes read.

        Raises:
            ValueError: The trees differ. The text names the differences, and nothing is copied.
        """
        return together(self._start_reads(tree, timeout), sum)

    def read(self, timeout: float | None = DEFAULT_TIMEOUT_S) -> Future[Any]:
        """Copies the owner's tensors into a new tree, on the CPU.

        Args:
            timeout: The most seconds that it may take, or None for no limit.

        Returns:
            A Future of the tree. Its other leaves are as they were when the buffer was made.
        """
        import torch

        def allocate(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, _Leaf):
                return copy.deepcopy(leaf)
            _, shape, dtype, order = self._tensors[path]
            return torch.empty_permuted(shape, order, dtype=dtype, device="cpu")

        tree = _map(self._skeleton, allocate)
        return together(self._start_reads(tree, timeout), lambda _: tree)

    def write_from(self, tree: Any, timeout: float | None = DEFAULT_TIMEOUT_S) -> Future[None]:
        """Copies local tensors into the owner's.

        Args:
            tree: A tree whose tensors have the same keys, shapes and dtypes as the owner's.
            timeout: The most seconds that it may take, or None for no limit.

        Returns:
            A Future that resolves when every tensor has been written.

        Raises:
            ValueError: The trees differ. The text names the differences, and nothing is copied.
        """
        check_timeout(timeout)
        plans = [(b, b._plan_write(memory, 0)) for b, memory in self._matched(tree, True)]
        return together([(b, b._write(*plan, timeout)) for b, plan in plans], lambda _: None)

    def drop(self) -> Future[None]:
        """Releases every tensor, so that transfers through any copy of this handle fail.

        Returns:
            A Future. Once it has resolved, no transfer touches the tensors.
        """
        return together([(buffer, buffer.drop()) for buffer in self._buffers()], lambda _: None)

    def __repr__(self) -> str:
        owner = self._buffers()[0]._handle.description
        return f"<TensorBuffer of {len(self._tensors)} tensors, {self.size()} bytes, of {owner}>"

    def _buffers(self) -> list[RDMABuffer]:
        return [tensor.buffer for tensor in self._tensors.values()]

    def _start_reads(
        self, tree: Any, timeout: float | None
    ) -> list[tuple[RDMABuffer, Future[int]]]:
        check_timeout(timeout)
        plans = [(b, b._plan_read(memory, 0)) for b, memory in self._matched(tree, False)]
        return [(buffer, buffer._read(*plan, timeout)) for buffer, plan in plans]

    def _matched(self, tree: Any, writing: bool) -> list[tuple[RDMABuffer, Memory]]:
        """Every mismatch is named before any byte moves."""
        ours = _tensors(tree)
        problems = [
            f"{_name(path)} is not in the buffer" for path in ours if path not in self._tensors
        ]
        pairs = []
        for path, (buffer, shape, dtype, order) in self._tensors.items():
            name, tensor = _name(path), ours.get(path)
            if tensor is None:
                problems.append(f"{name} is missing, or is no tensor")
            elif tuple(tensor.shape) != shape:
                problems.append(f"{name} has shape {tuple(tensor.shape)}, not {shape}")
            elif tensor.dtype != dtype:
                problems.append(f"{name} has dtype {tensor.dtype}, not {dtype}")
            else:
                pairs.append((buffer, _memory(path, tensor, order)))
                if not (buffer._handle.writable if writing else pairs[-1][1].writable):
                    problems.append(f"{name} is expanded, so it cannot be written to")
        if problems:
            if (more := len(problems) - _MISMATCHES_SHOWN_MAX) > 0:
                problems[_MISMATCHES_SHOWN_MAX:] = [f"and {more} more"]
            raise ValueError("the tree does not match the TensorBuffer: " + "; ".join(problems))
        return pairs

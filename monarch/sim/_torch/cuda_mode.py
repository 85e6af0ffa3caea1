"""Makes labelled tensors behave as CUDA tensors. A result is on the device that was asked for, or
else on that of its inputs."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from monarch.sim._torch import autocast, blanks, cuda_ops, fake, fused, known, labels
from monarch.sim._torch.memory import owner_of

if TYPE_CHECKING:
    from monarch.sim._torch.cuda import Gpus

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_CPU: Final = torch.device("cpu")
_GETTERS: Final[dict[str, Callable[[int], Any]]] = {
    "device": lambda index: torch.device("cuda", index),
    "is_cuda": lambda index: True,
    "is_cpu": lambda index: False,
    "is_meta": lambda index: False,
}
_MAKE_NO_TENSOR: Final = frozenset({"device", "_parse_to", "size", "dim", "numel", "__len__"})
_DRAW: Final = frozenset(
    """rand randn randint randperm rand_like randn_like randint_like normal bernoulli binomial
    multinomial poisson uniform_ normal_ bernoulli_ random_ cauchy_ exponential_ geometric_
    log_normal_ kaiming_uniform_ dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout
    feature_alpha_dropout native_dropout rrelu gumbel_softmax scaled_dot_product_attention
    multi_head_attention_forward lstm gru rnn_tanh rnn_relu _standard_gamma _sample_dirichlet
    """.split()  # noqa: SIM905
)
_NEED_ONE_DEVICE: Final = frozenset(
    """add sub mul div matmul mm bmm addmm einsum cat stack where linear embedding conv1d conv2d
    conv3d layer_norm batch_norm scaled_dot_product_attention cross_entropy nll_loss mse_loss
    l1_loss binary_cross_entropy binary_cross_entropy_with_logits""".split()  # noqa: SIM905
)
_SPAN_DEVICES: Final = frozenset(
    """to type_as copy_ _to_copy __setitem__ __set__ view_as reshape_as expand_as resize_as_
    is_same_size is_set_to new_tensor tensor as_tensor backward grad broadcast_tensors atleast_1d
    atleast_2d atleast_3d result_type module_load __deepcopy__""".split()  # noqa: SIM905
)


class CudaMode(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, gpus: "Gpus") -> None:
        self._gpus = gpus

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """The mode must be off the stack."""
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self._get(func, args[0])
        if name == "device" and len(args) == 1 and type(args[0]) is int:
            args = ("cuda", *args)
        if name in _MAKE_NO_TENSOR:
            return func(*args, **kwargs)
        tensors = list(labels.tensors_in((*args, *kwargs.values()) if kwargs else args))
        if any(_is_foreign(type(tensor)) for tensor in tensors):
            return self._call_foreign(func, args, kwargs, tensors)
        memories = [labels.memory_of(tensor) for tensor in tensors]
        indices = [labels.index_of(memory) for memory in memories]
        index = next((index for index in indices if index is not None), None)
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if indices and indices[0] is not None and (special := _SPECIAL.get(name)):
            result = special(self._gpus, func, indices[0], *args, **kwargs)
            if result is not NotImplemented:
                return result
        if name == "__set__" and self._gpus.fake and fake.set_data(func, *args):
            return None
        if name == "_has_compatible_shallow_copy_type" and index is not None:
            if any(map(_is_truly_meta, tensors, indices)):
                return False  # so a module gets new parameters, as it would on a GPU
            return func(*args) or all(type(tensor) in labels.PLAIN for tensor in tensors)
        if name in _MOVES and tensors:
            func, args, kwargs = _as_move(name, *args, **kwargs)
            if self._gpus.fake and (moved := self._move_fake(args[0], indices[0], kwargs)):
                return moved[0]
        if kwargs.get("device") is None and index is None:
            result = func(*args, **kwargs)
            if self._gpus.order.copies_to_host:
                made = _made(result, memories)
                cuda_ops.note(self._gpus, func, name, args, kwargs, None, made)
            return result
        if len(indices) > 1 and indices.count(index) + indices.count(None) < len(indices):
            _refuse_two_gpus(func, name, indices)
        if name in _NEED_ONE_DEVICE and index is not None and None in indices:
            _refuse_cpu_tensors(name, index, tensors, indices)
        return self._place(func, name, args, kwargs, index, memories)

    def _call_foreign(self, func: Any, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
        """A subclass with its own `__torch_function__` is left alone, but its work has a cost."""
        index = None
        if self._gpus.meter is not None:
            indices = (labels.index_of(labels.memory_of(tensor)) for tensor in tensors)
            index = next((index for index in indices if index is not None), None)
        with (
            self._gpus.metering(index),
            self._running(func, "") if self._holds_values(tensors) else _AS_IT_IS,
        ):
            result = func(*args, **kwargs)
        for tensor in labels.tensors_in((result,)) if index is not None else ():
            if (owner := owner_of(memory := labels.memory_of(tensor))) is not None:
                labels.attach(memory, owner.memory.index, self._gpus.ledger)
        return result

    def _holds_values(self, tensors: list[Tensor]) -> bool:
        """If so, even a subclass that is otherwise left alone must not change them unseen."""
        if not self._gpus.fake:
            return False
        with known.unseen():
            return any(map(known.has_any, tensors))

    def _move_fake(self, tensor: Tensor, index: int | None, kwargs: Kwargs) -> list[Tensor]:
        """The result, if this move needs special care."""
        device = kwargs.get("device")
        to_gpu = self._gpus.index_for(device) is not None
        # Other tensors may lack a label only because C++ made them.
        if to_gpu and isinstance(tensor, torch.nn.Parameter) and _is_truly_meta(tensor, index):
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        if index is not None and str(device) == "cpu":
            with known.unseen():
                if not known.has_any(tensor) and (empty := blanks.for_dcp(tensor)) is not None:
                    fake.warn_of_zeros(self._gpus.proc.world)
                    return [empty]
        return []

    def _place(
        self,
        func: Any,
        name: str,
        args: Args,
        kwargs: Kwargs,
        index: int | None,
        memories: list[Any],
    ) -> Any:
        """Runs it and labels the result. The inputs are on GPU `index`, in `memories`."""
        device = kwargs.get("device")
        if device is not None and (target := self._gpus.index_for(device)) is not None:
            self._gpus.require_for_tensor(target)
            kwargs = {**kwargs, "device": self._gpus.backing}
        else:
            target = index if device is None else None
        if target is None and index is None and not (self._gpus.fake or self._gpus.meter):
            return func(*args, **kwargs)
        if torch.is_autocast_enabled("cuda") and device is None:
            args, kwargs = autocast.cast(name, args, kwargs)
        meter = None if _is_collective(func) else self._gpus.meter
        with (
            _AS_IT_IS if meter is None else meter.placing(target, device is not None),
            self._running(func, name if target is not None else ""),
        ):
            if meter is not None and self._gpus.fake:
                result = fused.call(func, name, args, kwargs)
            elif name == "split_with_sizes_copy" and str(func).startswith("fsdp."):
                result = _keeping_versions(func, args, kwargs)
            else:
                result = func(*args, **kwargs)
            if device is not None and isinstance(result, Tensor):
                memory = labels.memory_of(result)
                if labels.index_of(memory) != target and _is_borrowed(memory, memories, name):
                    result = result.clone()
        if self._gpus.fake and target is not None and name in _FROM_DATA:
            with known.unseen():
                known.keep_given(result, _data_given(name, args, kwargs))
        if name in _WHEN_FINITE and meter is not None and meter.recorder is not None:
            with known.unseen():  # an estimate is of steps that go well
                if not known.is_known(flags := labels.innermost(result)):
                    known.keep(flags, torch.tensor(_WHEN_FINITE[name], device=_CPU))
        if name == "grad" and len(args) > 1:
            self._label_gradients(result, args[1])
        made = _made(result, memories)
        if target is not None:
            made = [it for it in made if labels.attach(it[1], target, self._gpus.ledger)]
            for tensor, memory in made:
                # Not torch's own fake tensors, with which DTensor works out shapes.
                if meter is not None and type(tensor) in labels.PLAIN:
                    meter.hold(memory, target)
        cuda_ops.note(
            self._gpus, func, name, args, kwargs, index if target is None else target, made
        )
        return result

    def _running(self, func: Any, name: str) -> contextlib.AbstractContextManager[None]:
        gpus = self._gpus
        if gpus.fake and not _is_collective(func):
            return fake.reading_zeros(gpus.proc.world)
        return gpus.generator.drawing() if name in _DRAW else _AS_IT_IS

    def _get(self, getter: Any, tensor: Tensor) -> Any:
        name = getattr(getter.__self__, "__name__", "")
        value = getter(tensor)
        if (name in _GETTERS or isinstance(value, Tensor)) and not _is_foreign(type(tensor)):
            index = labels.index_of(labels.memory_of(tensor))
            if index is not None and name in _GETTERS:
                return _GETTERS[name](index)
            if index is not None:  # such as `.grad`, which autograd made out of our sight
                self._label(value, index)
                if name == "grad":
                    cuda_ops.note_gradient(self._gpus, tensor, value)
        return value

    def _label(self, tensor: Tensor, index: int) -> None:
        if not _is_foreign(type(tensor)):
            labels.attach(labels.memory_of(tensor), index, self._gpus.ledger)

    def _label_gradients(self, gradients: Any, inputs: Any) -> None:
        """Each is on its own input's GPU."""
        for gradient, source in zip(gradients, inputs, strict=False):
            if isinstance(gradient, Tensor) and isinstance(source, Tensor):
                index = labels.index_of(labels.memory_of(source))
                if index is not None:
                    self._label(gradient, index)


_AS_IT_IS: Final = contextlib.nullcontext()
_WHEN_FINITE: Final = {"isfinite": True, "isnan": False, "isinf": False}
_MOVES: Final = frozenset({"to", "cuda", "cpu", "type_as"})
_FROM_DATA: Final = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})


def _data_given(name: str, args: Args, kwargs: Kwargs) -> Any:
    positional = args[1:] if name == "new_tensor" else args
    return positional[0] if positional else kwargs.get("data", kwargs.get("obj"))


def _keeping_versions(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Torch 2.6's FSDP2 counts on CUDA's kernel, which unlike the CPU's hides its writes from
    autograd."""
    with contextlib.ExitStack() as stack:
        for out in kwargs.get("out") or ():
            if not out.is_inference():
                stack.enter_context(torch.autograd._unsafe_preserve_version_counter(out))
        return func(*args, **kwargs)


def _is_collective(func: Any) -> bool:
    """It may wait, which a greenlet cannot do under a dispatch mode."""
    return getattr(func, "__module__", "") == "torch.distributed.distributed_c10d"


def _is_truly_meta(tensor: Tensor, index: int | None) -> bool:
    return index is None and tensor.is_meta


def _as_move(name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Args, Kwargs]:
    """The same call as `Tensor.to`, with keywords."""
    if name == "cpu":
        kwargs = dict(zip(("memory_format",), args, strict=False), device=_CPU, **kwargs)
    elif name == "cuda":
        kwargs |= zip(("device", "non_blocking", "memory_format"), args, strict=False)
        kwargs["device"] = "cuda" if kwargs.get("device") is None else kwargs["device"]
    else:
        first, *rest = args or (kwargs.pop("other", kwargs.pop("tensor", None)),)
        if isinstance(first, Tensor):
            index = labels.index_of(labels.memory_of(first))
            rest = [first.device if index is None else index, first.dtype, *rest]
        elif isinstance(first, torch.dtype):
            rest = [kwargs.pop("device", None), first, *rest]
        elif args:
            rest = [first, *rest]
        kwargs |= zip(("device", "dtype", "non_blocking", "copy"), rest, strict=False)
    return torch._C.TensorBase.to, (tensor,), kwargs


def _refuse_cpu_tensors(
    name: str, index: int | None, tensors: list[Tensor], indices: list[int | None]
) -> None:
    if torch._C._current_graph_task_id() != -1:
        return  # the gradients that C++ hands to hooks have no label
    for tensor, its_index in zip(tensors, indices, strict=True):
        if its_index is None and tensor.is_cpu and tensor.dim() and tensor.numel():
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices,"
                f" cuda:{index} and cpu! (in {name})"
            )


def _refuse_two_gpus(func: Any, name: str, indices: list[int | None]) -> None:
    if (
        name.partition(".")[0] in _SPAN_DEVICES
        or name.startswith(("_foreach_", "_amp_foreach_", "_fused_"))
        or _is_collective(func)
        or torch._C._current_graph_task_id() != -1  # a gradient may bear its source's label
    ):
        return
    first, second, *_ = dict.fromkeys(index for index in indices if index is not None)
    raise RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices,"
        f' cuda:{first} and cuda:{second}! (in {name}) A plain "cuda" means the current device of'
        " the thread, and a new thread starts on cuda:0."
    )


def _made(result: Any, inputs: list[Any]) -> list[tuple[Tensor, Any]]:
    """The tensors in it that are no views of the inputs, with their memory."""
    made = []
    for tensor in (result,) if type(result) is Tensor else labels.tensors_in((result,)):
        memory = labels.memory_of(tensor)
        if memory not in inputs and not _is_foreign(type(tensor)):  # storages compare by identity
            made.append((tensor, memory))
    return made


def _is_borrowed(memory: Any, inputs: list[Any], name: str) -> bool:
    """Whether a result shares memory with something that is to stay where it is."""
    from_numpy = name in ("as_tensor", "asarray") and not memory.resizable()
    return from_numpy or (name != "_make_wrapper_subclass" and any(memory is m for m in inputs))


def _is_foreign(kind: Any) -> bool:
    """Whether it has a `__torch_function__` of its own."""
    if kind in labels.PLAIN:
        return False
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    return function not in (
        Tensor.__torch_function__.__func__,
        torch._C._disabled_torch_function_impl,
    )


def _refuse_numpy(gpus: "Gpus", func: Any, index: int, tensor: Tensor, *_: Any, **how: Any) -> Any:
    if how.get("force"):
        return gpus.mode.call(Tensor.cpu, (tensor,), {}).numpy(force=True)
    raise TypeError(
        f"can't convert cuda:{index} device type tensor to numpy. Use Tensor.cpu() to copy the"
        " tensor to host memory first."
    )


def _repr(gpus: "Gpus", func: Any, index: int, tensor: Tensor, **options: Any) -> str:
    cuda_ops.note_host_read(gpus, "repr", tensor)
    if gpus.fake:
        with known.unseen():
            if known.is_known(tensor) and not tensor.requires_grad:
                tensor = known.values(tensor).clone()
                labels.attach(labels.memory_of(tensor), index, labels.Ledger())
    if tensor.is_meta:
        return str(func(tensor, **options)).replace("device='meta'", f"device='cuda:{index}'")
    with gpus.mode:
        return str(torch._tensor_str._str(tensor, **options))


def _format(gpus: "Gpus", func: Any, index: int, tensor: Tensor, spec: str) -> Any:
    if tensor.dim() == 0:
        return format(gpus.mode.call(Tensor.item, (tensor,), {}), spec)
    return NotImplemented if spec else _repr(gpus, Tensor.__repr__, index, tensor)


def _type(gpus: "Gpus", func: Any, index: int, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return NotImplemented
    return "torch.cuda." + func(tensor).rpartition(".")[2]


_SPECIAL: Final[dict[str, Callable[..., Any]]] = {
    "get_device": lambda gpus, func, index, tensor: index,
    "numpy": _refuse_numpy,
    "__array__": _refuse_numpy,
    "__repr__": _repr,
    "__format__": _format,
    "type": _type,
}

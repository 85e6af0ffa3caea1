"""The ways in which a tensor first gets to "cuda": factories, moves and loading.

These work where `CudaMode` does not see the call, and they put it in place.
"""

import contextlib
import functools
from typing import Any, Final

import torch
from torch import Tensor
from torch.jit import _builtins
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _device, checkpoint

from monarch.runtime.proc.pickling import TorchReducer
from monarch.sim._backend import SimProc
from monarch.sim._carriers import here
from monarch.sim._stand_ins.registry import register
from monarch.sim._torch import blanks, cuda_ops, fake, fused, known, labels
from monarch.sim._torch.cuda import gpus_of
from monarch.sim._torch.stand_ins import replace, replace_class, target

_FACTORIES: Final = """arange as_tensor asarray bartlett_window blackman_window empty empty_like
    empty_permuted empty_strided eye full full_like hamming_window hann_window kaiser_window
    linspace logspace normal ones ones_like rand rand_like randint randint_like randn randn_like
    randperm scalar_tensor sparse_coo_tensor tensor tril_indices triu_indices zeros zeros_like"""
_METHODS: Final = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"


def _is_cuda(device: object) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return device.type == "cuda" if isinstance(device, torch.device) else type(device) is int


def _uses_gpus(proc: SimProc) -> bool:
    return proc.gpus is not None and proc.gpus.in_use


def _on_gpu(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    mode = gpus_of(proc).use().mode
    if torch._C._is_torch_function_mode_enabled() and mode in _get_current_function_mode_stack():
        return original(*args, **kwargs)
    return mode.call(original, args, kwargs)


def _factory(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs and (_is_cuda(kwargs.get("device")) or kwargs.get("pin_memory")):
        return _on_gpu(proc, original, *args, **kwargs)
    return original(*args, **kwargs)


def _to(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1 and _is_cuda(args[1]):
        return _on_gpu(proc, original, *args, **kwargs)
    return _factory(proc, original, *args, **kwargs)


def _parse_to(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For `module.to(0)`."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return original(*args, **kwargs)


def _start_checkpoint(proc: SimProc, original: Any, frame: Any, *args: Any, **kwargs: Any) -> None:
    """It compares the devices of saved tensors, some of which only C++ has seen."""
    original(frame, *args, **kwargs)
    if (describe := frame.metadata_fn) is not None and _uses_gpus(proc):

        def describe_underneath(tensor: Tensor) -> Any:
            with torch._C.DisableTorchFunction():
                return describe(tensor)

        frame.metadata_fn = describe_underneath


def _enter_default_device(proc: SimProc, original: Any, context: Any) -> Any:
    if _is_cuda(context.device):
        gpus_of(proc).use()
    return original(context)


def _apply_default_device(
    proc: SimProc,
    original: Any,
    context: Any,
    func: Any,
    types: Any,
    args: Any = (),
    kwargs: Any = None,
) -> Any:
    kwargs = kwargs or {}
    is_factory = func in _device._device_constructors()
    if is_factory and _is_cuda(context.device) and kwargs.get("device") is None:
        return _on_gpu(proc, func, *args, **{**kwargs, "device": context.device})
    return original(context, func, types, args, kwargs)


def _run_script(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript's ops pass no function mode."""
    if not _uses_gpus(proc) or proc.gpus is None:
        return original(*args, **kwargs)
    had_mode = proc.gpus.remove_mode()
    try:
        return proc.gpus.mode.call(original, args, kwargs)
    finally:
        if had_mode:
            proc.gpus.push_mode()


def _make_wrapper(proc: SimProc, original: Any, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """As for a DTensor on torch 2.6. The tensor that it wraps bears the label."""
    if _is_cuda(kwargs.get("device")) and hasattr(kind, "__tensor_flatten__"):
        kwargs["device"] = gpus_of(proc).backing
    return original(kind, *args, **kwargs)


def _compile(proc: SimProc, original: Any, model: Any = None, **options: Any) -> Any:
    """There is no GPU to compile for, so the code runs as it is."""
    if not _uses_gpus(proc):
        return original(model, **options)
    if (meter := gpus_of(proc).meter) is not None:
        meter.guessed("compiled")
    return torch.compiler.disable(model)


def _generator(proc: SimProc, original: Any, device: Any = "cpu") -> Any:
    return original("cpu" if _is_cuda(device) else device)


def _run_backward(proc: SimProc, original: Any, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The mode is off while it handles `backward()`, but hooks and recomputation need it."""
    gpus = proc.gpus
    if gpus is None or not gpus.in_use:
        return original(roots, *args, **kwargs)
    with cuda_ops.backward_pass(gpus, roots, kwargs.get("accumulate_grad", False)):
        if gpus.mode in _get_current_function_mode_stack():
            # Torch went round the mode, as it does when the roots are edges and not tensors.
            with fake.reading_zeros(proc.world) if gpus.fake else contextlib.nullcontext():
                return original(roots, *args, **kwargs)
        gpus.push_mode()
        try:
            return original(roots, *args, **kwargs)
        finally:
            gpus.remove_mode()


def _record_stream(proc: SimProc, original: Any, tensor: Tensor, stream: Any) -> None:
    gpus_of(proc).order.record_stream(labels.memory_of(tensor), stream.queue)


def _resize_storage(proc: SimProc, original: Any, storage: Any, size_bytes: int) -> Any:
    """This is how FSDP frees a parameter, and later allocates it again."""
    gpus, index = proc.gpus, labels.index_of(storage)
    if gpus is None or index is None or size_bytes == storage.nbytes():
        return original(storage, size_bytes)
    result = original(storage, size_bytes)
    gpus.order.reallocate(storage, gpus.queue(index))
    if (meter := gpus.meter) is not None:
        meter.hold(storage, index)
    return result


def _attend(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Inside another of torch's functions, as for `MultiheadAttention`, it passes no mode."""
    gpus = proc.gpus
    if gpus is None or gpus.meter is None or not gpus.fake or gpus.thread().placing is None:
        return original(*args, **kwargs)
    if gpus.mode in _get_current_function_mode_stack():
        return original(*args, **kwargs)
    return fused.call(original, original.__name__, args, kwargs)


def _location_tag(proc: SimProc, original: Any, storage: Any) -> Any:
    index = labels.index_of(getattr(storage, "_untyped_storage", storage))
    return original(storage) if index is None else f"cuda:{index}"


def _reduce(proc: SimProc, original: Any, tensor: Tensor, protocol: int) -> Any:
    """A fake tensor pickles as its values or its metadata, in a form that `torch.load` accepts."""
    index = labels.index_of(labels.memory_of(tensor))
    if index is not None:
        cuda_ops.note_host_read(gpus_of(proc), "pickle", tensor)
    with torch._C.DisableTorchFunction():
        if proc.world.tensors == "fake" and (blank := blanks.reduce(tensor, protocol)):
            return blank
        if index is None or not tensor.is_meta or type(tensor) is not Tensor:
            return original(tensor, protocol)
    with known.unseen():
        if known.is_known(tensor):
            data = known.values(tensor).clone()
        else:
            data = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )
        args = (data, tensor.dtype, f"cuda:{index}", tensor.requires_grad)
    return torch._utils._rebuild_device_tensor_from_cpu_tensor, args


def _send(proc: SimProc, original: Any, reducer: TorchReducer, tensor: Tensor) -> Any:
    """A message's tensors are copied to the host out of the mode's sight."""
    if proc.gpus is not None and type(tensor) in labels.PLAIN:
        cuda_ops.note_host_read(proc.gpus, "pickle", tensor)
    return original(reducer, tensor)


def _copy_storage(proc: SimProc, original: Any, storage: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As when `dcp.async_save` stages a tensor. It passes no function mode."""
    source = getattr(args[0], "_untyped_storage", args[0]) if args else storage
    if proc.world.tensors != "fake" or all(labels.index_of(s) is None for s in (storage, source)):
        return original(storage, *args, **kwargs)
    with torch._C.DisableTorchFunction(), fake.reading_zeros(proc.world):
        return original(storage, *args, **kwargs)


def _group_by_device(
    proc: SimProc, original: Any, lists: Any, with_indices: bool = False
) -> dict[Any, Any]:
    """For `foreach` ops and optimizers. C++ groups the tensors by what they are underneath."""
    if not _uses_gpus(proc):
        return original(lists, with_indices)  # type: ignore[no-any-return]
    groups: dict[Any, Any] = {}
    for (device, dtype), (columns, places) in original(lists, True).items():
        for row, place in enumerate(places):
            index = labels.index_of(labels.memory_of(lists[0][place]))
            key = device if index is None else torch.device("cuda", index), dtype
            its_columns, its_places = groups.setdefault(key, ([[] for _ in columns], []))
            for its_column, column in zip(its_columns, columns, strict=True):
                its_column += column[row : row + 1]  # a list that was given empty stays so
            its_places += [place] * with_indices
    return groups


def _restore_fake(original: Any, device: Any) -> Any:
    """Says where `_reduce`'s tensor goes. Outside the simulation, it stays a `meta` tensor."""
    wanted, proc = original(device), here.proc
    if proc is None:
        return "meta" if _is_cuda(wanted) and not torch.cuda.is_available() else wanted
    if _is_cuda(device):
        gpus_of(proc).use()
    return wanted


def _restore_storage(original: Any, storage: Any, location: str) -> Any:
    """Outside the simulation, as in the caller of `sim_proc_mesh`, it stays on the CPU."""
    if not _is_cuda(location) or (here.proc is None and torch.cuda.is_available()):
        return original(storage, location)
    if here.proc is not None:
        gpus = gpus_of(here.proc).use()
        gpus.require_for_tensor(index := gpus.index_for(location) or 0)
        gpus.order.host_waits_for(gpus.queue(index).seen)  # the copy blocks
        if gpus.fake:
            loaded, storage = storage, torch.UntypedStorage(storage.nbytes(), device="meta")
            if loaded.device.type == "cpu" and loaded.nbytes() <= known.KEPT_BYTES_MAX:
                with known.unseen():
                    known.keep(known.as_bytes(storage), known.as_bytes(loaded))
        labels.attach(storage, index, gpus.ledger)
        if (meter := gpus.meter) is not None:
            meter.hold(storage, index)
    return storage


def _replace_builtin(owner: Any, name: str, virtual: Any) -> None:
    """TorchScript must take the stand-in for the op."""
    stand_in = replace(owner, name, virtual)
    if stand_in and (builtin := _builtins._find_builtin(getattr(owner, name))):
        _builtins._register_builtin(stand_in, builtin)


def install() -> None:
    _device._device_constructors()  # a table that must hold the originals
    owners = [(torch, _FACTORIES), (torch.fft, "fftfreq rfftfreq"), (Tensor, _METHODS)]
    for owner, names in owners:
        for name in names.split():
            _replace_builtin(owner, name, _factory)
    _replace_builtin(torch.nn.functional, "scaled_dot_product_attention", _attend)
    replace(Tensor, "to", _to)
    replace(torch._C._nn, "_parse_to", _parse_to)
    replace(checkpoint._CheckpointFrame, "__init__", _start_checkpoint)
    replace(Tensor, "cuda", _on_gpu)
    replace(Tensor, "_make_wrapper_subclass", _make_wrapper)
    replace(Tensor, "pin_memory", lambda proc, original, tensor, device=None: tensor.clone())
    replace(Tensor, "record_stream", _record_stream)
    replace(torch.UntypedStorage, "resize_", _resize_storage)
    replace(Tensor, "_reduce_ex_internal", _reduce)
    replace(TorchReducer, "reduce", _send)
    replace(torch.UntypedStorage, "copy_", _copy_storage)
    replace(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)
    replace(_device.DeviceContext, "__enter__", _enter_default_device)
    replace(_device.DeviceContext, "__torch_function__", _apply_default_device)
    replace(torch.autograd, "_engine_run_backward", _run_backward)
    replace(torch.serialization, "location_tag", _location_tag)
    replace(torch._C.ScriptFunction, "__call__", _run_script)
    replace(torch._C.ScriptMethod, "__call__", _run_script)
    replace(torch, "compile", _compile)
    replace_class(torch, "Generator", _generator)
    for module, name, restore in (
        (torch.serialization, "default_restore_location", _restore_storage),
        (torch._utils, "_get_restore_location", _restore_fake),
    ):
        if original := target(module, name):
            register(module, name, original, functools.partial(restore, original))

"""The way of one aten op: predict it, check its arguments, name its results, and issue it.

The op and the form of its arguments make a key, under which its `OpPrediction` is kept. So only the
first use of a form runs torch's meta kernel. An op runs on the mesh of its first Tensor, or else on
the active one. It never waits for data, and misuse raises before anything is sent.

Every op takes this path, so it makes as few Python calls as it can.
"""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from monarch.runtime.proc import context
from monarch.runtime.util import view_of
from monarch.tensor_engine._ops import constants, generators
from monarch.tensor_engine._ops.predictions import OpPrediction, Traits, aten, traits_of
from monarch.tensor_engine._values import misuse, wrapping
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.issuing import issue, make_handles, send
from monarch.tensor_engine._values.sites import Site
from monarch.tensor_engine._values.state import active_at, locally, state
from monarch.tensor_engine._values.wrapping import RemoteValue, wrap
from monarch.tensor_engine._wire.commands import Alias, Upload
from monarch.tensor_engine._wire.kernel import Slot
from monarch.tensor_engine._wire.layout import Predicted, dense

_PREDICTIONS_MAX: Final = 16384
_PLAIN: Final = frozenset({int, bool, str, type(None), torch.dtype, torch.device, torch.layout})
_DETACH: Final = aten.detach.default
_FROM_DATA: Final = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
# A tensor that is known to be zero has no memory, so it could be neither written nor fetched.
_IN_PLACE_OF: Final = {aten._efficientzerotensor.default: aten.zeros.default}
# These come whole in inference mode, and without data nobody could tell whether they copy.
_MOVES: Final = (aten.to.device, aten.to.dtype_layout, aten.to.other, aten.type_as.default)
# Inside `torch.compile`, its tracer. An older torch cannot say.
compiler: Final = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
_in_inference_mode = torch.is_inference_mode_enabled
_default_dtype = torch.get_default_dtype

_traits: dict[int, tuple[Traits, Any]] = {}  # by id, as an op's own hash is slow; holds the op
_predictions: dict[tuple[Any, ...], OpPrediction] = {}


class DispatchMode(TorchDispatchMode):  # type: ignore[misc]
    """Catches the ops that have no Tensor to announce them."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import the compiler

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """`torch.compile` asks this before it traces a function."""
        refuse_torch_compile()
        return False

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(op, args, kwargs or {})


MODE: Final = DispatchMode()


def refuse_torch_compile() -> None:
    """It would trace the engine itself, and could stop half way through an op."""
    if not torch._dynamo.config.disable:
        raise NotImplementedError(
            "torch.compile cannot trace Tensors on a mesh. Use monarch.compile to replay their ops"
            " without Python, or call torch.compile in a function given to monarch.remote."
        )


def dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _in_inference_mode() and op.is_view and not args[0].is_inference():
        with torch.inference_mode(False):  # a view shares its base's version counter
            return dispatch(op, args, kwargs)
    if op is _DETACH and isinstance(args[0], RemoteValue):
        return wrap(args[0]._handle)
    traits, _ = _traits.get(id(op)) or _traits.setdefault(id(op), (traits_of(op), op))
    key: list[Any] = [id(op), _default_dtype()]
    tensors: list[Any] = []
    scalars: list[Any] = []
    all_remote = _scan(args, traits, key, tensors, scalars)
    if kwargs:
        key += kwargs
        all_remote &= _scan(kwargs.values(), traits, key, tensors, scalars)
    if all_remote and tensors:
        site = tensors[0]._handle.storage.site
        if site.stream is not state.stream:
            site = site.mesh._site(state.stream)
    else:
        mesh = _mesh_for_new_tensors()
        if _stays_local(op, traits, tensors, mesh):
            return op(*args, **kwargs)
        if op in _FROM_DATA:
            return from_data(args[0], cuda=False)
        if tensors:
            misuse.check(op, tensors, None)
        assert mesh is not None
        site = mesh._site(state.stream)
    prediction = _predictions.get(tuple(key))
    if prediction is None:
        misuse.check(op, tensors, site)
        if op in _MOVES:
            with torch._C.DisableTorchFunction(), torch.no_grad():
                return op.decompose(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags and (
            state.reader is None or all(constants.is_known(it._handle) for it in tensors)
        ):
            return constants.evaluate(op, tensors, args, kwargs)
        prediction = _predict(op, traits, args, kwargs, tuple(key), tensors, scalars)
    return _issue(op, prediction, site, tensors, scalars)


def _scan(
    values: Any, traits: Traits, key: list[Any], tensors: list[Any], scalars: list[Any]
) -> bool:
    """Adds to the three lists. False if a tensor is local."""
    all_remote = True
    for value in values:
        kind = type(value)
        if kind is wrapping.tensor_class:
            tensors.append(value)
            key.append(value._handle.layout)
        elif kind in traits.slotted:
            scalars.append(value)
            key.append(kind if traits.loose else (kind, value))
        elif kind in _PLAIN:
            key += (kind, value)
        elif kind is list or kind is tuple:
            key += (list, len(value))
            all_remote &= _scan(value, traits, key, tensors, scalars)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            all_remote = False
        else:
            key.append(value if kind is torch.memory_format else kind)
    return all_remote


def _mesh_for_new_tensors() -> Any:
    mesh, node = state.mesh, torch._C._current_autograd_node()
    is_built_in = node is not None and not isinstance(node, torch.autograd.function.FunctionCtx)
    if state.placing is None and mesh is not None and is_built_in:
        # A backward pass can go from mesh to mesh, through a user's own functions.
        forward, _ = active_at(node._sequence_nr())
        if forward is not None and forward._engine is mesh._engine and not forward._includes(mesh):
            return forward
    return state.placing or mesh


def _stays_local(op: Any, traits: Traits, tensors: list[Any], mesh: object) -> bool:
    if any(isinstance(tensor, RemoteValue) for tensor in tensors):
        return False
    if mesh is None or not traits.makes_tensors or context.unpickling_var.get() is not None:
        return True
    with torch._C.DisableTorchFunction():
        return op is _DETACH or bool(tensors and all(tensor.is_meta for tensor in tensors))


def _predict(
    op: Any,
    traits: Traits,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    key: tuple[Any, ...],
    tensors: list[Any],
    scalars: list[Any],
) -> OpPrediction:
    counts = {"tensors": 0, "scalars": 0}

    def template(value: Any) -> Any:
        if type(value) in (list, tuple):
            return [template(part) for part in value]
        if isinstance(value, RemoteValue) or type(value) in traits.slotted:
            of = "tensors" if isinstance(value, RemoteValue) else "scalars"
            counts[of] += 1
            return Slot(of, counts[of] - 1)
        if type(value) not in _PLAIN and type(value) is not torch.memory_format:
            raise NotImplementedError(
                f"{op} was given a {type(value).__name__}, which cannot be sent to the workers."
                " Make it there, in a remote function."
            )
        return value

    templates = template(args), {name: template(value) for name, value in kwargs.items()}
    if len(_predictions) >= _PREDICTIONS_MAX:
        _predictions.clear()
    with locally():
        prediction = OpPrediction(_IN_PLACE_OF.get(op, op), *templates, tensors, scalars)
    if not prediction.depends_on_data:
        _predictions[key] = prediction
    return prediction


def _issue(
    op: Any, prediction: OpPrediction, site: Site, tensors: list[Any], scalars: list[Any]
) -> Any:
    kernel = prediction.kernel
    inputs, refs, is_doubtful = [], [], False
    for tensor in tensors:  # one loop, as each comprehension would cost a call
        handle = tensor._handle
        inputs.append(handle)
        refs.append(handle.ref)
        if handle.storage.site is not site or handle.storage.restricted:
            is_doubtful = True
    if is_doubtful:
        misuse.check(op, tensors, site, kernel.mutated)
    if kernel.is_random:
        generators.before_draw(site)
    if prediction.only_output is not None:
        layout, source, _ = prediction.only_output
        output = Handle(
            site, layout, state.recording, None if source < 0 else inputs[source].storage
        )
        outputs = [output]
        if prediction.foldable:
            constants.fold(kernel, scalars, inputs, outputs)
        seq = next(site.engine.numbers)
        send(site, seq, (seq, refs, [output.ref], kernel, scalars), inputs, outputs, ())
        return wrap(output)
    if prediction.is_query:
        return prediction.result
    for index, now in prediction.reshaped:
        change = _make_room if prediction.has_out else _reshape
        inputs[index] = change(tensors[index], now, inputs)
        refs[index] = inputs[index].ref
    outputs = make_handles(site, kernel.outputs, inputs)
    mutated = [inputs[index] for index in kernel.mutated]
    is_folded = prediction.foldable and constants.fold(kernel, scalars, inputs, outputs)
    if prediction.uncounted:
        torch._C._increment_version([*map(tensors.__getitem__, prediction.uncounted)])
    elif prediction.reports_status:
        *results, status = outputs or mutated
        status.storage.vouches_for = results
    elif prediction.checks_status:
        mutated = [*inputs[0].storage.vouches_for]
    if not is_folded:
        for handle in mutated:
            handle.storage.constant = False
    seq, made = next(site.engine.numbers), [handle.ref for handle in outputs]
    send(site, seq, (seq, refs, made, kernel, scalars), inputs, outputs, mutated)
    return prediction.fill(tensors, [*map(wrap, outputs)])


def _make_room(out: Any, now: Predicted, inputs: Sequence[Handle]) -> Handle:
    """Left to resize `out` itself, a kernel might choose other strides than predicted."""
    layout = now.layout
    assert layout is not None
    if 0 in out._handle.layout.strides:
        return _reshape(out, now, inputs)  # the kernel may refuse an expanded one
    dispatch(aten.resize_.default, (out, [max(layout.span - out._handle.layout.offset, 0)]), {})
    dispatch(aten.as_strided_.default, (out, layout.shape, layout.strides, layout.offset), {})
    handle: Handle = out._handle
    return handle


def _reshape(tensor: Any, now: Predicted, inputs: Sequence[Handle]) -> Handle:
    """Gives the Tensor a ref of its own for the op to change, as others may share its old one."""
    old, layout = tensor._handle, now.layout
    assert layout is not None
    (new,) = make_handles(old.storage.site, [now], inputs)
    issue(old.storage.site, Alias, [old], [new], ())
    with locally():
        memory = tensor.untyped_storage()
        with torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            set_ = aten.set_.source_Storage_storage_offset
            set_(tensor, memory, layout.offset, layout.shape, layout.strides)
    rebind(tensor, new)
    return new


def rebind(tensor: Any, handle: Handle) -> None:
    tensor._handle.generation += 1
    tensor._handle = handle


def from_data(local: Any, cuda: bool) -> Any:
    """The same data on every rank."""
    mesh = state.placing or state.mesh
    assert mesh is not None
    site = mesh._site(state.stream)
    with locally():
        local = local.detach().contiguous()
        layout = dense(local.shape, local.dtype, cuda)
        handle = Handle(site, layout, state.recording)
        data = bytes(view_of(local.data_ptr(), local.nbytes, local)) if local.nbytes else b""
        constants.remember(handle, local)
    site.engine.weigh(len(data))
    issue(site, Upload, (), [handle], (), layout, data)
    return wrap(handle)

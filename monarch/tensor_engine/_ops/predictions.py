"""What an aten op does to arguments of a given form, learnt once by running it without data."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Final, NamedTuple

import torch

from monarch.tensor_engine._ops import corrections
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._wire.kernel import Kernel, Slot, bind, flat_results
from monarch.tensor_engine._wire.layout import (
    CPU,
    CUDA_STAND_IN,
    Layout,
    Predicted,
    layout_of,
    not_dense,
)

aten: Final = torch.ops.aten

TINY_ELEMENTS_MAX: Final = 8
FLOATS: Final = frozenset({float, complex})
_NUMBERS: Final = FLOATS | {int}
_ROOMY_ELEMENTS: Final = 1 << 48  # a view may reach past its input, within a larger storage
_LOOSE_PREFIXES: Final = ("_foreach_", "_fused_", "fill", "uniform", "normal", "scalar_tensor")
_MIX_DEVICES: Final = ("copy", "index", "_index_put", "_foreach_copy", "_ctc", "_pack_", "is_")
_NOT_DENSE: Final = (
    "to_sparse",
    "_to_sparse",
    "_nested_tensor_from",
    "_nested_view",
    "quantize_per",
)
_NEEDS_DATA: Final = object()
_UNINITIALIZED: Final = ("empty", "new_empty", "resize")


class Traits(NamedTuple):
    """What holds for an op whatever its arguments."""

    slotted: frozenset[type]  # numbers of these types are not part of the kernel
    loose: bool  # and their values do not change the form of the result
    makes_tensors: bool


def traits_of(op: Any) -> Traits:
    name = op.overloadpacket.__name__
    pointwise = torch.Tag.pointwise in op.tags
    return Traits(
        _NUMBERS if pointwise else FLOATS,
        pointwise or name.startswith(_LOOSE_PREFIXES),
        any("Tensor" in str(result.type) for result in op._schema.returns),
    )


def value_unknown(what: object) -> RuntimeError:
    return RuntimeError(
        f"{what} depends on a Tensor's data, which is on the workers. Wait for it under"
        " monarch.waiting_for_values(), get a rank's copy with monarch.inspect(tensor) or"
        " fetch_shard, or run this there with monarch.remote."
    )


class OpPrediction:
    def __init__(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: Sequence[Any],
        scalars: Sequence[Any],
    ) -> None:
        """`args` and `kwargs` are templates, with a Slot for each Tensor and scalar."""
        inputs: list[Layout] = [tensor._handle.layout for tensor in tensors]
        name = op.overloadpacket.__name__
        if name.startswith(_NOT_DENSE):
            raise not_dense()
        given = _by_name(op, args, kwargs)
        mutated = _mutated(op, given)
        if not name.startswith(_MIX_DEVICES):
            _check_devices(op, inputs, mutated)
        device = kwargs.get("device")
        cuda = any(it.cuda for it in inputs) if device is None else device != CPU
        stand_ins = [_stand_in(it, roomy=op.is_view) for it in inputs]
        storages = [_storage(tensor) for tensor in stand_ins]
        result = _run_without_data(op, args, kwargs, stand_ins, scalars)
        self.depends_on_data = result is _NEEDS_DATA  # so it holds for this call only
        if self.depends_on_data:
            assert state.reader is not None
            form, shapes = state.reader.try_op(op, args, kwargs, scalars, tensors, mutated)
            for index, shape in zip(mutated, shapes, strict=True):
                stand_ins[index].resize_(shape)
            result = _map(form, partial(_stand_in_for, stand_ins))
        elif correct := (corrections.ON_GPU if cuda else corrections.ON_CPU).get(op):
            result = correct(bind(dict, (), given)(stand_ins, scalars, lambda: CPU), result)

        fresh: dict[int, int] = {}

        def predict(tensor: Any) -> Predicted:
            if (storage := _storage(tensor)) in storages:
                source = storages.index(storage)
                return Predicted(layout_of(tensor, inputs[source].cuda), source, -1)
            return Predicted(layout_of(tensor, cuda), -1, fresh.setdefault(storage, len(fresh)))

        outputs: list[Predicted] = []
        positions = []
        slots = {id(stand_ins[index]): Slot("inputs", index) for index in mutated}
        for position, leaf in enumerate(flat_results(result)):
            if isinstance(leaf, torch.Tensor) and id(leaf) not in slots:
                slots[id(leaf)] = Slot("outputs", len(outputs))
                outputs.append(predict(leaf))
                positions.append(position)
        is_plain = len(outputs) == 1 and isinstance(result, torch.Tensor)
        self.result = _map(result, lambda leaf: slots.get(id(leaf), leaf))
        default = torch.get_default_dtype()
        is_decisive = default is not torch.float32 and all(it.dtype != default for it in inputs)
        self.kernel = Kernel(
            str(op),
            args,
            kwargs,
            inputs,
            outputs,
            None if is_plain else positions,
            mutated,
            default if is_decisive else None,
        )
        # Inputs whose own shape or storage the op changes, as `t_` and `resize_` do.
        self.reshaped = [
            (index, now)
            for index in mutated
            if (now := predict(stand_ins[index])).layout is not inputs[index] or now.source != index
        ]
        self.has_out = any(it.is_out for it in op._schema.arguments)
        # For the commonest kind of op: one result, and no writes.
        self.only_output = outputs[0] if is_plain and not mutated else None
        # Autograd counts the writes to a tensor, but leaves those in a list to the op's kernel.
        listed = [value for value in given.values() if isinstance(value, list)]
        is_whole = op.overloadpacket is aten.instance_norm  # as it is in inference mode
        self.uncounted = mutated if is_whole else sorted({*_slots(listed)}.intersection(mutated))
        returns = [it.name for it in op._schema.returns]
        self.reports_status = len(returns) > 1 and returns[-1] == "info"
        self.checks_status = op is aten._linalg_check_errors.default
        self.is_query = not outputs and not mutated and result is not None
        layouts = [*inputs, *(output.layout for output in outputs)]
        self.foldable = (
            all(it and not it.cuda and it.span <= TINY_ELEMENTS_MAX for it in layouts)
            and not self.kernel.is_random
            and op.namespace == "aten"
            and not (name.startswith(_UNINITIALIZED) or self.reshaped)
        )

    def fill(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        def leaf(value: Any) -> Any:
            if type(value) is not Slot:
                return value
            return (outputs if value.of == "outputs" else inputs)[value.number]

        return _map(self.result, leaf)


def _map(result: Any, function: Callable[[Any], Any]) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_map(part, function) for part in result)
    return function(result)


def _stand_in(layout: Layout, roomy: bool) -> Any:
    size = _ROOMY_ELEMENTS if roomy else layout.span
    return layout.over(torch.empty(size, dtype=layout.dtype, device="meta")).detach()


def _stand_in_for(inputs: Sequence[Any], form: Any) -> Any:
    if isinstance(form, Layout):
        return _stand_in(form, roomy=False)
    return inputs[form.number] if isinstance(form, Slot) else form


def _storage(tensor: Any) -> int:
    address: int = tensor.untyped_storage()._cdata if tensor.layout is torch.strided else -1
    return address


def _run_without_data(
    op: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: list[Any],
    scalars: Sequence[Any],
) -> Any:
    """Gives `_NEEDS_DATA` where only the ranks can tell, if the script is willing to wait."""
    if torch.Tag.data_dependent_output in op.tags:
        return _NEEDS_DATA
    overrides = {"device": CUDA_STAND_IN, "pin_memory": False}
    kwargs = {name: overrides.get(name, value) for name, value in kwargs.items()}
    try:
        return bind(op, args, kwargs)(tensors, scalars, lambda: CUDA_STAND_IN)
    except (NotImplementedError, RuntimeError) as error:
        if isinstance(error, NotImplementedError) and _only_updates(op):
            return None
        unavailable = isinstance(error, NotImplementedError) or "meta" in str(error).lower()
        is_dynamic = torch.Tag.dynamic_output_shape in op.tags and (
            unavailable or "size" in str(error)
        )
        if state.reader is not None and (is_dynamic or unavailable):
            return _NEEDS_DATA
        if is_dynamic:
            raise value_unknown(f"The shape of {op}") from error
        if unavailable:
            error.add_note(
                f"The script cannot tell what {op} returns. Wait for the workers' answer under"
                " monarch.waiting_for_values(), or call it through monarch.remote."
            )
        raise


def _only_updates(op: Any) -> bool:
    """As a fused optimizer does. Then there is nothing to predict."""
    schema = op._schema
    return not schema.returns and not any(it.is_out for it in schema.arguments)


def _slots(value: Any) -> Iterator[int]:
    if isinstance(value, Slot) and value.of == "tensors":
        yield value.number
    elif isinstance(value, list):
        for part in value:
            yield from _slots(part)


def _by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((p.name for p in op._schema.arguments), args, strict=False)) | kwargs


def _mutated(op: Any, given: dict[str, Any]) -> list[int]:
    written = [p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]
    is_training = given.get("training") or given.get("use_input_stats")
    if is_training and "running_mean" not in written:
        written += ["running_mean", "running_var"]  # the schemas of most norms do not say so
    return [index for name in written for index in _slots(given.get(name))]


def _check_devices(op: Any, inputs: Sequence[Layout], mutated: Sequence[int]) -> None:
    on_cpu = [it for n, it in enumerate(inputs) if not it.cuda and (it.shape or n in mutated)]
    if on_cpu and any(it.cuda for it in inputs):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} got both cuda and cpu:"
            f" {', '.join(map(str, inputs))}"
        )

"""Cases from `op_db`, `module_db` and `optim_db`. Importing those changes torch's global state."""

import contextlib
import os
from functools import partial
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as ops
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import (
    _get_optim_inputs_including_global_cliquey_kwargs as optimizer_inputs,
)
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map_only

from .compare import Case, gradients, tensors_in

_SAMPLES = os.environ.get("MONARCH_TEST_SAMPLES", "1")
_OTHER_DTYPES = (torch.int64, torch.complex64, torch.bfloat16, torch.bool)
_OTHERS_SHARE = 0.25
_UNINITIALIZED = ("empty", "new_empty", "resize")
# In eager, it resizes its first argument, which every other op in place refuses to do.
_NOT_IN_PLACE = ("addbmm",)
_FOREACH = [it for name, db in vars(ops).items() if name.endswith("_op_db") for it in db]

# Every case is seeded anyway, and on the ranks too.
mock.patch.object(ops, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)).start()


def _count(share):
    return int(int(_SAMPLES) * share)


def _some(samples, share=1.0):
    """Spread evenly, since samples come in order of difficulty."""
    samples = list(enumerate(samples))
    count = len(samples) if _SAMPLES == "all" else min(_count(share), len(samples))
    return [samples[(2 * n + 1) * len(samples) // (2 * count)] for n in range(count)]


def _is_dense(tree):
    return all(it.layout is torch.strided and not it.is_nested for it in tensors_in(tree))


def _arguments(sample):
    return sample.input, sample.args, sample.kwargs


def _forward(op, first, args, kwargs):
    return op(first, *args, **kwargs)


def _inferring(op, first, args, kwargs):
    """With autograd out of the way, composite ops come to the engine whole."""
    with torch.inference_mode():
        return op(first, *args, **kwargs)


def _both_ways(op, process, first, args, kwargs):
    result = op(first, *args, **kwargs)
    return result, gradients(process(result), tensors_in((first, args, kwargs)))


def _into_out(op, first, args, kwargs, out):
    op(first, *args, **kwargs, out=out)
    return out


def _outs(op, sample):
    """One that fits and is full of a stale value, and one that must be resized."""
    with contextlib.suppress(Exception):
        result = _forward(op, *tree_map_only(torch.Tensor, torch.clone, _arguments(sample)))
        result = result if isinstance(result, torch.Tensor | list) else tuple(result)
        if _is_dense(result) and len(tensors_in(result)) == len(tree_leaves(result)):
            stale = tree_map_only(torch.Tensor, lambda it: torch.full_like(it, 3), result)
            empty = tree_map_only(torch.Tensor, lambda it: it.new_empty(0), result)
            return {"out=": stale, "resized out=": empty}
    return {}


def _op_cases(op):
    case = partial(Case, has_values=not op.name.startswith(_UNINITIALIZED))
    variant = partial(case, devices=("cpu",)) if _SAMPLES == "1" else case  # to save time
    supported = op.supported_dtypes("cpu")
    dtypes = [it for it in (torch.float32, *_OTHER_DTYPES) if it in supported]
    for dtype in dtypes if _SAMPLES == "all" or _count(_OTHERS_SHARE) else dtypes[:1]:
        is_first = dtype is dtypes[0]
        has_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = op.sample_inputs("cpu", dtype, requires_grad=has_grad)
        for number, sample in _some(samples, 1 if is_first else _OTHERS_SHARE):
            label, inputs = f"{dtype} sample {number}", _arguments(sample)
            if not _is_dense(inputs):
                continue
            yield case(label, partial(_both_ways, op.op, sample.output_process_fn_grad), inputs)
            sample.input, sample.args, sample.kwargs = inputs = tree_map_only(
                torch.Tensor, torch.Tensor.detach, inputs
            )
            yield variant(f"{label} in inference mode", partial(_inferring, op.op), inputs)
            if op.inplace_variant is not None and op.name not in _NOT_IN_PLACE:
                yield variant(f"{label} in place", partial(_forward, op.inplace_variant), inputs)
            for kind, out in _outs(op.op, sample).items() if op.supports_out else ():
                yield variant(f"{label} {kind}", partial(_into_out, op.op), (*inputs, out))
    if op.error_inputs_func is not None:
        for number, bad in _some(op.error_inputs("cpu")):
            if _is_dense(inputs := _arguments(bad.sample_input)):
                yield variant(f"bad input {number}", partial(_forward, op.op), inputs)


def _foreach_cases(op):
    samples = op.sample_inputs("cpu", torch.float32, num_input_tensors=[2], requires_grad=True)
    for number, sample in _some(samples):
        sample.kwargs.pop("disable_fastpath", None)
        inputs = _arguments(sample)
        if op.method_variant is not None:
            run = partial(_both_ways, op.method_variant, lambda it: it)
            yield Case(f"sample {number}", run, inputs)
        if op.inplace_variant is not None:
            inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, inputs)
            yield Case(f"sample {number} in place", partial(_forward, op.inplace_variant), inputs)


def _run_module(cls, training, device, constructor, forward):
    """Builds it where it runs, with the same random weights on any device."""
    args, kwargs = constructor
    module = cls(*args, **kwargs).to(device).train(training)
    result = module(*forward[0], **forward[1])
    sources = [*module.parameters(), *tensors_in(forward)]
    return result, gradients(result, sources), list(module.buffers())


def _module_cases(info):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        samples = info.module_inputs_func(info, "cpu", torch.float32, True, training)
        for number, sample in _some(it for it in samples if it.forward_input is not None):
            calls = [
                (it.args, it.kwargs) for it in (sample.constructor_input, sample.forward_input)
            ]
            run = partial(_run_module, info.module_cls, training)
            yield Case(f"sample {number}, {training=}", run, ("cpu", *calls))


def _run_optimizer(cls, kwargs, parameters, inputs):
    optimizer = cls(parameters, **kwargs, **{"max_iter": 3} if cls is torch.optim.LBFGS else {})

    def closure():
        optimizer.zero_grad()
        loss = sum((inputs @ it).sin().sum() for it in parameters)
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    return [dict(it) for it in optimizer.state.values()]


def _optimizer_cases(info):
    if info.only_supports_sparse_grads:
        return
    samples = optimizer_inputs("cpu", torch.float32, info, skip=("differentiable",))
    for number, sample in _some(samples, 4):
        parameters = [torch.randn(4, size, requires_grad=True) for size in (1, 5)]
        inputs = (sample.kwargs, parameters, torch.randn(3, 4))
        yield Case(
            f"sample {number}, {sample.desc}", partial(_run_optimizer, info.optim_cls), inputs
        )


def subjects():
    """By name, a function that gives the cases."""
    return {
        **{op.full_name: partial(_op_cases, op) for op in ops.op_db},
        **{op.name: partial(_foreach_cases, op) for op in _FOREACH},
        **{it.name: partial(_module_cases, it) for it in module_db},
        **{f"optim.{it.name}": partial(_optimizer_cases, it) for it in optim_db},
    }

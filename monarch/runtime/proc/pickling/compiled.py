"""How the results of `torch.compile` and `torch.compiler.disable` are pickled.

Such a wrapper holds the compiler's state, which cannot travel. So it goes as the callable that it
wraps and the options that it was made with, and the receiver wraps that callable again. Torch
keeps no record of the options; they are read back from the objects that it built from them.

Nothing here imports torch before the compiler has been loaded by someone else.
"""

import sys
import types
from collections.abc import Callable
from typing import Any, Final

_EVAL_FRAME: Final = "torch._dynamo.eval_frame"
_IN_PLACE: Final = "_compiled_call_impl"  # where `module.compile()` puts its wrapper
_HOMES: Final = (_EVAL_FRAME, "torch._dynamo.external_utils")
# Torch puts these functions on a wrapper, and `functools.wraps` copies them to other decorators.
_HELPERS: Final = ("get_compiler_config", "aot_compile")
_TORCHS_ATTRIBUTES: Final = ("_torchdynamo", "_is_torch", "_isolate_", "__wrapped__", *_HELPERS)

# Whether to compile or to disable, and the keywords for that.
_Recipe = tuple[bool, dict[str, Any]]


def reduce(obj: Any) -> tuple[Any, ...] | None:
    """Gives `(make, args)` or `(make, args, state)`, or None for what is no such wrapper."""
    optimized_module = getattr(sys.modules.get(_EVAL_FRAME), "OptimizedModule", None)
    if optimized_module is None:
        return None
    kind = type(obj)
    if kind is types.FunctionType:
        return _reduce_function(obj) if _is_dynamos(obj) else None
    if kind is optimized_module:
        recipe = _recipe_of_context(obj.dynamo_ctx)
        hooks = {name: value for name, value in vars(obj).items() if "_hook" in name}
        return recipe and (_wrap_module, (obj._orig_mod, recipe, hooks))
    if issubclass(kind, sys.modules["torch"].nn.Module):
        call = vars(obj).get(_IN_PLACE)  # which the module's own state leaves out
        if _is_dynamos(call) and (recipe := _recipe_of_function(call)):
            make, args, *rest = obj.__reduce_ex__(5)
            args = tuple(map(_without_wrapper, args))
            return _compile_in_place, (make, args, recipe), *rest[:1]
    return None


def _without_wrapper(arg: Any) -> Any:
    """A GraphModule is made from its attributes, and the wrapper among them leads back to it."""
    if type(arg) is not dict or _IN_PLACE not in arg:
        return arg
    return {name: value for name, value in arg.items() if name != _IN_PLACE}


def _is_dynamos(function: Any) -> bool:
    """By its globals, since `functools.wraps` has given it the name and module of another."""
    return type(function) is types.FunctionType and function.__globals__.get("__name__") in _HOMES


def _closed_over(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def _reduce_function(function: Any) -> tuple[Any, ...] | None:
    if (name := function.__code__.co_name) in _HELPERS:
        recipe = _recipe_of_context(_closed_over(function, "self"))
        return recipe and (_helper, (_closed_over(function, "fn"), recipe, name))
    original = vars(function).get("_torchdynamo_orig_callable")
    if original is None or (recipe := _recipe_of_function(function)) is None:
        return None
    if _is_dynamos(original) and original.__code__.co_name == "inner":
        original = original.__wrapped__  # torch adds a frame around builtins and its own code
    state = {k: v for k, v in vars(function).items() if not k.startswith(_TORCHS_ATTRIBUTES)}
    return _wrap, (original, recipe), state or None


def _recipe_of_function(wrapper: Any) -> _Recipe | None:
    if (context := _closed_over(wrapper, "self")) is not None:
        return _recipe_of_context(context)
    if not vars(wrapper).get("_torchdynamo_disable"):
        return None
    recursive = wrapper.__globals__["__name__"] == _EVAL_FRAME
    return _disabling(recursive, vars(wrapper).get("_torchdynamo_disable_msg"))


def _disabling(recursive: bool, reason: str | None) -> _Recipe:
    return False, {"recursive": recursive} | ({"reason": reason} if reason else {})


def _recipe_of_context(context: Any) -> _Recipe | None:
    eval_frame = sys.modules[_EVAL_FRAME]
    if isinstance(context, eval_frame.DisableContext):
        return _disabling(True, getattr(context, "msg", None))
    if not isinstance(context, eval_frame.OptimizeContext):
        return None
    layers = [context.callback]
    while (inner := _inside(layers[-1])) is not None:
        layers.append(inner)

    def setting(name: str) -> Any:
        return next(filter(None, (getattr(layer, name, None) for layer in layers)), None)

    keywords = _backend_keywords(layers.pop())
    if guard_filter := getattr(setting("hooks"), "guard_filter_fn", None):
        keywords["options"] = {**keywords.get("options", {}), "guard_filter_fn": guard_filter}
    # Only what was asked for, since an older torch lacks some of these keywords.
    optional = {
        "fullgraph": getattr(context, "fullgraph", None) or setting("_one_graph"),
        "recompile_limit": setting("_recompile_limit"),
        "isolate_recompiles": getattr(context, "_isolate_recompiles_id", -1) >= 0,
        "shapes_spec": getattr(context, "_shapes_spec", None),
    }
    keywords |= {name: value for name, value in optional.items() if value}
    return True, {**keywords, "dynamic": context._dynamic}


def _inside(layer: Any) -> Any:
    """The next layer towards the backend, which an older torch keeps under another name."""
    older = getattr(layer, "_torchdynamo_orig_callable", None)
    return getattr(layer, "_torchdynamo_orig_backend", older)


def _backend_keywords(backend: Any) -> dict[str, Any]:
    import torch
    from torch._dynamo.backends import registry

    if isinstance(backend, torch._TorchCompileInductorWrapper):
        options = dict(backend.config)  # a mode has been turned into its options
        if backend.compiler_name == "aotinductor":
            options["use_aoti"] = True
        name = {"name": backend.name} if getattr(backend, "name", None) else {}
        return {"backend": "inductor", "options": options, **name}
    if not isinstance(backend, torch._TorchCompileWrapper):
        return {"backend": backend}
    function = backend.compiler_fn
    # A name that the sender's script registered would mean nothing to the receiver.
    is_torchs = str(getattr(function, "__module__", "")).startswith("torch.")
    by_name = is_torchs and registry._COMPILER_FNS.get(backend.compiler_name) is function
    return {"backend": backend.compiler_name if by_name else function, **backend.kwargs}


def _wrap(original: Any, recipe: _Recipe) -> Any:
    import torch

    compiles, keywords = recipe
    return (torch.compile if compiles else torch.compiler.disable)(original, **keywords)


def _wrap_module(module: Any, recipe: _Recipe, hooks: dict[str, Any]) -> Any:
    wrapper = _wrap(module, recipe)
    if wrapper is not module:  # as it is where compiling is turned off
        vars(wrapper).update(hooks)
    return wrapper


def _compile_in_place(make: Callable[..., Any], args: tuple[Any, ...], recipe: _Recipe) -> Any:
    module = make(*args)
    vars(module)[_IN_PLACE] = _wrap(module._call_impl, recipe)
    return module


def _helper(original: Any, recipe: _Recipe, name: str) -> Any:
    return getattr(_wrap(original or (lambda: None), recipe), name, None)

"""What our picklers share: cloudpickle, with our own way for the script's code and for tensors."""

import enum
import functools
import importlib
import marshal
import pickle
import re
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final

import cloudpickle

from monarch.runtime.proc.pickling import compiled, wrappers
from monarch.runtime.proc.pickling.script import MAIN, Scripts
from monarch.runtime.proc.pickling.tensors import TorchReducer
from monarch.runtime.proc.pickling.wrappers import Recipe

BufferCallback = Callable[[pickle.PickleBuffer], object] | None

# Reducers by id(), for objects that pickle could not find under their own names.
displaced: dict[int, tuple[Any, ...]] = {}

_FUNCTION_TYPES: Final = wrappers.WRAPPER_TYPES | {FunctionType}


class Reducer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, scripts: Scripts, on_buffer: BufferCallback) -> None:
        super().__init__(file, 5, on_buffer)
        self._scripts = scripts
        self.torch = TorchReducer()

    def reducer_override(self, obj: Any) -> Any:
        if displaced and id(obj) in displaced:
            return displaced[id(obj)]
        kind = type(obj)
        if kind in _FUNCTION_TYPES:
            return self._reduce_function(obj)
        if issubclass(kind, type):
            return self._reduce_class(obj)
        if issubclass(kind, ModuleType) and kind is not ModuleType:
            # Such as `torch.backends.cudnn`. cloudpickle knows only plain modules.
            is_plain = (
                kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__
            )
            name = obj.__name__
            if is_plain and sys.modules.get(name) is obj:
                return importlib.import_module, (name,)
        if kind is CodeType:
            return _reduce_code(obj)
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            return self.torch.reduce(obj)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and not obj.flags.writeable:
            return obj.copy(order="K").__reduce_ex__(5)  # the receiver's copy is its own to change
        return compiled.reduce(obj) or NotImplemented

    def _reduce_class(self, cls: type) -> Any:
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) != 6:
            return reduced
        make, (*head, _, extra), (attributes, slots), _, _, fill = reduced
        attributes.pop("__slotnames__", None)  # pickle's own note, which would look like a change
        if cls.__qualname__ != cls.__name__:
            attributes.setdefault("__qualname__", cls.__qualname__)  # stock pickle looks it up so
        # With no id, cloudpickle leaves it out of its own table, which all procs here would share.
        recipe = Recipe(make, (*head, None, extra), (attributes, slots), fill)
        if issubclass(cls, enum.Enum):  # cloudpickle keeps only each member's value
            members = {member.name: _own_attributes(member) for member in cls}
            recipe = recipe._replace(state=(fill, recipe.state, members), fill=_fill_enum)
        main, top_name = self._scripts.main_names(), cls.__qualname__.partition(".")[0]
        is_named = cls.__module__ == MAIN and _look_up(main, cls.__qualname__) is cls
        annotations = attributes.get("__annotations__") if cls.__module__ == MAIN else None
        used = [*[top_name] * is_named, *_types_named_in(annotations, main)]
        return self._by_value(cls, recipe, True, main, used)

    def _reduce_function(self, function: Any) -> Any:
        names, used = self._scripts.main_names(), list[str]()
        recipe = wrappers.recipe_for(function)
        if recipe is not None and _is_importable(function):
            return NotImplemented
        if recipe is None:
            reduced = super().reducer_override(function)
            if reduced is NotImplemented:
                return reduced
            make, (code, its_globals, *rest), (attributes, slots), _, _, fill = reduced
            if function.__globals__.get("__name__") == MAIN:
                names, values, slots["__globals__"] = function.__globals__, slots["__globals__"], {}
                used = [*values, *_types_named_in(slots.get("__annotations__"), names)]
                its_globals = self._meet_script_function(function, slots, values)
            recipe = Recipe(make, (code, its_globals, *rest), (attributes, slots), fill)
        name = getattr(function, "__qualname__", "")
        is_named = function.__module__ == MAIN and names.get(name) is function
        is_definition = is_named or function in self._scripts.definitions
        return self._by_value(function, recipe, is_definition, names, [*used, *[name] * is_named])

    def _meet_script_function(
        self, function: Any, slots: dict[str, Any], used: dict[str, Any]
    ) -> object:
        """Gives what stands for its globals. `_by_value` is called for it next."""
        raise NotImplementedError

    def _by_value(
        self, obj: Any, recipe: Recipe, is_definition: bool, names: dict[str, Any], used: list[str]
    ) -> tuple[Any, ...]:
        """`used` are the globals, among `names`, that must travel with it."""
        raise NotImplementedError


def _own_attributes(member: enum.Enum) -> dict[str, Any]:
    return {name: it for name, it in vars(member).items() if not name[0] == name[-1] == "_"}


def _fill_enum(cls: Any, state: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    fill, class_state, members = state
    fill(cls, class_state)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)


def _types_named_in(annotations: object, names: dict[str, Any]) -> list[str]:
    """`typing.get_type_hints` looks up the names in an annotation that is text."""
    texts = annotations.values() if isinstance(annotations, dict) else ()
    words = re.findall(r"\w+", " ".join(text for text in texts if isinstance(text, str)))
    return [word for word in words if _can_be_in_a_type(names.get(word))]


def _can_be_in_a_type(value: object) -> bool:
    return isinstance(value, type | ModuleType) or type(value).__module__ in ("typing", "types")


def _look_up(names: dict[str, Any], qualified_name: str) -> object:
    first, *rest = qualified_name.split(".")
    return functools.reduce(lambda it, name: getattr(it, name, None), rest, names.get(first))


def _is_importable(obj: Any) -> bool:
    module = getattr(obj, "__module__", MAIN)
    if module in (MAIN, *cloudpickle.list_registry_pickle_by_value()) or module not in sys.modules:
        return False
    return _look_up(vars(sys.modules[module]), getattr(obj, "__qualname__", "")) is obj


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    """Some cloudpickles drop the file name, which tracebacks and coverage need."""
    try:
        # Version 2 is the last whose bytes do not depend on reference counts.
        return marshal.loads, (marshal.dumps(code, 2),)
    except ValueError:  # from Python 3.14 on, a constant may be a slice
        return _rebuild_code, (marshal.dumps(code.replace(co_consts=()), 2), code.co_consts)


def _rebuild_code(data: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(data).replace(co_consts=constants)

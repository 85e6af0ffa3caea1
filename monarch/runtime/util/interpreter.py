"""The command line that starts another Python on one of our modules."""

import gc
import sys


def python_command(program: str, module: str, *descriptors: int) -> list[str]:
    """Runs `module.main(*descriptors)`, finding modules where this process does.

    Imports make no garbage worth the collector's time.
    """
    code = (
        "import gc, sys; sys.path[:] = sys.argv[1:];"
        f" gc.disable(); from {module} import main; gc.enable(); main(*{descriptors})"
    )
    return [program, "-c", code, *(entry for entry in sys.path if isinstance(entry, str))]


def set_attribute(owner: object, name: str, value: object) -> None:
    """As `setattr`, but a class that is written in C is changed too, in place."""
    try:
        setattr(owner, name, value)
    except TypeError:
        import ctypes

        (namespace,) = gc.get_referents(vars(owner))
        namespace[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))

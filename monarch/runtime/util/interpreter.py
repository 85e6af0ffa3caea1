"""The command line that starts another Python on one of our modules."""

import gc
import os
import sys

from monarch.runtime.util.frames import MONARCH_FOLDER


def python_command(
    program: str, module: str, *descriptors: int, own_packages: bool = False
) -> list[str]:
    """Runs `module.main(*descriptors)`, finding modules where this process does.

    With `own_packages`, that is only after looking where `program` itself would. Imports make no
    garbage worth the collector's time.
    """
    path = [entry for entry in sys.path if isinstance(entry, str)]
    start = "sys.path[:] = sys.argv[1:]"
    if own_packages:
        version = sys.version_info[:2]
        refusal = (
            f"{program} cannot run this job's code, which is for Python {version[0]}.{version[1]}"
        )
        start = (
            f"sys.version_info[:2] == {version} or sys.exit({refusal!r});"
            " sys.path[:] = [*filter(None, sys.path), *sys.argv[1:]]"
        )
        path.append(os.path.dirname(os.path.dirname(MONARCH_FOLDER)))  # for an editable install
    code = (
        f"import gc, sys; {start};"
        f" gc.disable(); from {module} import main; gc.enable(); main(*{descriptors})"
    )
    return [program, "-c", code, *path]


def set_attribute(owner: object, name: str, value: object) -> None:
    """As `setattr`, but a class that is written in C is changed too, in place."""
    try:
        setattr(owner, name, value)
    except TypeError:
        import ctypes

        (namespace,) = gc.get_referents(vars(owner))
        namespace[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))

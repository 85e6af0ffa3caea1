"""The command line that starts another Python on one of our modules."""

import sys


def python_command(program: str, module: str, descriptor: int) -> list[str]:
    """Runs `module.main(descriptor)`, finding modules where this process does.

    Imports make no garbage worth the collector's time.
    """
    code = (
        "import gc, sys; sys.path[:] = sys.argv[1:];"
        f" gc.disable(); from {module} import main; gc.enable(); main({descriptor})"
    )
    return [program, "-c", code, *(entry for entry in sys.path if isinstance(entry, str))]

"""The command line that starts another Python on one of our modules."""

import sys


def python_command(program: str, module: str, descriptor: int) -> list[str]:
    """Runs `module.main(descriptor)`, finding modules where this process does."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main({descriptor})"
    return [program, "-c", code, *(entry for entry in sys.path if isinstance(entry, str))]

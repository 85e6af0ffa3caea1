"""`_context`, by which libraries ask whether Monarch has started without starting it."""

from typing import NoReturn

from monarch.actor import Context, context
from monarch.runtime.proc import context as runtime_context


class _CurrentContext:
    """Reads like a ContextVar. A real one would not reach threads that already run."""

    def get(self, default: Context | None = None) -> Context | None:
        return default if runtime_context.running() is None else context()

    def set(self, value: object) -> NoReturn:
        raise NotImplementedError(
            "_context can only be read. To run a thread as the current actor, start it with"
            " asyncio.to_thread or contextvars.copy_context().run"
        )

    def __reduce__(self) -> str:
        return "_context"


_context = _CurrentContext()

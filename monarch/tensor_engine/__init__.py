"""One script's torch code on a whole mesh. See docs/tensors.md; its names are in `monarch`."""

from functools import partial

from monarch import _aliases

__all__ = _aliases.names_in(__name__)
__getattr__ = partial(_aliases.look_up, __name__)

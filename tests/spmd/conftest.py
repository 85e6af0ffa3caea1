import sys

import pytest


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On tensors this small, more threads only spin."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)

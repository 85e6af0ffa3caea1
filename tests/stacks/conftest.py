"""Other people's training stacks, from requirements-stacks.txt. Only the ranks import them."""

import pytest


@pytest.fixture(autouse=True, scope="package")
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("huggingface")))
        yield

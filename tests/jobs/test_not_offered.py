"""What Meta's jobs have and ours lack says what to use instead."""

import pytest

from monarch.job import LocalJob


def test_a_mount_names_its_replacement_and_other_names_fail_as_usual():
    with pytest.raises(AttributeError, match=r"does not offer .*remote_mount.*sync_workspace"):
        LocalJob().remote_mount("code")
    with pytest.raises(AttributeError, match="'LocalJob' object has no attribute 'colour'"):
        _ = LocalJob().colour

"""examples/llama3_failures.py, with all its days and failures but fewer hosts."""

from unittest import mock

import llama3_failures as example
import pytest

from monarch.sim._network import Cut

pytestmark = pytest.mark.long


def test_every_failure_is_survived_and_the_useful_time_is_as_the_model_says():
    found, seconds = example.simulate(512, 54, 419), 54 * example.DAY_S
    assert found.failures == 419
    assert 200 < found.moved < 419 * example.HOST_LOSS_SHARE
    assert found.useful_s / seconds == pytest.approx(example.model_share(seconds / 419), abs=0.01)


def test_a_lost_host_is_checked_only_against_its_own_peers():
    def checks(hosts):
        with mock.patch.object(Cut, "stops", autospec=True, side_effect=Cut.stops) as stops:
            example.simulate(hosts, 1, 10)
        return stops.call_count

    assert 0 < checks(256) < 2 * checks(32)

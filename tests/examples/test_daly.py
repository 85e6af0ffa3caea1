"""A smaller sweep of examples/daly.py."""

from xml.etree import ElementTree

import daly
import pytest

from monarch.sim import Simulation

pytestmark = pytest.mark.long


def test_the_formula_gives_the_published_optimum():
    assert min(range(30, 500), key=daly.model_h) == 117
    assert daly.model_h(117) == pytest.approx(548, abs=0.5)


def test_without_failures_only_checkpoints_cost_time():
    total_s = Simulation().run(daly.run_job, 10 * daly.HOUR_S)
    assert total_s == pytest.approx(daly.WORK_S + 50 * daly.CHECKPOINT_S, abs=1)


# Longer intervals lose more to each failure, so they vary more and need more seeds.
@pytest.mark.parametrize(("interval_min", "seeds"), [(60, 4), (117, 10), (300, 30)])
def test_the_mean_is_within_two_percent(interval_min, seeds):
    found = daly.measure(interval_min, seeds)
    assert abs(found.deviation) < 0.02
    assert 0 < found.standard_error_h < 0.01 * found.mean_h


def test_the_plot_has_a_dot_for_each_interval_and_one_in_the_legend():
    points = [daly.Measurement(i, daly.model_h(i), 1.0) for i in daly.INTERVALS_MIN]
    svg = ElementTree.fromstring(daly.plot(points, seeds=2))
    assert len(svg.findall("{*}circle")) == len(points) + 1

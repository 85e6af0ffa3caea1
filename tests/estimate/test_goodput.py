"""The cost of failures, against the model that `examples/daly.py` checks the simulator with."""

import runpy

import pytest

from monarch.estimate._failures import goodput


def test_it_agrees_with_the_example(request):
    daly = runpy.run_path(str(request.config.rootpath / "examples" / "daly.py"))
    share, interval_s = goodput(daly["MTBF_S"], daly["CHECKPOINT_S"], daly["RESTART_S"])
    assert round(interval_s / 60) == min(range(1, 1000), key=daly["model_h"])
    assert share == pytest.approx(500 / daly["model_h"](interval_s / 60))


def test_the_extremes():
    assert goodput(100, 0, 0) == (1, 0)
    assert goodput(100, 1e6, 0) == pytest.approx((0, 100), abs=1e-6)

"""The named timers of each proc."""

import time

import pytest
import torch

from monarch import timer
from monarch.actor import proc_mesh
from monarch.sim import Simulation
from monarch.timer import ExecutionTimer


@pytest.fixture(autouse=True)
def forget_measurements():
    yield
    ExecutionTimer.reset()


def test_timers_measure_virtual_time_in_the_simulator():
    with Simulation():
        for seconds in (3, 1, 2):
            with ExecutionTimer.time():
                time.sleep(seconds)
        expected = {"count": 3, "mean_ms": 2000, "total_ms": 6000, "min_ms": 1000, "max_ms": 3000}
        assert ExecutionTimer.summary() == {"default": pytest.approx(expected)}
    assert ExecutionTimer.summary() == {}


def test_timers_nest_and_the_functions_give_float64_scalars():
    with Simulation():
        for _ in range(2):
            timer.execution_timer_start("step")
            time.sleep(1)
        for _ in range(2):
            timer.execution_timer_stop("step")
        assert ExecutionTimer.get_latest_measurement("step") == pytest.approx(2000)
        torch.testing.assert_close(
            [
                timer.get_execution_timer_average_ms("step"),
                timer.get_latest_timer_measurement("step"),
            ],
            list(torch.tensor([1500, 2000], dtype=torch.float64)),
        )


def test_a_timer_runs_on_when_the_script_becomes_a_controller(real_backend):
    ExecutionTimer.start("launch", use_cpu=True)
    proc_mesh(gpus=1)
    ExecutionTimer.stop("launch", use_cpu=True)
    assert ExecutionTimer.get_latest_measurement("launch") > 0


def test_a_block_that_raises_is_measured_and_reset_spares_running_timers():
    ExecutionTimer.start("outer")
    with pytest.raises(KeyError), ExecutionTimer.time("inner"):
        raise KeyError
    assert list(ExecutionTimer.summary()) == ["inner"]
    ExecutionTimer.reset()
    ExecutionTimer.stop("outer")
    assert list(ExecutionTimer.summary()) == ["outer"]


def test_bad_input_is_named():
    with pytest.raises(RuntimeError, match="'step' was stopped, but is not running"):
        ExecutionTimer.stop("step")
    with pytest.raises(ValueError, match="'step' has no measurement"):
        timer.get_execution_timer_average_ms("step")
    with pytest.raises(TypeError, match="must be a string, not bool"):
        ExecutionTimer.start(True)

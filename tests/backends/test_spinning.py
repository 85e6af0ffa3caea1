"""The policy of spinning before a sleep, on a clock of the test's own."""

import pytest

from monarch.backends.system.spinning import SKIPS_MAX, SPIN_S, Spinner


class Core:
    def __init__(self):
        self.now_s = 0.0
        self.turn_s = SPIN_S / 100  # how long others keep the core when it is offered
        self.spinner = Spinner(lambda: self.now_s, self.give_way)

    def give_way(self):
        self.now_s += self.turn_s

    def spent_on(self, wait_s):
        start_s = self.now_s
        self.spinner.spin_while(lambda: self.now_s < start_s + wait_s)
        return self.now_s - start_s

    def spins_in(self, waits, wait_s):
        return sum(self.spent_on(wait_s) > 0 for _ in range(waits))


@pytest.fixture
def core():
    return Core()


def test_short_waits_are_spun_through_and_a_long_one_is_left(core):
    assert core.spins_in(100, SPIN_S / 2) == 100
    assert core.spent_on(SPIN_S / 2) == pytest.approx(SPIN_S / 2, rel=0.05)
    assert core.spent_on(3600) == pytest.approx(SPIN_S, rel=0.05)


@pytest.mark.parametrize(("wait_s", "turn_s"), [(1, SPIN_S / 100), (SPIN_S / 2, 5 * SPIN_S)])
def test_long_waits_or_a_busy_core_stop_it_until_they_are_over(core, wait_s, turn_s):
    usual_turn_s, core.turn_s = core.turn_s, turn_s
    core.spins_in(2 * SKIPS_MAX, wait_s)
    assert core.spins_in(10 * SKIPS_MAX, wait_s) <= 10
    core.turn_s = usual_turn_s
    assert core.spins_in(SKIPS_MAX + 100, SPIN_S / 2) >= 100


def test_a_rare_miss_costs_little(core):
    for _ in range(10):
        core.spent_on(1)
        assert core.spins_in(100, SPIN_S / 2) == 99


def test_one_thread_spins_at_a_time_and_ctrl_c_ends_its_turn(core):
    def another_tries():
        assert core.spent_on(SPIN_S / 2) == 0
        raise KeyboardInterrupt

    checks = iter([lambda: True, another_tries])
    with pytest.raises(KeyboardInterrupt):
        core.spinner.spin_while(lambda: next(checks)())
    assert core.spent_on(SPIN_S / 2) > 0

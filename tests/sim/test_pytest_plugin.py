"""The pytest plugin, as another project meets it. Each inner run serves several tests."""

import re

import pytest
from sim_support import python, write

PRELUDE = """
    import asyncio, time
    import pytest, pytest_asyncio
    from hypothesis import given, strategies as st
    from monarch.actor import Actor, endpoint, proc_mesh, sim_proc_mesh
    from monarch.sim import Crash, current, settings

    class Counter(Actor):
        count = 0

        @endpoint
        def bump(self):
            time.sleep(1000)
            self.count += 1
            return self.count

    def counter(start=proc_mesh):
        return start().spawn("counter", Counter)
"""

PASSING = """
    @pytest.fixture
    def mesh():
        return counter()

    def test_fixture(sim):
        assert counter().bump.call_one().get() == 1
        assert current() is sim and time.monotonic() == sim.now > 1000

    async def test_fixture_async(sim):
        await asyncio.sleep(1000)
        assert sim.now == 1000

    @pytest.mark.sim
    def test_mark_sync():
        time.sleep(1000)
        assert current().now == 1000

    @pytest.mark.sim
    async def test_mark_async(sim):
        await asyncio.sleep(1000)
        assert await counter().bump.call_one() == 1 and sim.now > 2000

    @pytest.mark.sim
    @pytest.mark.asyncio
    async def test_both_marks():
        await asyncio.sleep(1000)
        assert current().now == 1000

    @pytest.mark.sim(call_time=500)
    def test_mark_options_and_other_fixtures(mesh):
        mesh.bump.call_one().get()
        assert current().now > 1500

    @pytest_asyncio.fixture
    async def async_mesh():
        mesh = counter()
        await mesh.bump.call_one()
        yield mesh
        await mesh.stop()

    @pytest.mark.sim
    async def test_mark_with_async_fixture(async_mesh):
        assert await async_mesh.bump.call_one() == 2 and current().now > 2000

    @pytest.mark.sim
    class TestClass:
        async def test_mark_on_a_class(self):
            await asyncio.sleep(1000)
            assert current().now == 1000

    @pytest.mark.sim(seeds=2)
    @settings(max_examples=3)
    @given(st.integers())
    def test_mark_hypothesis(n):
        time.sleep(1000)
        assert current().now == 1000

    @pytest.mark.sim
    @settings(max_examples=3)
    @given(st.integers())
    async def test_mark_hypothesis_async(n):
        await asyncio.sleep(1000)
        assert current().now == 1000

    @pytest.mark.parametrize("again", range(2))
    def test_ambient_per_test(again):
        assert current().now == 0
        counter(sim_proc_mesh).bump.call_one().get()

    @pytest.mark.asyncio
    async def test_ambient_async():
        assert await counter(sim_proc_mesh).bump.call_one() == 1

    @settings(max_examples=3)
    @given(st.integers())
    def test_ambient_per_example(n):
        assert current().now == 0
        counter(sim_proc_mesh).bump.call_one().get()

    @pytest.mark.asyncio
    @settings(max_examples=3)
    @given(st.integers())
    async def test_ambient_per_async_example(n):
        assert current().now == 0
        await counter(sim_proc_mesh).bump.call_one()
"""

FAILING = """
    @pytest.mark.sim(seeds=4)
    def test_seeded(sim):
        assert sim.seed != 2

    def test_ambient():
        assert current().seed == 2

    def test_unrelated():
        assert False

    def test_with_a_fault(sim):
        mesh = counter()
        sim.inject(Crash({}, at=5))
        mesh.bump.call_one().get()
"""


def run_pytest(folder, *arguments):
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers -rA --tb=short\n")
    return python("-m", "pytest", *arguments, cwd=folder, env={"COLUMNS": "200"}).stdout


def outcomes(output):
    return {name: how for how, name in re.findall(r"^([A-Z]+) \S+::(\S+)", output, re.MULTILINE)}


def report_of(name, output):
    return re.search(rf"(?s)_ {re.escape(name)} _+\n(.*?)\n(___|===)", output)[1]


@pytest.fixture(scope="module", params=["auto", "strict"])
def passing(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder / "test_it.py", PRELUDE + PASSING)
    return run_pytest(folder, f"--asyncio-mode={request.param}", "--timeout=50")


@pytest.mark.parametrize("name", re.findall(r"def (test_\w+)", PASSING))
def test_in_either_asyncio_mode(passing, name):
    results = {how for test, how in outcomes(passing).items() if test.partition("[")[0] == name}
    assert results == {"PASSED"}, passing


def test_pytest_times_tests_by_the_real_clock_and_has_no_warning(passing):
    assert float(re.search(r" in ([\d.]+)s", passing.splitlines()[-1])[1]) < 1000
    assert "warnings summary" not in passing, passing


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write(tmp_path_factory.mktemp("project") / "test_it.py", PRELUDE + FAILING).parent


@pytest.fixture(scope="module")
def failing(project):
    return run_pytest(project)


def test_a_failure_prints_its_seed_and_its_faults(failing):
    seeded = [how for name, how in sorted(outcomes(failing).items()) if "seeded" in name]
    assert seeded == ["PASSED", "PASSED", "FAILED", "PASSED"]
    assert "test_it.py::test_seeded --sim-seed 2" in report_of("test_seeded[seed2]", failing)
    assert "--sim-seed 0" in report_of("test_ambient", failing)
    assert "at 5.000000 s: Crash(" in report_of("test_with_a_fault", failing)
    assert "seed" not in report_of("test_unrelated", failing)


def test_sim_seed_replays_it(project):
    output = run_pytest(project, "--sim-seed", "2", "-k", "seeded or ambient")
    assert outcomes(output) == {"test_seeded": "FAILED", "test_ambient": "PASSED"}


def test_a_bad_mark_says_how_to_write_it(tmp_path):
    write(tmp_path / "test_it.py", "import pytest\n@pytest.mark.sim(3)\ndef test_it(): pass")
    assert "write @pytest.mark.sim(seeds=N)" in run_pytest(tmp_path)


def test_other_projects_do_not_import_the_simulator(tmp_path):
    source = """
        import sys

        def test_imports():
            assert "monarch._pytest_plugin" in sys.modules
            assert not {"monarch.sim", "monarch.actor", "monarch.runtime", "torch"} & {*sys.modules}
    """
    write(tmp_path / "test_it.py", source)
    output = run_pytest(tmp_path)
    assert outcomes(output) == {"test_imports": "PASSED"}, output

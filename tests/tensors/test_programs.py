"""The example and the benchmark."""

import runpy
from pathlib import Path

import pytest
import tensor_parallel


@pytest.mark.parametrize("tp", [2, 4])
def test_the_example_matches_one_process(idle_mesh, tp):
    mesh = idle_mesh.flatten("all").split(all=("dp", "tp"), tp=tp)
    expected = tensor_parallel.train_alone(5)
    assert expected[-1] < expected[0]
    assert tensor_parallel.train_on(mesh, 5) == pytest.approx(expected, rel=1e-4)


def test_the_example_runs_as_a_script_on_simulated_gpus(simulation, capsys):
    runpy.run_path(tensor_parallel.__file__, run_name="example")["main"](steps=2)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(rows) == 2
    for _, sharded, alone in rows:
        assert float(sharded) == pytest.approx(float(alone), rel=1e-4)


def test_a_fake_transformer_too_large_for_memory_takes_a_step():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "fake_7b.py"))
    size = benchmark["Size"](layers=1, width=1 << 17, hidden=1 << 19, hosts=2, gpus=2)
    result = benchmark["training_step"](size)
    assert result.parameters > 250e9
    assert result.virtual_s > 1  # its gradients take that long to average

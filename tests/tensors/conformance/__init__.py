"""Torch's own samples of its ops, modules and optimizers, on a mesh and in eager torch.

    PYTHONPATH=tests python -m tensors.conformance [name ...]

It takes one sample of each, on "cpu", and forward and backward on a simulated "cuda" too.
MONARCH_TEST_SAMPLES asks for more, or is "all". From 2 on, every variant runs on both devices, and
from 4 on, ops get other dtypes than float32 too.
"""

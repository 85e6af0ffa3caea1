"""Backward passes that run a step at a time, so that other work can overlap the rest."""

from monarch.gradient._function import grad_function
from monarch.gradient._generator import GradientGenerator
from monarch.gradient._graph import gradient_execution_order
from monarch.gradient._on_meshes import GradGenerator, grad_generator

__all__ = [
    "GradGenerator",
    "GradientGenerator",
    "grad_function",
    "grad_generator",
    "gradient_execution_order",
]

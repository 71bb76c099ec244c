"""Unnormalised densities to train on and to reweight to."""

from flows.core.target import Target, register
from flows.molecules.target import molecule
from flows.targets.analytic import circle, funnel, many_well, mixture, mixture_40, rotation
from flows.targets.cluster import double_well_cluster, lennard_jones_cluster
from flows.targets.particles import lennard_jones, ternary_liquid
from flows.targets.tetrahedron import tetrahedron

__all__ = [
    "Target",
    "circle",
    "double_well_cluster",
    "funnel",
    "lennard_jones",
    "lennard_jones_cluster",
    "many_well",
    "mixture",
    "mixture_40",
    "molecule",
    "register",
    "rotation",
    "ternary_liquid",
    "tetrahedron",
]

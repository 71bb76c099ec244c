"""Molecules under a force field: their reference simulations and their trajectory files.

These need the extra `molecules`. `flows.targets.molecule` makes the target that they take.
"""

from flows.molecules.simulation import simulate
from flows.molecules.target import Molecule
from flows.molecules.trajectories import read_trajectory, write_trajectory

__all__ = ["Molecule", "read_trajectory", "simulate", "write_trajectory"]

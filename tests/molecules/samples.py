"""Small molecules for the tests, and what is known of them."""

import functools

import numpy as np
import scipy

import flows
from flows.molecules.force_field import BOLTZMANN

WATER = """HETATM    1  O   HOH A   1       0.000   0.000   0.000  1.00  0.00           O
HETATM    2  H1  HOH A   1       0.957   0.000   0.000  1.00  0.00           H
HETATM    3  H2  HOH A   1      -0.240   0.927   0.000  1.00  0.00           H
"""
# TIP3P's flexible water has these harmonic terms, in nm, radians and kJ/mol.
BOND, BOND_STIFFNESS, ANGLE, ANGLE_STIFFNESS = 0.09572, 462750.4, 1.82421813418, 836.8
TINY = {"layers": 2, "bins": 2, "hidden": (4,), "stiff_layers": 1, "stiff_hidden": (8,)}


def water(temperature):
    return flows.targets.molecule(WATER, ("tip3p.xml",), temperature)


def water_log_z(temperature):
    kt = BOLTZMANN * temperature
    r, angle = np.linspace(0, 0.3, 30_001), np.linspace(0, np.pi, 30_001)
    bond = np.trapezoid(r**2 * np.exp(-BOND_STIFFNESS * (r - BOND) ** 2 / (2 * kt)), r)
    bend = np.sin(angle) * np.exp(-ANGLE_STIFFNESS * (angle - ANGLE) ** 2 / (2 * kt))
    return np.log(8 * np.pi**2 * bond**2 * np.trapezoid(bend, angle))


def water_frames(temperature, n=2000):
    """Nearly exact frames, far from the origin and all in one plane."""
    rng, kt = np.random.default_rng(0), BOLTZMANN * temperature
    first, second = rng.normal(BOND, np.sqrt(kt / BOND_STIFFNESS), (2, n))
    angle, x = rng.normal(ANGLE, np.sqrt(kt / ANGLE_STIFFNESS), n), np.zeros((n, 3, 3))
    x[:, 1, 0], x[:, 2, 0], x[:, 2, 1] = first, second * np.cos(angle), second * np.sin(angle)
    return x + 7


@functools.cache
def alanine():
    return flows.targets.molecule("alanine_dipeptide")


def shaken(n, deviation=0.002):
    """The dipeptide's structure with some noise, in random orientations."""
    rng, positions = np.random.default_rng(0), alanine().structure.positions
    turns = scipy.spatial.transform.Rotation.from_quat(rng.normal(size=(n, 4))).as_matrix()
    return np.float32(rng.normal(positions, deviation, (n, *positions.shape)) @ turns)

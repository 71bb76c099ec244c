"""A molecule's positions as bonds, angles and torsions."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from flows.core.bijector import Bijector, Mapped, sum_per_example
from flows.core.context import Cond, Ctx
from flows.errors import InputError
from flows.molecules.geometry import Numbers, Vectors, bond_angle, dihedral, dot, length, unit
from flows.molecules.z_matrix import z_matrix

Positions = Float[Array, "n atoms 3"]
Rows = Float[Array, "n values"]


class InternalCoordinates(Bijector):
    """Maps the positions of N atoms to a row of 3N values, and back.

    The row has N - 1 bond lengths, N - 2 angles, N - 3 torsions, the centroid, and three values
    of the orientation: the first bond's azimuth, the cosine of its polar angle, and the turn about
    it. Those three are uniform if the orientation is. Angles are in radians. `z_matrix.rows` lists
    the atoms of each bond, angle and torsion.

    Args:
        bonds: the pairs of bonded atoms, which must connect them all.
        reference: positions at which each torsion is in the middle of its period. Without them,
            torsions run from -π to π.
    """

    def __init__(self, bonds: Sequence[Sequence[int]], reference: ArrayLike | None = None):
        self.z_matrix = z_matrix(bonds)
        self.atoms = len(self.z_matrix.rows)
        middles = np.zeros(self.atoms - 3)
        if reference is not None:
            middles = _torsions_on_host(np.asarray(reference, np.float64), self._rows_from(3))
        self.middles = tuple(middles.tolist())

    @property
    def ranges(self) -> tuple[list[float], list[float]]:
        """The lowest and the highest of each value in a row."""
        ends = [(0.0, math.inf)] * (self.atoms - 1) + [(0.0, math.pi)] * (self.atoms - 2)
        ends += [(middle - math.pi, middle + math.pi) for middle in self.middles]
        ends += [(-math.inf, math.inf)] * 3 + [(-math.pi, math.pi), (-1, 1), (-math.pi, math.pi)]
        return [low for low, _ in ends], [high for _, high in ends]

    def inverse_and_log_det(self, x: Positions, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        if x.shape[1:] != (self.atoms, 3):
            raise InputError(f"This layer takes shape (n, {self.atoms}, 3), not {x.shape}.")
        first, second = (x[:, atoms] for atoms in self._rows_from(1).T)
        bonds = length(first - second)
        angles = bond_angle(*(x[:, atoms] for atoms in self._rows_from(2).T))
        torsions = dihedral(*(x[:, atoms] for atoms in self._rows_from(3).T))
        lowest = np.array(self.middles, x.dtype) - math.pi
        torsions = lowest + (torsions - lowest) % (2 * math.pi)
        orientation = _orientation(first[:, 0] - second[:, 0], first[:, 1] - second[:, 1])
        row = jnp.concatenate([bonds, angles, torsions, x.mean(1), orientation], 1)
        return row, -_log_volume(bonds, angles)

    def forward_and_log_det(self, z: Rows, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        count, rows = self.atoms, self.z_matrix.rows
        if z.shape[1:] != (3 * count,):
            raise InputError(f"This layer gives rows of {3 * count} values, not shape {z.shape}.")
        sizes = np.cumsum([count - 1, count - 2, count - 3, 3])
        bonds, angles, torsions, centroid, orientation = jnp.split(z, sizes, 1)
        along, across = _axes(orientation)
        third = jnp.cos(angles[:, :1]) * along + jnp.sin(angles[:, :1]) * across
        x = jnp.stack([0 * along, bonds[:, :1] * along, bonds[:, 1:2] * third], 1)
        # An atom's place is its row's number, and the atoms of one generation are placed at once.
        place_of = np.argsort([row[0] for row in rows])
        needs = place_of[self._rows_from(3)[:, 1:]]
        x = jnp.pad(x, [(0, 0), (0, count - 3), (0, 0)])
        for group in _generations(needs):
            values = bonds[:, group + 2], angles[:, group + 1], torsions[:, group]
            bonded, bent, twisted = (x[:, places] for places in needs[group].T)
            x = x.at[:, group + 3].set(_place(bonded, bent, twisted, *values))
        x = x - x.mean(1, keepdims=True) + centroid[:, None]
        return x[:, place_of], _log_volume(bonds, angles)

    def _rows_from(self, start: int) -> np.ndarray:
        """The first `start` + 1 atoms of each row that has so many."""
        rows = [row[: start + 1] for row in self.z_matrix.rows[start:]]
        return np.array(rows, int).reshape(-1, start + 1)


def _log_volume(bonds: Rows, angles: Float[Array, "n angles"]) -> Float[Array, " n"]:
    """Each atom has spherical coordinates, and moving the origin to the centroid is a shear."""
    return 2 * sum_per_example(jnp.log(bonds)) + sum_per_example(jnp.log(jnp.sin(angles)))


def _place(
    bonded: Vectors,
    bent: Vectors,
    twisted: Vectors,
    bond: Numbers,
    angle: Numbers,
    torsion: Numbers,
) -> Vectors:
    """The atom with this bond to the first atom, angle with the second, and torsion with all."""
    axis = unit(bonded - bent)
    normal = unit(jnp.cross(bent - twisted, axis))
    bond, angle, torsion = bond[..., None], angle[..., None], torsion[..., None]
    sideways = jnp.cos(torsion) * jnp.cross(normal, axis) + jnp.sin(torsion) * normal
    return bonded + bond * (jnp.sin(angle) * sideways - jnp.cos(angle) * axis)


def _generations(needs: np.ndarray) -> list[np.ndarray]:
    """The torsions in groups, each of which needs only the atoms of earlier groups."""
    depths = [0, 0, 0]
    for places in needs:
        depths.append(1 + max(depths[place] for place in places))
    return [np.flatnonzero(np.array(depths[3:]) == depth) for depth in range(1, max(depths) + 1)]


def _orientation(first_bond: Vectors, second_bond: Vectors) -> Vectors:
    along = unit(first_bond)
    # At a pole any azimuth serves, but the derivative of arctan2 would be NaN.
    at_pole = (along[:, 0] == 0) & (along[:, 1] == 0)
    azimuth = jnp.arctan2(along[:, 1], jnp.where(at_pole, 1, along[:, 0]))
    east = jnp.stack([-jnp.sin(azimuth), jnp.cos(azimuth), 0 * azimuth], 1)
    turn = jnp.arctan2(dot(second_bond, jnp.cross(along, east)), dot(second_bond, east))
    return jnp.stack([azimuth, along[:, 2], turn], 1)


def _axes(orientation: Vectors) -> tuple[Vectors, Vectors]:
    """The first bond's direction, and the one across it towards the third atom."""
    azimuth, height, turn = orientation.T
    radius = jnp.sqrt(jnp.maximum((1 - height) * (1 + height), jnp.finfo(height.dtype).tiny))
    along = jnp.stack([radius * jnp.cos(azimuth), radius * jnp.sin(azimuth), height], 1)
    east = jnp.stack([-jnp.sin(azimuth), jnp.cos(azimuth), 0 * azimuth], 1)
    return along, jnp.cos(turn)[:, None] * east + jnp.sin(turn)[:, None] * jnp.cross(along, east)


def _torsions_on_host(x: Float[np.ndarray, "atoms 3"], rows: np.ndarray) -> np.ndarray:
    # A builder may be traced for its shapes alone, and these values must stay numbers.
    with jax.ensure_compile_time_eval():
        return np.asarray(dihedral(*(jnp.asarray(x[atoms], jnp.float32) for atoms in rows.T)))

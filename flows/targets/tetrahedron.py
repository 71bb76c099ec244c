"""A rigid tetrahedral molecule in an external field."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, Key
from scipy.spatial.transform import Rotation

from flows.core import spaces
from flows.core.target import Target, register
from flows.errors import InputError
from flows.molecules.geometry import rotated

CORNERS = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / math.sqrt(3)
# The quadrature has this many points along each Euler angle, which resolves any allowed field.
GRID, MAX_STRENGTH = 96, 20.0


@register
def tetrahedron(strength: float = 5.0, centre: tuple[float, ...] = (0.09, -0.073, 0.0)) -> Target:
    """Methane that turns about its carbon, in the field `strength` sum_d (x_d - centre_d)^4.

    The field acts on each hydrogen, and is in kT for bonds of length 1 (after arXiv:2301.11355). A
    point is a quaternion, of shape (1, 4). The defaults give 24 modes. log Z comes from
    quadrature, and is relative to the uniform distribution of rotations.

    >>> flows.targets.tetrahedron().shape
    (1, 4)
    """
    if not 0 < strength <= MAX_STRENGTH or len(centre) != 3 or not math.hypot(*centre) <= 1:
        raise InputError(
            f"strength must be above 0 and at most {MAX_STRENGTH:g}, and centre three numbers "
            f"within a bond's length of the origin; not {strength} and {centre}."
        )

    def on_host(turns: Rotation) -> np.ndarray:
        hydrogens = turns.as_matrix() @ CORNERS.T
        return strength * np.square(np.square(hydrogens - np.array(centre)[:, None])).sum((-2, -1))

    def energy(x: Float[Array, "1 4"]) -> Float[Array, ""]:
        hydrogens = rotated(x[0] / jnp.linalg.norm(x[0]), jnp.asarray(CORNERS, x.dtype))
        return strength * ((hydrogens - jnp.array(centre, x.dtype)) ** 4).sum()

    grid, weights = _quadrature()
    energies = on_host(grid)

    def sample(key: Key[Array, ""], n: int) -> np.ndarray:
        """Rejection from uniform rotations."""
        start = grid[int(energies.argmin())].as_rotvec()
        lowest = scipy.optimize.minimize(lambda v: on_host(Rotation.from_rotvec(v)), start).fun
        rng, kept = np.random.default_rng(np.asarray(jax.random.key_data(key))), np.zeros((0, 4))
        while len(kept) < n:
            turns = Rotation.from_quat(rng.normal(size=(2**16, 4)))
            is_kept = on_host(turns) - lowest < rng.exponential(size=len(turns))
            kept = np.concatenate([kept, np.roll(turns.as_quat(), 1, axis=1)[is_kept]])
        return kept[:n, None].astype(np.float32)

    log_z = float(scipy.special.logsumexp(-energies, b=weights))
    observables = {"energy": energy}
    return Target(lambda x: -energy(x), (1, 4), log_z, sample, observables, spaces.RIGID_BODIES)


def _quadrature() -> tuple[Rotation, Float[np.ndarray, " points"]]:
    """Rotations and weights for the mean of a function that has the molecule's symmetry."""
    cosines, weights = np.polynomial.legendre.leggauss(GRID // 2)
    turn = 2 * math.pi * np.arange(GRID) / GRID
    # Half a turn about its own z axis leaves the molecule as it is.
    angles = np.meshgrid(turn, np.arccos(cosines), turn[: GRID // 2], indexing="ij")
    every = np.broadcast_to(weights[:, None], angles[0].shape).ravel()
    return Rotation.from_euler("ZYZ", np.reshape(angles, (3, -1)).T), every / every.sum()

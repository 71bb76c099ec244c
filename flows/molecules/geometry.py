"""Lengths, angles and rotations of atoms' positions."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

Vectors = Float[Array, "... 3"]
Numbers = Float[Array, "..."]


def dot(a: Vectors, b: Vectors) -> Numbers:
    return (a * b).sum(-1)


def length(a: Vectors) -> Numbers:
    return jnp.sqrt(dot(a, a))


def unit(a: Vectors) -> Vectors:
    return a / length(a)[..., None]


def bond_angle(a: Vectors, b: Vectors, c: Vectors) -> Numbers:
    """The angle at `b`, from 0 to π."""
    return jnp.arctan2(length(jnp.cross(a - b, c - b)), dot(a - b, c - b))


def dihedral(a: Vectors, b: Vectors, c: Vectors, d: Vectors) -> Numbers:
    """The torsion about the bond from `b` to `c`, from -π to π, with IUPAC's sign."""
    axis = c - b
    first, second = jnp.cross(b - a, axis), jnp.cross(axis, d - c)
    return jnp.arctan2(dot(jnp.cross(first, second), unit(axis)), dot(first, second))


def signed_volume(a: Vectors, b: Vectors, c: Vectors, d: Vectors) -> Numbers:
    """Six times the volume of a tetrahedron. Its mirror image has the other sign."""
    return dot(jnp.cross(b - a, c - a), d - a)


def rotated(quaternion: Float[Array, "4"], x: Vectors) -> Vectors:
    """`x` turned by a unit quaternion (w, x, y, z)."""
    twice = 2 * jnp.cross(quaternion[1:], x)
    return x + quaternion[0] * twice + jnp.cross(quaternion[1:], twice)


def posed_at_random(
    key: Key[Array, ""], x: Float[Array, "atoms 3"], centroid_std: float
) -> Float[Array, "atoms 3"]:
    """`x` in a uniformly random orientation, with a normal centroid."""
    turn, shift = jax.random.split(key)
    quaternion = jax.random.normal(turn, (4,), x.dtype)
    turned = rotated(quaternion / jnp.linalg.norm(quaternion), x - x.mean(0))
    return turned + centroid_std * jax.random.normal(shift, (3,), x.dtype)

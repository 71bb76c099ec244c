"""Clusters of identical particles in open space, and Monte Carlo samples of them."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from flows.core import spaces
from flows.core.context import example_keys
from flows.core.pairs import pair_incidence
from flows.core.target import Target, register
from flows.errors import check_positive
from flows.targets.particles import ByMonteCarlo, check_settled

Positions = Float[Array, "count dimensions"]
# This many chains advance together, so that their positions stay in a core's cache.
_CHAINS = 256


@dataclasses.dataclass(frozen=True)
class _Cluster:
    """Particles with an energy for each squared distance, and `trap` |x - centroid|^2 / 2.

    Attributes:
        spacing: about the distance between neighbours.
        reach: the deviation of a small Monte Carlo move.
    """

    shape: tuple[int, int]
    of_squares: Callable[[Array], Array]
    trap: float
    spacing: float
    reach: float

    def pair_energy(self, x: Positions) -> Float[Array, ""]:
        apart = jnp.matmul(x.T, pair_incidence(len(x)), precision=jax.lax.Precision.HIGHEST)
        return self.of_squares(jnp.asarray(sum(along**2 for along in apart))).sum()

    def log_density(self, x: Positions) -> Float[Array, ""]:
        # A normalised density holds the centroid, so log Z is that of the centred cluster.
        (count, dimensions), centroid = self.shape, x.mean(0)
        held = count * (centroid**2).sum() + dimensions * math.log(2 * math.pi)
        return -self.pair_energy(x) - (self.trap * ((x - centroid) ** 2).sum() + held) / 2

    def monte_carlo(
        self, key: Key[Array, ""], n: int, sweeps: int
    ) -> Float[Array, "n count dimensions"]:
        """The ends of `n` independent Metropolis chains."""
        groups = example_keys(key, np.arange(-(-n // _CHAINS)))
        x, drift = self._chains(groups, sweeps)
        check_settled(drift.ravel(), 1.0, sweeps)
        return x.reshape(-1, *self.shape)[:n]

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def _chains(self, keys: Key[Array, " groups"], sweeps: int) -> tuple[Array, Array]:
        return jax.lax.map(functools.partial(self._group, sweeps=sweeps), keys)

    def _group(self, key: Key[Array, ""], sweeps: int) -> tuple[Array, Array]:
        """The ends of some chains, and the change of their energies over the second half."""
        (count, dimensions), (start, moves, shift) = self.shape, jax.random.split(key, 3)

        def energy_of(x: Array, index: Array, place: Array) -> Float[Array, " chains"]:
            squares = jnp.asarray(sum((x[:, k] - place[k]) ** 2 for k in range(dimensions)))
            # The trap is a sum over pairs too.
            pairs = self.of_squares(squares) + self.trap * squares / (2 * count)
            return jnp.where((jnp.arange(count) == index)[:, None], 0, pairs).sum(0)

        def move(x: Array, draws: tuple[Array, Array, Array]) -> tuple[Array, None]:
            index, step, allowed = draws
            change = energy_of(x, index, x[index] + step) - energy_of(x, index, x[index])
            return x.at[index].add(jnp.where(change < allowed, step, 0)), None

        def sweep(x: Array, key: Key[Array, ""]) -> tuple[Array, None]:
            sizes, steps, tests = jax.random.split(key, 3)
            # A jump carries a particle over barriers, to another side of the cluster.
            is_jump = jax.random.bernoulli(sizes, 0.2, (count, 1, 1))
            step = jnp.where(is_jump, self.spacing, self.reach) * jax.random.normal(steps, x.shape)
            allowed = jax.random.exponential(tests, (count, _CHAINS))
            return jax.lax.scan(move, x, (jnp.arange(count), step, allowed))

        def half(x: Array, key: Key[Array, ""]) -> tuple[Array, Array]:
            x = jax.lax.scan(sweep, x, jax.random.split(key, -(-sweeps // 2)))[0]
            return x, jax.vmap(self.pair_energy, 2)(x)

        x = self.spacing * jax.random.normal(start, (*self.shape, _CHAINS))
        x, energies = jax.lax.scan(half, x, jax.random.split(moves))
        centroid = jax.random.normal(shift, x.shape[1:]) / math.sqrt(count)
        return jnp.moveaxis(x - x.mean(0) + centroid, 2, 0), energies[1] - energies[0]

    def target(self, sweeps: int) -> Target:
        check_positive(pairs=self.shape[0] - 1, dimensions=self.shape[1], sweeps=sweeps)
        sample = functools.partial(self.monte_carlo, sweeps=sweeps)
        energy = {"energy": self.pair_energy}
        return ByMonteCarlo(self.log_density, self.shape, None, sample, energy, spaces.REAL)


@register
def lennard_jones_cluster(count: int = 13, depth: float = 1.0, sweeps: int = 2000) -> Target:
    """Particles with the pair energy `depth` (r^-12 - 2 r^-6), in the trap |x|^2 / 2.

    A point has shape (count, 3). This is the energy of the package bgflow, whose trap follows the
    centre of mass. Here the centre is confined as well, by a normalised density, so log Z is that
    of the centred cluster. A `depth` of 2 matches codes that count each pair twice, and the
    published samples of LJ13. Monte Carlo samples take `sweeps` sweeps each.

    >>> target = flows.targets.lennard_jones_cluster(count=13)
    >>> target.shape
    (13, 3)
    """
    check_positive(depth=depth)

    def of_squares(squares: Array) -> Array:
        sixth = squares**-3
        return depth * sixth * (sixth - 2)

    return _Cluster((count, 3), of_squares, trap=1.0, spacing=0.8, reach=0.12).target(sweeps)


@register
def double_well_cluster(count: int = 4, dimensions: int = 2, sweeps: int = 2000) -> Target:
    """Particles with the pair energy 0.9 (r - 4)^4 - 4 (r - 4)^2. The defaults are DW4.

    The centroid and `sweeps` are as in `lennard_jones_cluster`. Köhler et al. 2020,
    arXiv:2006.02425.

    >>> flows.targets.double_well_cluster().shape
    (4, 2)
    """

    def of_squares(squares: Array) -> Array:
        beyond = (jnp.sqrt(squares) - 4) ** 2
        return beyond * (0.9 * beyond - 4)

    return _Cluster((count, dimensions), of_squares, trap=0.0, spacing=3.0, reach=0.3).target(
        sweeps
    )

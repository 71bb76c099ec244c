"""Particles with pair potentials in a periodic box, and Monte Carlo samples of them."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from flows.aliases import Keywords
from flows.core import spaces
from flows.core.context import example_keys
from flows.core.target import Target, register
from flows.errors import InputError, check_positive

Positions = Float[Array, "particles dimensions"]
Table = tuple[tuple[float, ...], ...]

# This distance is in units of a pair's sigma.
CUTOFF = 2.5
# This many chains advance together, so that their pair distances stay in a core's cache.
_CHAINS = 64


def displacements(x: Array, y: Array, box: float) -> Array:
    """x - y, to the nearest periodic image."""
    return (x - y) - box * jnp.round((x - y) / box)


def check_settled(drift: Float[Array, " n"], temperature: float, sweeps: int) -> None:
    """Raises an error if the energies of 30 or more chains moved over their second half."""
    if len(drift) >= 30 and not abs(drift.mean()) <= 4 * drift.std() / math.sqrt(len(drift)):
        raise InputError(
            f"Monte Carlo at temperature {temperature:g} has not settled: over the second half "
            f"of its {sweeps} sweeps the mean energy moved by {drift.mean():.3g}. "
            "Raise the target's sweeps."
        )


@dataclasses.dataclass(frozen=True)
class Particles:
    """The pair energy 4 e [(s/r)^12 - (s/r)^6 + c0 + c2 (r/s)^2 + c4 (r/s)^4], below r = 2.5 s.

    Attributes:
        counts: the number of particles of each species, which stand in that order.
        epsilon, sigma: e and s for each pair of species.
        smoothing: (c0, c2, c4).
    """

    counts: tuple[int, ...]
    dimensions: int
    box: float
    epsilon: Table
    sigma: Table
    smoothing: tuple[float, float, float]

    def __post_init__(self) -> None:
        if len(self.counts) != len(self.sigma) or min(self.counts) < 0 or sum(self.counts) < 2:
            raise InputError(
                f"Give a count for each of the {len(self.sigma)} species, and two or more "
                f"particles in all, not {self.counts}."
            )
        if self.box < (shortest := 2 * CUTOFF * np.max(self.sigma)):
            raise InputError(
                f"The box has side {self.box:.3g}, but the potential's range needs {shortest:g}. "
                "Use more particles, or a lower density."
            )

    @property
    def species(self) -> Int[np.ndarray, " particles"]:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def energy(self, x: Positions) -> Float[Array, ""]:
        return jax.vmap(functools.partial(self._energy_of, x))(jnp.arange(len(x)), x).sum() / 2

    def monte_carlo(
        self, key: Key[Array, ""], n: int, temperature: float, sweeps: int
    ) -> Float[Array, "n particles dimensions"]:
        """The ends of `n` independent Metropolis chains, which start from a shuffled lattice.

        A sweep tries to move each particle once. One move in ten is a jump to anywhere for a
        single species, and for several a swap of two particles. Chains whose mean energy still
        drifts in their second half are refused; 30 or more are needed to tell.
        """
        x, drift = self._chains(example_keys(key, np.arange(n)), temperature, sweeps)
        check_settled(drift, temperature, sweeps)
        return x

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def _chains(
        self, keys: Key[Array, " n"], temperature: float, sweeps: int
    ) -> tuple[Array, Array]:
        chain = functools.partial(self._chain, temperature=temperature, sweeps=sweeps)
        return jax.lax.map(chain, keys, batch_size=_CHAINS)

    def _energy_of(self, x: Positions, index: Array, place: Array) -> Float[Array, ""]:
        """The energy between all other particles and particle `index`, if it were at `place`."""
        epsilon, sigma = (
            jnp.asarray(np.array(table)[self.species][:, self.species], x.dtype)[index]
            for table in (self.epsilon, self.sigma)
        )
        others = jnp.arange(len(x)) != index
        squares = sum(displacements(x[:, k], place[k], self.box) ** 2 for k in range(len(place)))
        square = jnp.where(others, squares / sigma**2, CUTOFF**2)
        sixth, (c0, c2, c4) = square**-3, self.smoothing
        pair = 4 * epsilon * (sixth * (sixth - 1) + c0 + square * (c2 + c4 * square))
        return jnp.where(square >= CUTOFF**2, 0, pair).sum()

    def sweep(
        self, key: Key[Array, ""], x: Positions, temperature: float | Array, large: bool = True
    ) -> Positions:
        """A small move of each particle, and with `large` a tenth as many swaps or jumps."""
        count, extra = len(x), -(-len(x) // 10)
        # About a third of such steps is accepted in a dense liquid.
        reach = 0.12 * temperature**0.5

        def move(x: Positions, draws: tuple[Array, Array, Array]) -> tuple[Positions, None]:
            index, step, allowed = draws
            place = (x[index] + step) % self.box
            change = self._energy_of(x, index, place) - self._energy_of(x, index, x[index])
            return x.at[index].set(jnp.where(change < allowed, place, x[index])), None

        def swap(x: Positions, draws: tuple[Array, Array]) -> tuple[Positions, None]:
            pair, allowed = draws
            swapped = x.at[pair].set(x[pair[::-1]])
            # The pair's own energy is counted twice on both sides, and does not change.
            new, old = (sum(self._energy_of(y, i, y[i]) for i in pair) for y in (swapped, x))
            return jnp.where(new - old < allowed, swapped, x), None

        steps, tests, jumps, pairs = jax.random.split(key, 4)
        allowed = temperature * jax.random.exponential(tests, (count + extra,))
        step = reach * jax.random.uniform(steps, x.shape, minval=-1.5, maxval=1.5)
        x, _ = jax.lax.scan(move, x, (jnp.arange(count), step, allowed[:count]))
        if not large:
            return x
        chosen = jax.random.randint(pairs, (extra, 2), 0, count)
        if np.count_nonzero(self.counts) > 1:
            return jax.lax.scan(swap, x, (chosen, allowed[count:]))[0]
        jump = self.box * jax.random.uniform(jumps, (extra, self.dimensions))
        return jax.lax.scan(move, x, (chosen[:, 0], jump, allowed[count:]))[0]

    def _chain(self, key: Key[Array, ""], temperature: float, sweeps: int) -> tuple[Array, Array]:
        """Its end, and the change of the energy over its second half."""
        count, (start, shift, moves) = sum(self.counts), jax.random.split(key, 3)
        side = math.ceil(count ** (1 / self.dimensions) - 1e-9)
        sites = np.array(list(itertools.product(range(side), repeat=self.dimensions))) / side
        x = jax.random.permutation(start, sites)[:count] + jax.random.uniform(shift, sites[0].shape)

        def sweep(x: Positions, key: Key[Array, ""]) -> tuple[Positions, None]:
            return self.sweep(key, x, temperature), None

        def half(x: Positions, key: Key[Array, ""]) -> tuple[Positions, Array]:
            x = jax.lax.scan(sweep, x, jax.random.split(key, -(-sweeps // 2)))[0]
            return x, self.energy(x)

        x, energies = jax.lax.scan(half, self.box * (x % 1), jax.random.split(moves))
        return x, energies[1] - energies[0]


class ByMonteCarlo(Target):
    """A target whose samples are slow enough to be worth caching."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Cooling(ByMonteCarlo):
    """The cold ensemble of some `particles`, and the `hot` one that a flow starts from."""

    particles: Particles
    hot: Target

    def examples(self, key: Key[Array, ""], n: int) -> Float[np.ndarray, "n *event"]:
        return self.hot.examples(key, n)


def cooling(
    particles: Particles, temperature: float, hot_temperature: float, sweeps: int
) -> Cooling:
    check_positive(temperature=temperature, hot_temperature=hot_temperature, sweeps=sweeps)

    def ensemble(temperature: float) -> Keywords:
        return {
            "log_density": lambda x: -particles.energy(x) / temperature,
            "shape": (sum(particles.counts), particles.dimensions),
            "sample": lambda key, n: particles.monte_carlo(key, n, temperature, sweeps),
            "observables": {"energy": particles.energy},
            "space": spaces.box(0, particles.box, periodic=True),
        }

    hot = Target(**ensemble(hot_temperature))
    return Cooling(**ensemble(temperature), particles=particles, hot=hot)


@register
def lennard_jones(
    count: int = 2,
    dimensions: int = 2,
    box: float = 5.0,
    temperature: float = 0.3,
    hot_temperature: float = 1.0,
    sweeps: int = 200,
) -> Cooling:
    """Equal Lennard-Jones particles, with the potential cut and shifted at 2.5.

    A point has shape (count, dimensions), in a periodic box of side `box`. Monte Carlo samples take
    `sweeps` sweeps each. The attribute `hot` is the target at `hot_temperature`, where a `liquid`
    model starts.

    >>> target = flows.targets.lennard_jones(count=3)
    >>> target.shape, target.hot.shape
    ((3, 2), (3, 2))
    """
    check_positive(dimensions=dimensions)
    shift = (CUTOFF**-6 - CUTOFF**-12, 0.0, 0.0)
    particles = Particles((count,), dimensions, box, ((1.0,),), ((1.0,),), shift)
    return cooling(particles, temperature, hot_temperature, sweeps)


@register
def ternary_liquid(
    counts: tuple[int, ...] = (20, 11, 12),
    density: float = 1.192,
    temperature: float = 0.8,
    hot_temperature: float = 1.0,
    sweeps: int = 2000,
) -> Cooling:
    """The two-dimensional glass former of Jung, Biroli and Berthier, with three species.

    Lennard-Jones pairs, smoothed to zero at the cut-off (arXiv:2404.09914). A point has shape
    (sum(counts), 2), with the species in turn, and `density` is particles per unit of area. The
    other arguments and `hot` are as in `lennard_jones`.

    >>> target = flows.targets.ternary_liquid()
    >>> target.shape
    (43, 2)
    """
    check_positive(density=density)
    particles = Particles(
        tuple(counts),
        dimensions=2,
        box=math.sqrt(max(0, sum(counts)) / density),
        epsilon=((1.0, 1.5, 0.75), (1.5, 0.5, 1.5), (0.75, 1.5, 0.75)),
        sigma=((1.0, 0.8, 0.9), (0.8, 0.88, 0.8), (0.9, 0.8, 0.94)),
        smoothing=(0.04049023795, -0.00970155098, 0.00062012616),
    )
    return cooling(particles, temperature, hot_temperature, sweeps)

"""An equivariant continuous flow that cools a liquid."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from flows.aliases import PyTree
from flows.backend.execution import over_batch
from flows.bijectors import Continuous
from flows.core import arguments
from flows.core.arguments import KeyLike
from flows.core.bijector import Mapped, Values
from flows.core.builders import register
from flows.core.capabilities import CanSample, CanScore
from flows.core.conditioning import Conditioning
from flows.core.context import Cond
from flows.core.dataset import Batch
from flows.core.model import Model
from flows.core.objective import Keys, Losses, Objective, Progress
from flows.core.pairs import pair_incidence
from flows.core.target import log_densities
from flows.errors import InputError
from flows.models.options import NamedTarget
from flows.objectives.energy import target_checks
from flows.targets.particles import CUTOFF, Cooling, Particles, displacements

Positions = Float[Array, "n particles dimensions"]


class PairField(nnx.Module):
    """v_i = sum_j phi(r_ij, t) d_ij, with d_ij the displacement to the nearest image.

    It commutes with shifts, with the symmetries of the box, and with exchanges within a species.
    Each pair of species has its own phi: a sum of `bumps` Gaussians in r, whose heights are linear
    in t and start at zero. It fades smoothly to nothing at `reach`.
    """

    def __init__(self, particles: Particles, *, bumps: int, reach: float):
        nearest = 0.8 * np.min(particles.sigma)
        if bumps < 2 or not nearest < reach <= particles.box / 2:
            raise InputError(
                f"bumps must be 2 or more, and reach from {nearest:.3g} to half of the box, "
                f"{particles.box / 2:.4g}; not {bumps} and {reach}."
            )
        self.particles, self.nearest, self.reach = particles, float(nearest), reach
        kinds = len(particles.counts)
        self.heights = nnx.Param(jnp.zeros((2, bumps, kinds, kinds), jnp.float32))

    def __call__(self, x: Positions, t: Float[Array, ""], cond: Cond = None) -> Positions:
        return self.with_divergence(x, t)[0]

    def with_divergence(
        self, x: Positions, t: Float[Array, ""], cond: Cond = None
    ) -> tuple[Positions, Float[Array, " n"]]:
        """The velocity, and its divergence sum_{i != j} (r phi' + dimensions phi)."""
        count, dimensions = x.shape[1:]
        first, second = np.triu_indices(count, 1)
        incidence = pair_incidence(count).astype(x.dtype)
        exact = jax.lax.Precision.HIGHEST
        apart = jnp.einsum("nid,ip->ndp", x, incidence, precision=exact)
        apart = displacements(apart, jnp.zeros(()), self.particles.box)
        r = jnp.sqrt((apart**2).sum(1) + 1e-12)
        heights = self.heights[0] + (2 * t - 1) * self.heights[1]
        species = self.particles.species
        heights = (heights + heights.swapaxes(1, 2))[:, species[first], species[second]] / 2
        phi, slope = jax.jvp(lambda r: self._phi(r, heights), (r,), (jnp.ones_like(r),))
        velocity = jnp.einsum("ndp,ip->nid", phi[:, None] * apart, incidence, precision=exact)
        return velocity, 2 * (r * slope + dimensions * phi).sum(1)

    def _phi(self, r: Float[Array, "n pairs"], heights: Float[Array, "bumps pairs"]) -> Array:
        place = (r - self.nearest) / (self.reach - self.nearest) * len(heights)
        total = sum(height * jnp.exp(-((place - k) ** 2) / 2) for k, height in enumerate(heights))
        return total * jnp.where(r >= self.reach, 0, 1 - (r / self.reach) ** 24) ** 3


class Liquid(Model):
    """Carries configurations of `target.hot` towards `target`. It is trained on hot ones.

    `flows.reweight` gives the cold averages, and as log Z the ratio log(Z_cold / Z_hot).
    """

    target: Cooling
    lacks: ClassVar = {
        CanScore: "The hot ensemble's normaliser is unknown, so a liquid has no log_prob.",
        CanSample: "A liquid's samples need weights. Use the task or the function reweight.",
    }

    def __init__(self, bijector: Continuous, target: Cooling):
        self.bijector, self.target = bijector, target
        self.event_shape, self.conditioning = target.shape, Conditioning()

    @property
    def values_per_example(self) -> int:
        return self.event_shape[0] ** 2

    @property
    def space(self) -> str:
        return str(self.target.space)

    def transport(
        self, x: ArrayLike
    ) -> tuple[Float[Array, "*batch particles axes"], Float[Array, "*batch"]]:
        """The cooled configurations and their log-densities, up to the constant log Z_hot."""
        return over_batch(_transport, self, *self.checked_batch(x, None, self.event_shape, "x"))

    def propose(self, key: KeyLike, n: int, cond: Cond = None) -> Mapped:
        """`transport` of new Monte Carlo samples."""
        self.check_cond(cond, (n,))
        # The key is folded, so that these Markov chains never repeat those of the training data.
        own = jax.random.fold_in(arguments.typed(arguments.keys(key, ()))[0], 2**31)
        return self.transport(self.target.hot.examples(own, n))

    def default_objective(self) -> Objective:
        return _Work()

    def cooled(self, x: Values) -> Mapped:
        y, log_det = self.bijector.forward_and_log_det(x)
        return y % self.target.particles.box, log_densities(self.target.hot, x) - log_det


def _transport(model: Liquid, batch: Batch, ctx: None) -> Mapped:
    return model.cooled(batch["x"])


class _Work(Objective):
    """Minus the log-weight per particle. The mean log-weight bounds log(Z_cold / Z_hot)."""

    def __call__(self, model: Liquid, batch: Batch, keys: Keys, progress: Progress) -> Losses:
        y, log_proposal = model.cooled(batch["x"])
        log_weight = log_densities(model.target, y) - log_proposal
        return Losses(-log_weight / model.event_shape[0], {"log_z_bound": log_weight})

    def checks(self, model: Liquid, batch: Batch, keys: Keys) -> dict[str, PyTree]:
        return target_checks(model.target, model.cooled(batch["x"])[0])


@register
def liquid(
    shape: tuple[int, ...],
    *,
    target: NamedTarget = None,
    bumps: int = 16,
    reach: float = CUTOFF,
    tolerance: float = 1e-5,
    rngs: nnx.Rngs,
) -> Liquid:
    """A continuous flow of pair displacements, from a hot ensemble to a colder one.

    Jung, Biroli and Berthier 2024, arXiv:2404.09914.

    >>> target = flows.targets.lennard_jones(count=2, box=5.0)
    >>> model = flows.models.liquid(target.shape, target=target, rngs=nnx.Rngs(0))
    >>> model.space
    'values of period 5'

    Args:
        shape: (particles, dimensions).
        target: `flows.targets.lennard_jones(...)` or `ternary_liquid(...)`.
        bumps, reach: each pair function is a sum of this many Gaussians, up to this distance.
        tolerance: of the ODE solver.
    """
    if not isinstance(target, Cooling):
        raise InputError("A liquid needs a target of particles: lennard_jones or ternary_liquid.")
    if shape != target.shape:
        raise InputError(f"The target has shape {target.shape}, but the data {shape}.")
    field = PairField(target.particles, bumps=bumps, reach=reach)
    # The solver is adaptive, because training would exploit a fixed step's error in the log-det.
    return Liquid(Continuous(field, tolerance=tolerance), target)

"""A continuous flow of identical particles in open space, with all their symmetries."""

import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from flows.bases import Normal
from flows.bijectors import Bijector, Chain, Continuous
from flows.core.bijector import Mapped, constant_log_det
from flows.core.builders import register
from flows.core.conditioning import Conditioning
from flows.core.context import Cond, Ctx
from flows.core.flow import Flow
from flows.core.schedule import Schedule
from flows.core.units import set_once
from flows.errors import InputError, check_positive
from flows.models.options import Shape
from flows.nets.cluster_field import ClusterField
from flows.objectives.matching import flow_matching
from flows.variables import Constant, Initialized

Positions = Float[Array, "n particles dimensions"]


class Spread(Bijector):
    """Scales the particles about their centroid, so that the data are as wide as the base."""

    def __init__(self) -> None:
        self.log_scale = Constant(jnp.zeros((), jnp.float32))
        self.initialized = Initialized(jnp.array(False))

    def forward_and_log_det(self, z: Positions, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        return _scaled(z, self.log_scale[...])

    def inverse_and_log_det(self, x: Positions, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        return _scaled(x, -self.log_scale[...])

    def initialize(self, x: Positions, cond: Cond = None) -> Positions:
        set_once(self.initialized, (self.log_scale, jnp.log(x.var(1, ddof=1).mean()) / 2))
        return self.inverse_and_log_det(x)[0]


def _scaled(x: Positions, log_scale: Float[Array, ""]) -> Mapped:
    centroid, (count, dimensions) = x.mean(1, keepdims=True), x.shape[1:]
    y = centroid + (x - centroid) * jnp.exp(log_scale)
    return y, constant_log_det(x, (count - 1) * dimensions * log_scale)


@register
def cluster(
    shape: Shape,
    *,
    width: int = 48,
    channels: int = 12,
    bumps: int = 24,
    tolerance: float = 1e-4,
    rngs: nnx.Rngs,
) -> Flow:
    """A continuous flow whose density ignores rotations, reflections and exchanges of particles.

    Its divergence has a closed form, and it learns from samples by flow matching. The centroid of
    N particles is normal with the variance 1/N, as in the built-in targets, whatever the data's.

    >>> model = flows.models.cluster((4, 2), width=8, rngs=nnx.Rngs(0))
    >>> model.sample(key, 3).shape
    (3, 4, 2)

    Args:
        shape: (particles, dimensions). The work grows as the cube of the particles.
        width: of the network of a pair.
        channels: how many sums over the other particles that network reads.
        bumps: the number of Gaussians by which it reads a distance.
        tolerance: of the ODE solver.
    """
    if len(shape) != 2 or shape[0] < 2 or shape[1] < 1:
        raise InputError(f"A cluster has shape (particles, dimensions), not {shape}.")
    check_positive(width=width, channels=channels, bumps=bumps)
    # Few pairs of standard normal particles are further apart than this.
    reach = math.sqrt(2 * shape[1]) + 2.5
    field = ClusterField(width=width, channels=channels, bumps=bumps, reach=reach, rngs=rngs)
    layers = Chain([Spread(), Continuous(field, tolerance=tolerance)])
    model = Flow(Normal(shape), layers, conditioning=Conditioning())
    model.objective = flow_matching()
    model.schedule = Schedule(6000, 256, 500, optimizer={"name": "muon", "learning_rate": 5e-3})
    return model

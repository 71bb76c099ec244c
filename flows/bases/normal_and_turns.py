"""A base density for rows of real values and angles."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from flows.core.base import Base, Latents
from flows.core.context import Cond, Ctx
from flows.core.gaussians import normal_log_prob


class NormalAndTurns(Base):
    """`reals` standard normal values, and then `angles` uniform ones of period 1.

    A normal latent for an angle would make the density's gradient imprecise where its ends meet.
    """

    def __init__(self, reals: int, angles: int):
        self.reals, self.shape = reals, (reals + angles,)

    def log_prob(self, z: Latents, cond: Cond = None, ctx: Ctx = None) -> Float[Array, " n"]:
        # The product 0 * z makes a NaN latent give a NaN density.
        of_angles = (0 * z[:, self.reals :]).sum(1)
        return normal_log_prob(z[:, : self.reals], 0.0, 0.0).sum(1) + of_angles

    def sample(self, keys: Key[Array, " n"], cond: Cond = None, ctx: Ctx = None) -> Latents:
        def one(key: Key[Array, ""]) -> Float[Array, " values"]:
            first, second = jax.random.split(key)
            turns = jax.random.uniform(second, (self.shape[0] - self.reals,))
            return jnp.concatenate([jax.random.normal(first, (self.reals,)), turns])

        return jax.vmap(one)(keys)

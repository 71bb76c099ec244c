"""Rows in which some columns are angles."""

import math
from collections.abc import Sequence

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flows.aliases import Option
from flows.bijectors.maps import Map
from flows.bijectors.spline import Spline
from flows.core.bijector import Bijector, Mapped, Values, sum_per_example
from flows.core.chain import Chain, Stack
from flows.core.context import Cond, Ctx
from flows.nets.mlp import MLP
from flows.variables import Constant

CIRCLE = Spline(12, (0.0, 1.0), "periodic")


def waves_of(turns: Float[Array, "n angles"], harmonics: int) -> Float[Array, "n waves"]:
    """The sines and cosines of the angles' first multiples. The angle's index varies fastest."""
    radians = [2 * math.pi * multiple * turns for multiple in range(1, harmonics + 1)]
    return jnp.hstack([wave(one) for one in radians for wave in (jnp.sin, jnp.cos)])


def coupling_patterns(count: int, layers: int) -> list[Sequence[bool]]:
    """Which of `count` angles each layer changes."""
    # Successive pairs of layers split by successive bits of an index, which parts every pair.
    bits, indices = (count - 1).bit_length(), np.arange(count)
    if not bits:
        return [[True]] * layers
    return [((indices >> (i // 2 % bits)) % 2 == i % 2).tolist() for i in range(layers)]


class CircleCoupling(Bijector):
    """Turns and bends some angles, given the other values (Rezende et al. 2020, arXiv:2002.02428).

    A row holds `reals` values of order one, and then the angles, in turns. The network sees an
    angle's sine and cosine, so the density is continuous around the circle.

    Args:
        changed: for each angle, whether this layer changes it.
        circle: the periodic map of the interval from 0 to 1.
        harmonics: of how many multiples of each angle the network sees the sine and cosine.
        turning: whether the layer also turns the angles. That is not smooth everywhere.
        net: options of the `MLP`.
    """

    def __init__(
        self,
        reals: int,
        changed: Sequence[bool],
        *,
        circle: Map = CIRCLE,
        harmonics: int = 1,
        turning: bool = True,
        **net: Option,
    ):
        self.reals, self.circle, self.harmonics, self.turning = reals, circle, harmonics, turning
        # As a variable, every pattern has one structure, so that a Stack can scan over them.
        self.changed = Constant(jnp.asarray(changed))
        outputs = (circle.num_params + 2 * turning) * len(changed)
        self.net = MLP(reals + 2 * harmonics * len(changed), outputs, activation="silu", **net)

    def forward_and_log_det(self, z: Values, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        shift, raw = self._parameters(z, cond)
        turns, log_slope = self.circle.forward(z[:, self.reals :], raw)
        return self._joined(z, turns + shift, log_slope)

    def inverse_and_log_det(self, x: Values, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        shift, raw = self._parameters(x, cond)
        return self._joined(x, *self.circle.inverse(x[:, self.reals :] - shift, raw))

    def _parameters(self, x: Values, cond: Cond) -> tuple[Values, Float[Array, "params n angles"]]:
        turns, hidden = x[:, self.reals :], jnp.tile(self.changed[...], 2 * self.harmonics)
        waves = jnp.where(hidden, 0, waves_of(turns, self.harmonics))
        outputs = self.net(jnp.hstack([x[:, : self.reals], waves]), cond)
        raw = einops.rearrange(
            outputs, "n (params angles) -> params n angles", angles=turns.shape[1]
        )
        if not self.turning:
            return jnp.zeros_like(turns), raw
        # The direction of a vector can go round the circle as the inputs do, and a number cannot.
        return jnp.arctan2(raw[0], 1 + raw[1]) / (2 * math.pi), raw[2:]

    def _joined(self, x: Values, turns: Values, log_slope: Values) -> Mapped:
        turns = jnp.where(self.changed[...], turns % 1, x[:, self.reals :])
        log_det = sum_per_example(jnp.where(self.changed[...], log_slope, 0))
        return jnp.concatenate([x[:, : self.reals], turns], 1), log_det


class Angles(Bijector):
    """Models the real columns by any layers, and the `periodic` ones, in turns, given those.

    An angle's latent is the quantile of its last value, so the base is the same for all columns.

    Args:
        size: the number of columns.
        front, inner: the layers of the real columns. The first bring them to order one, and the
            angles' networks see their output.
        logistic: whether the base is logistic, and not normal.
        net: options of each `MLP`.
    """

    def __init__(
        self,
        size: int,
        periodic: Sequence[int],
        front: Sequence[Bijector],
        inner: Sequence[Bijector],
        *,
        logistic: bool = False,
        **net: Option,
    ):
        self.reals = tuple(column for column in range(size) if column not in periodic)
        self.periodic, self.logistic = tuple(periodic), logistic
        self.front, self.inner = Chain(front), Chain(inner)
        bits = (len(periodic) - 1).bit_length()
        patterns = coupling_patterns(len(periodic), max(6, 2 * bits) if bits else 3)
        self.circles = Stack(
            (CircleCoupling(len(self.reals), p, **net) for p in patterns), scan=True
        )

    def forward_and_log_det(self, z: Values, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        latents, quantiles = self._parted(z)
        seen, of_inner = self.inner.forward_and_log_det(latents, cond, ctx)
        reals, of_front = self.front.forward_and_log_det(seen, cond, ctx)
        turns = (jax.nn.sigmoid if self.logistic else jax.scipy.special.ndtr)(quantiles)
        both, log_det = self.circles.forward_and_log_det(jnp.hstack([seen, turns]), cond, ctx)
        log_det += of_inner + of_front + self._log_base(quantiles)
        return self._merged(reals, both[:, len(self.reals) :]), log_det

    def inverse_and_log_det(self, x: Values, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        reals, turns = self._parted(x)
        seen, of_front = self.front.inverse_and_log_det(reals, cond, ctx)
        latents, of_inner = self.inner.inverse_and_log_det(seen, cond, ctx)
        both, log_det = self.circles.inverse_and_log_det(jnp.hstack([seen, turns]), cond, ctx)
        # The base's density cancels this step's log-det, so the clipping changes no density.
        step = jnp.finfo(both.dtype).eps
        turns = jnp.clip(both[:, len(self.reals) :], step, 1 - step)
        quantiles = (jax.scipy.special.logit if self.logistic else jax.scipy.special.ndtri)(turns)
        log_det += of_inner + of_front - self._log_base(quantiles)
        return self._merged(latents, quantiles), log_det

    def initialize(self, x: Values, cond: Cond = None) -> Values:
        self.inner.initialize(self.front.initialize(self._parted(x)[0], cond), cond)
        return self.inverse_and_log_det(x, cond)[0]

    def _log_base(self, z: Values) -> Float[Array, " n"]:
        density = jax.scipy.stats.logistic if self.logistic else jax.scipy.stats.norm
        return sum_per_example(density.logpdf(z))

    def _parted(self, x: Values) -> tuple[Values, Values]:
        return x[:, np.array(self.reals, int)], x[:, np.array(self.periodic)]

    def _merged(self, reals: Values, angles: Values) -> Values:
        return jnp.hstack([reals, angles])[:, np.argsort(self.reals + self.periodic)]

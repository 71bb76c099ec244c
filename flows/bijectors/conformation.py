"""A flow over a molecule's internal coordinates, whose parts differ in kind."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flows.bijectors.angles import waves_of
from flows.core.bijector import Bijector, Mapped, Values, constant_log_det
from flows.core.context import Cond, Ctx


class Conformation(Bijector):
    """Models the rotatable torsions, and the stiff coordinates given those.

    A row ends in the centroid and the orientation, of which only the centroid is rescaled. Its
    angles are in turns. A latent has the stiff values, the centroid, the torsions and the
    orientation, in that order.

    Args:
        size: the length of a row.
        rotatable: the columns of the torsions that go all the way round.
        torsions: a bijector of those columns.
        stiff: a bijector of the others. Its condition is the torsions' sines and cosines.
        harmonics: of how many multiples of each torsion.
        centroid_std: the centroid's deviation.
    """

    def __init__(
        self,
        size: int,
        rotatable: Sequence[int],
        torsions: Bijector,
        stiff: Bijector,
        *,
        harmonics: int,
        centroid_std: float,
    ):
        others = [column for column in range(size - 6) if column not in rotatable]
        self.order = (*others, *range(size - 6, size - 3), *rotatable, *range(size - 3, size))
        self.ends = (len(others), len(others) + 3, size - 3)
        self.torsions, self.stiff = torsions, stiff
        self.harmonics, self.centroid_std = harmonics, centroid_std

    def inverse_and_log_det(self, x: Values, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        stiff, centroid, torsions, orientation = self._parts(x)
        stiff, of_stiff = self.stiff.inverse_and_log_det(stiff, self._given(torsions), ctx)
        torsions, of_torsions = self.torsions.inverse_and_log_det(torsions, None, ctx)
        z = jnp.hstack([stiff, centroid / self.centroid_std, torsions, orientation])
        return z, of_stiff + of_torsions - self._of_centroid(x)

    def forward_and_log_det(self, z: Values, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        stiff, centroid, torsions, orientation = jnp.split(z, self.ends, 1)
        torsions, of_torsions = self.torsions.forward_and_log_det(torsions, None, ctx)
        stiff, of_stiff = self.stiff.forward_and_log_det(stiff, self._given(torsions), ctx)
        x = jnp.hstack([stiff, centroid * self.centroid_std, torsions, orientation % 1])
        return x[:, np.argsort(self.order)], of_stiff + of_torsions + self._of_centroid(z)

    def initialize(self, x: Values, cond: Cond = None) -> Values:
        stiff, _, torsions, _ = self._parts(x)
        self.stiff.initialize(stiff, self._given(torsions))
        return self.inverse_and_log_det(x)[0]

    def _parts(self, x: Values) -> list[Values]:
        return jnp.split(x[:, np.array(self.order)], self.ends, 1)

    def _given(self, torsions: Values) -> Cond:
        return waves_of(torsions, self.harmonics) if torsions.shape[1] else None

    def _of_centroid(self, x: Values) -> Float[Array, " n"]:
        return constant_log_det(x, 3 * float(np.log(self.centroid_std)))

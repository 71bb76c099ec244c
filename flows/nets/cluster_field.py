"""A velocity of identical particles that has their symmetries, and a cheap exact divergence."""

import functools
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from flows.backend.cpu import unfused
from flows.core.context import Cond
from flows.core.pairs import pair_incidence
from flows.nets.layers import dense
from flows.nets.mlp import MLP

Positions = Float[Array, "n particles dimensions"]
Times = Float[Array, "..."]
# The batch comes after the pairs, so that moving whole pairs around copies long stretches.
OfPairs = Float[Array, "pairs n _values"]
Table = Float[Array, "particles particles n _values"]

TIME_FEATURES = 8


class ClusterField(nnx.Module):
    """v_i = sum_j phi_ij (x_i - x_j), where phi is symmetric and depends only on distances.

    Any potential with the particles' symmetries has a gradient of this form. With s for a squared
    distance, a network computes phi_ij from s_ij, the time, and the sums over all other particles k
    of B(s_ik) C(s_jk) + C(s_ik) B(s_jk). B and C are learned, and have `channels` values.

    The divergence is the sum over pairs of 2 D phi_ij, in D dimensions, and of the rate at which
    phi_ij changes as i moves by x_i - x_j and j by the opposite. That takes one forward derivative.
    A caller can differentiate the velocity only in reverse mode, as it can an ODE's solution.
    """

    takes_many_times = True

    def __init__(self, *, width: int, channels: int, bumps: int, reach: float, rngs: nnx.Rngs):
        self.bumps, self.reach = bumps, reach
        self.of_distance = dense(bumps, width, rngs=rngs)
        self.of_time = dense(TIME_FEATURES, 2 * width, rngs=rngs)
        self.filters = dense(width, 2 * channels, rngs=rngs)
        self.net = MLP(width + channels, 1, hidden=(width, width), activation="silu", rngs=rngs)

    def __call__(self, x: Positions, t: Times, cond: Cond = None) -> Positions:
        apart = _differences(x)
        own, filters = self._embed((apart**2).sum(2, keepdims=True), t)
        b, c = unfused(*jnp.split(_table(filters, x.shape[1]), 2, 3))
        return _summed(self._phi(own, _over_thirds(b, c)) * apart, x.shape[1])

    def with_divergence(
        self, x: Positions, t: Times, cond: Cond = None
    ) -> tuple[Positions, Float[Array, " n"]]:
        apart, (count, dimensions) = _differences(x), x.shape[1:]
        squares = (apart**2).sum(2, keepdims=True)
        (own, filters), (own_slope, slopes) = jax.jvp(
            lambda squares: self._embed(squares, t), (squares,), (jnp.ones_like(squares),)
        )
        own, filters, own_slope, slopes = unfused(own, filters, own_slope, slopes)
        s, b, c, b_slope, c_slope = unfused(
            _table(squares, count),
            *jnp.split(_table(filters, count), 2, 3),
            *jnp.split(_table(slopes, count), 2, 3),
        )
        # Under that motion s_ij changes at the rate 4 s_ij, and s_ik at s_ik + s_ij - s_jk.
        rate = _added(
            (_outer(b_slope[k], c[k]) + _outer(c_slope[k], b[k])) * (s[k][:, None] + s - s[k])
            for k in range(count)
        )
        surroundings, rate = unfused(_over_thirds(b, c), _both_orders(rate / count))
        phi, phi_rate = jax.jvp(self._phi, (own, surroundings), (4 * squares * own_slope, rate))
        return _summed(phi * apart, count), (2 * dimensions * phi + phi_rate).sum((0, 2))

    def _embed(self, squares: OfPairs, t: Times) -> tuple[OfPairs, OfPairs]:
        """Each pair's own features, and its values of B and C."""
        # The offset keeps the derivative finite where two particles meet.
        place = jnp.sqrt(squares + 1e-4) / self.reach * self.bumps
        bumps = jnp.exp(-((place - jnp.arange(self.bumps)) ** 2) / 2)
        # The velocity changes fastest near the data, at t = 0.
        t = jnp.asarray(t, squares.dtype)[..., None]
        moments = jnp.exp(-t * 2.0 ** jnp.linspace(-1, 5, TIME_FEATURES, dtype=t.dtype))
        gain, shift = jnp.split(self.of_time(2 * moments - 1), 2, -1)
        own = jax.nn.silu(4 * self.of_distance(bumps) * (1 + gain) + shift)
        return own, self.filters(own)

    def _phi(self, own: OfPairs, surroundings: OfPairs) -> OfPairs:
        pairs, n = own.shape[:2]
        seen = jnp.concatenate([own, surroundings], 2).reshape(pairs * n, -1)
        return self.net(seen).reshape(pairs, n, 1)


def _differences(x: Positions) -> OfPairs:
    first, second = np.triu_indices(x.shape[1], 1)
    return x.swapaxes(0, 1)[first] - x.swapaxes(0, 1)[second]


def _summed(pulls: OfPairs, count: int) -> Positions:
    """Each pair's value, added to its first particle and subtracted from its second."""
    incidence = pair_incidence(count).T.astype(pulls.dtype)
    return jnp.einsum("pi,pnd->nid", incidence, pulls, precision=jax.lax.Precision.HIGHEST)


def _table(values: OfPairs, count: int) -> Table:
    """The pairs' values as a symmetric table, with zeros on its diagonal."""
    numbers = np.zeros((count, count), int)
    numbers[np.triu_indices(count, 1)] = 1 + np.arange(len(values))
    return jnp.pad(values, [(1, 0), (0, 0), (0, 0)])[numbers + numbers.T]


def _over_thirds(left: Table, right: Table) -> OfPairs:
    """The mean over k of left_ik right_jk + right_ik left_jk. The zeros leave out k = i and j."""
    return _both_orders(_product(left, right)) / len(left)


@jax.custom_vjp
def _product(left: Table, right: Table) -> Table:
    """The sum over k of left_ki right_kj. As a sum of terms it is one loop, and vectorises."""
    return _added(_outer(left[k], right[k]) for k in range(len(left)))


def _product_gradients(tables: tuple[Table, Table], outer: Table) -> tuple[Array, ...]:
    # Automatic derivatives would take a separate reduction for each term.
    left, right, across = unfused(*(table.swapaxes(0, 1) for table in (*tables, outer)))
    return unfused(_product(right, across), _product(left, outer))


_product.defvjp(lambda *tables: (_product(*tables), tables), _product_gradients)


def _added(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _outer(left: Float[Array, "particles n _"], right: Float[Array, "particles n _"]) -> Table:
    return left[:, None] * right


def _both_orders(table: Table) -> OfPairs:
    first, second = np.triu_indices(len(table), 1)
    (table,) = unfused(table)
    return table[first, second] + table[second, first]

"""Turns of a rigid body about its own axes, which can give one rotation many modes."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from flows.bijectors.angles import CIRCLE
from flows.core.bijector import Bijector, Mapped, sum_per_example
from flows.core.context import Cond, Ctx
from flows.nets.mlp import MLP
from flows.variables import Constant

Bodies = Float[Array, "n bodies values"]
Quaternions = Float[Array, "... 4"]


class Twist(Bijector):
    """Turns each body about one of its own axes, by a spline that depends on that axis' direction.

    A uniform rotation has a uniform direction and a uniform angle about it, so the log-det is the
    spline's. All bodies share the network. F(-q) = -F(q), and a quaternion keeps its length.

    Args:
        axis: 0, 1 or 2, for the body's x, y or z axis.
    """

    def __init__(self, axis: int, *, hidden: tuple[int, ...] = (64, 64), rngs: nnx.Rngs):
        # As variables, all axes have one structure, so that a Stack can scan over them.
        self.axis = Constant(jnp.asarray(np.eye(3, dtype=np.float32)[axis]))
        # The angle has no origin for one direction of the axis, and each layer gets another.
        self.origin = Constant(rngs.params.normal((4,)))
        self.net = MLP(3, CIRCLE.num_params, hidden=hidden, activation="silu", rngs=rngs)

    def forward_and_log_det(self, z: Bodies, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        return self._run(z, to_data=True)

    def inverse_and_log_det(self, x: Bodies, cond: Cond = None, ctx: Ctx = None) -> Mapped:
        return self._run(x, to_data=False)

    def _run(self, x: Bodies, to_data: bool) -> Mapped:
        q, axis = x[..., -4:], jnp.pad(self.axis[...], (1, 0))
        # A turn about the axis moves q within the plane of q and this quaternion.
        ahead = _product(q, axis)
        conjugate = q * np.array([1, -1, -1, -1], q.dtype)
        direction = _product(ahead, conjugate)[..., 1:] / (q**2).sum(-1, keepdims=True)
        origin = self.origin[...]
        turns = jnp.arctan2(-(ahead * origin).sum(-1), (q * origin).sum(-1)) / math.pi
        raw = CIRCLE.unpack(self.net(3 * direction))[..., 0]
        mapped, log_slope = (CIRCLE.forward if to_data else CIRCLE.inverse)(turns, raw)
        half = math.pi * (mapped - turns)[..., None]
        q = jnp.cos(half) * q + jnp.sin(half) * ahead
        return jnp.concatenate([x[..., :-4], q], -1), sum_per_example(log_slope)


def _product(a: Quaternions, b: Quaternions) -> Quaternions:
    real = a[..., :1] * b[..., :1] - (a[..., 1:] * b[..., 1:]).sum(-1, keepdims=True)
    vector = a[..., :1] * b[..., 1:] + b[..., :1] * a[..., 1:] + jnp.cross(a[..., 1:], b[..., 1:])
    return jnp.concatenate([real, vector], -1)

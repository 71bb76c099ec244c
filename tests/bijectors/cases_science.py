"""Contract cases for smooth maps, rigid bodies and EBFlow's layers."""

import numpy as np

from flows.bijectors import (
    Affine,
    Angles,
    Bounds,
    Chain,
    Channels,
    Coupling,
    DenseLinear,
    InternalCoordinates,
    LeakySoftplus,
    Pointwise,
    RigidCoupling,
    Smooth,
)
from flows.bijectors.twist import Twist
from flows.nets import MLP
from tests.bijectors.cases_core import normal, token_block
from tests.bijectors.cases_masked import masked


def rigid(rngs):
    turn = RigidCoupling(MLP(13, 4, hidden=(4,), rngs=rngs), [True, False], rngs=rngs)
    move = RigidCoupling(MLP(13, 6, hidden=(4,), rngs=rngs), [False, True], Affine(), rngs=rngs)
    return Chain([turn, move]), normal(2, 7), None


def angles(rngs):
    box = Bounds([-1, 0, -3], [3, np.inf, 2], periodic=[0, 2])
    layer = Angles(3, box.periodic, [], [Pointwise(Affine(), (1,))], hidden=(4,), rngs=rngs)
    return Chain([box, layer]), np.linspace(0.1, 1.9, 9).reshape(3, 3), None


CASES = {
    "angles": angles,
    "bounds": lambda rngs: (
        Bounds([-1, 0, -np.inf, -np.inf], [3, np.inf, 2, np.inf]),
        np.linspace(0.1, 1.9, 12).reshape(3, 4),
        None,
    ),
    "smooth_coupling": lambda rngs: (
        Coupling(Smooth(2, 1.0), MLP(1, 9, hidden=(4,), rngs=rngs), Channels.halves(2)),
        2 * normal(2),
        None,
    ),
    "smooth_circle": lambda rngs: (Pointwise(Smooth(3, (0, 1), True), (2,)), normal(2), None),
    "smooth_masked": lambda rngs: (masked(Smooth(2), 2, rngs), normal(2), None),
    "smooth_tokens": lambda rngs: (token_block(Smooth(2), rngs), normal(3, 2), None),
    "rigid": rigid,
    "twist": lambda rngs: (Twist(1, hidden=(4,), rngs=rngs), normal(2, 7), None),
    "internal_coordinates": lambda rngs: (
        InternalCoordinates([(0, 1), (1, 2), (2, 0), (2, 3), (3, 4)], normal(5, 3)[0]),
        normal(5, 3),
        None,
    ),
    "dense": lambda rngs: (
        Chain([DenseLinear(2), LeakySoftplus(), DenseLinear(2)]),
        np.array([1, 8]) * normal(2, 2),
        None,
    ),
}

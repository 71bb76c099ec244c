"""Rigid-body flows."""

from typing import Annotated

import numpy as np
from flax import nnx

from flows.bases import RigidBodies
from flows.bijectors import Bijector, Chain, Map, RigidCoupling, Stack
from flows.bijectors.twist import Twist
from flows.core.builders import only, register
from flows.core.conditioning import Conditioning
from flows.core.flow import Flow
from flows.errors import check_not_negative, check_positive
from flows.models.options import Execution, MapChoice, Shape, TransformerSize

TRANSFORMER = TransformerSize(width=32, head_size=16)


@register
def rigid(
    shape: Shape,
    *,
    blocks: int = 4,
    layers: int = 1,
    twists: int = 0,
    net: Annotated[TransformerSize, only("width", "head_size")] = TRANSFORMER,
    choice: Annotated[MapChoice, only("elementwise")] = MapChoice(),
    rngs: nnx.Rngs,
) -> Flow:
    """Couplings of the rotations and positions of rigid bodies (arXiv:2301.11355).

    The density is the same at q and -q, and is relative to the uniform distribution of rotations.

    >>> model = flows.models.rigid((2, 7), blocks=1, width=8, rngs=nnx.Rngs(0))
    >>> model.space
    'rigid bodies'

    Args:
        shape: (bodies, 4) for unit quaternions (w, x, y, z), or (bodies, 7) for a position and
            then a quaternion. Positions should be of order one.
        blocks: each moves the rotations of half of the bodies, and maps their positions.
        layers: the depth of each coupling's transformer over the bodies.
        twists: the number of further layers, which turn each body about one of its own axes. A
            single body needs six or more to have several modes.
    """
    base = RigidBodies(shape)
    check_positive(blocks=blocks)
    check_not_negative(twists=twists)
    (bodies, values), mapping = shape, choice.map

    def coupling(moved: np.ndarray, positions: Map | None) -> Bijector:
        sizes = values + 6, 3 * positions.num_params if positions else 4, (bodies,)
        transformer = net.transformer(*sizes, Execution(), layers=layers, causal=False, rngs=rngs)
        return RigidCoupling(transformer, moved.tolist(), positions, rngs=rngs)

    def block(index: int) -> Bijector:
        # Successive blocks split by successive bits of a body's index, which separates every pair.
        bit = index // 2 % max(1, (bodies - 1).bit_length())
        moved = ((np.arange(bodies) >> bit) % 2 == index % 2) | (bodies == 1)
        return Chain(coupling(moved, kind) for kind in ([mapping, None] if values == 7 else [None]))

    bijector: Bijector = Stack(map(block, range(blocks)))
    if twists:
        turning = Stack((Twist(index % 3, rngs=rngs) for index in range(twists)), scan=True)
        bijector = Chain([turning, bijector])
    return Flow(base, bijector, conditioning=Conditioning())

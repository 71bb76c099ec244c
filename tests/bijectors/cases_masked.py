"""Contract cases for the splines, the pointwise layer and the masked autoregressive wiring."""

import numpy as np

from flows import Conditioning
from flows.bijectors import Additive, Affine, Inverse
from flows.bijectors.masked_autoregressive import MaskedAutoregressive
from flows.bijectors.pointwise import Pointwise
from flows.bijectors.spline import Spline
from flows.nets.masked_mlp import MaskedMLP
from tests.bijectors.cases_core import INSIDE, normal, token_block


def masked(elementwise, size, rngs, order=None, hidden=(5,), **options):
    net = MaskedMLP(size, size * elementwise.num_params, hidden=hidden, rngs=rngs, **options)
    return MaskedAutoregressive(elementwise, net, order=order)


CASES = {
    "pointwise_affine": lambda rngs: (Pointwise(Affine(), (2,)), normal(2, 2), None),
    "pointwise_bounded_spline": lambda rngs: (
        Pointwise(Spline(3, (-0.9, 3.0), "bounded"), (2,)),
        INSIDE,
        None,
    ),
    "additive_narrow": lambda rngs: (masked(Additive(), 5, rngs, hidden=(2,)), normal(5), None),
    "affine_any_order_conditional": lambda rngs: (
        masked(Affine(), 3, rngs, (1, 2, 0), (5, 4), conditioning=Conditioning(2, 2, 0.1)),
        normal(3),
        {"label": np.array([1, -1, 0]), "vector": normal(2)},
    ),
    "affine_inverse_one_column": lambda rngs: (
        Inverse(masked(Affine(), 1, rngs, conditioning=Conditioning(size=2))),
        normal(1),
        normal(2),
    ),
    "spline_reversed_residual": lambda rngs: (
        masked(Spline(3, 1.0), 3, rngs, (2, 1, 0), (5, 5), residual=True),
        normal(3),
        None,
    ),
    "periodic_spline": lambda rngs: (masked(Spline(2, 0.5, "periodic"), 2, rngs), normal(2), None),
    "tokens_spline": lambda rngs: (token_block(Spline(2, 1.0), rngs), normal(3, 2), None),
}

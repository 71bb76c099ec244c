"""Invertible layers, and the elementwise maps that they apply."""

from flows.bijectors.actnorm import ActNorm
from flows.bijectors.angles import Angles
from flows.bijectors.bernstein import Bernstein
from flows.bijectors.block_linear import BlockLinear
from flows.bijectors.bounds import Bounds
from flows.bijectors.column_autoregressive import ColumnAutoregressive
from flows.bijectors.continuous import Continuous
from flows.bijectors.corner_convolution import CInCConvolution, FInCConvolution
from flows.bijectors.coupling import Coupling, QuadCoupling
from flows.bijectors.dense import DenseLinear, LeakySoftplus
from flows.bijectors.dequantiser import Dequantiser
from flows.bijectors.discretised import DiscretisedAutoregressive
from flows.bijectors.earlier_columns import EarlierColumns
from flows.bijectors.factor_out import FactorOut
from flows.bijectors.internal_coordinates import InternalCoordinates
from flows.bijectors.linear import LULinear, Permute
from flows.bijectors.maps import Additive, Affine, Map, SoftplusAffine, register_map
from flows.bijectors.masked_autoregressive import MaskedAutoregressive
from flows.bijectors.mixture import LogisticMixture
from flows.bijectors.monotone_network import MonotoneNetwork
from flows.bijectors.neighbours import Neighbours
from flows.bijectors.pointwise import Pointwise
from flows.bijectors.preprocessing import Logit, Rescale
from flows.bijectors.rigid import RigidCoupling
from flows.bijectors.shapes import Patchify, Reshape, Squeeze
from flows.bijectors.smooth import Smooth
from flows.bijectors.solvers import Jacobi, Solution, Solver, register_solver
from flows.bijectors.spline import Spline
from flows.bijectors.splits import Channels, Mask, Split, TokenPairs
from flows.bijectors.standardize import Standardize
from flows.bijectors.token_autoregressive import TokenAutoregressive
from flows.core.bijector import Bijector, Inverse
from flows.core.chain import Chain, Stack
from flows.core.orders import register_order

__all__ = [
    "ActNorm",
    "Additive",
    "Affine",
    "Angles",
    "Bernstein",
    "Bijector",
    "BlockLinear",
    "Bounds",
    "CInCConvolution",
    "Chain",
    "Channels",
    "ColumnAutoregressive",
    "Continuous",
    "Coupling",
    "DenseLinear",
    "Dequantiser",
    "DiscretisedAutoregressive",
    "EarlierColumns",
    "FInCConvolution",
    "FactorOut",
    "InternalCoordinates",
    "Inverse",
    "Jacobi",
    "LULinear",
    "LeakySoftplus",
    "LogisticMixture",
    "Logit",
    "Map",
    "Mask",
    "MaskedAutoregressive",
    "MonotoneNetwork",
    "Neighbours",
    "Patchify",
    "Permute",
    "Pointwise",
    "QuadCoupling",
    "Rescale",
    "Reshape",
    "RigidCoupling",
    "Smooth",
    "SoftplusAffine",
    "Solution",
    "Solver",
    "Spline",
    "Split",
    "Squeeze",
    "Stack",
    "Standardize",
    "TokenAutoregressive",
    "TokenPairs",
    "register_map",
    "register_order",
    "register_solver",
]

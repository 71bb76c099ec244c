"""Boltzmann generators of a molecule, on internal and on Cartesian coordinates."""

import functools
import math
from typing import Annotated

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Key

from flows.aliases import Examples, Keywords
from flows.bases import Base, Normal
from flows.bases.normal_and_turns import NormalAndTurns
from flows.bijectors import (
    ActNorm,
    Affine,
    Bijector,
    Bounds,
    Chain,
    InternalCoordinates,
    LULinear,
    Rescale,
    Smooth,
    Spline,
    Stack,
    TokenAutoregressive,
)
from flows.bijectors.angles import CircleCoupling, coupling_patterns
from flows.bijectors.conformation import Conformation
from flows.core.bijector import Mapped, Values, constant_log_det
from flows.core.builders import only, register, without
from flows.core.conditioning import Conditioning
from flows.core.context import Cond
from flows.core.dataset import Batch
from flows.core.flow import Flow
from flows.core.schedule import Schedule
from flows.errors import InputError, check_choice, check_not_negative, check_positive
from flows.models.building import masked_layer
from flows.models.options import Execution, MapChoice, NamedTarget, Shape, TransformerSize
from flows.molecules.geometry import posed_at_random
from flows.molecules.target import Molecule, check_molecule
from flows.molecules.trajectories import check_frames
from flows.objectives.energy import reverse_kl

# A methyl group repeats three times in a turn.
HARMONICS = 3
# Three atoms this near to a line leave the torsions about it undefined.
STRAIGHT = math.radians(170)


class MoleculeFlow(Flow):
    """A flow over positions in nm. Its noise gives a frame a new orientation and centroid.

    The frames are then samples of the target, wherever the simulation has carried the molecule.
    """

    target: Molecule
    schedule = Schedule(3000, 128, 500, optimizer={"name": "muon", "learning_rate": 4e-3})

    def __init__(self, base: Base, bijector: Bijector, target: Molecule):
        super().__init__(base, bijector, target.shape, conditioning=Conditioning())
        self.target = target

    def dequantise(self, x: Values, keys: Key[Array, " n"]) -> Mapped:
        pose = functools.partial(posed_at_random, centroid_std=self.target.centroid_std)
        return jax.vmap(pose)(keys, x), constant_log_det(x)

    def make_batch(self, x: Examples, cond: Cond = None) -> Batch:
        batch = super().make_batch(x, cond)
        check_frames(batch["x"], self.target.structure, "the data")
        return batch | {"x": batch["x"] - batch["x"].mean(1, keepdims=True)}


@register
def smooth_molecule(
    shape: Shape,
    *,
    target: NamedTarget = None,
    layers: int = 6,
    bins: int = 8,
    hidden: tuple[int, ...] = (64, 64),
    stiff_layers: int = 2,
    stiff_hidden: tuple[int, ...] = (192, 192),
    elementwise: str = "smooth",
    force_weight: float = 1e-4,
    rngs: nnx.Rngs,
) -> MoleculeFlow:
    """A smooth flow on internal coordinates, trained with force matching (arXiv:2110.00351).

    >>> target = flows.targets.molecule("alanine_dipeptide")
    >>> model = flows.models.smooth_molecule(target.shape, target=target, rngs=nnx.Rngs(0))
    >>> model.latent_shape
    (66,)

    Args:
        shape: (atoms, 3).
        target: `flows.targets.molecule(...)`.
        layers, hidden: the couplings of the rotatable torsions, and each one's network.
        bins: the bumps of a smooth map, or the bins of a spline.
        stiff_layers, stiff_hidden: the affine autoregressive layers of the bonds, the angles and
            the other torsions, which are given the rotatable ones.
        elementwise: the torsions' map: "smooth", or for comparison "spline".
        force_weight: of the forces' mean square error, in (kT/nm)², beside the likelihood.
    """
    target = check_molecule(target, shape)
    check_positive(layers=layers, stiff_layers=stiff_layers)
    check_not_negative(force_weight=force_weight)
    check_choice("elementwise map", elementwise, ["smooth", "spline"])
    internal = InternalCoordinates(target.structure.bonds.tolist(), target.structure.positions)
    _check_bent(internal, target)
    size, first_torsion = math.prod(shape), 2 * shape[0] - 3
    rotatable = (first_torsion + np.flatnonzero(internal.z_matrix.rotatable)).tolist()
    count, stiff_count = len(rotatable), size - 6 - len(rotatable)

    circle = (
        Smooth(bins, (0.0, 1.0), periodic=True)
        if elementwise == "smooth"
        else Spline(bins, (0.0, 1.0), "periodic")
    )
    options: Keywords = {"circle": circle, "harmonics": HARMONICS, "turning": False}
    patterns = coupling_patterns(count, layers) if count else []
    couplings = [CircleCoupling(0, one, **options, hidden=hidden, rngs=rngs) for one in patterns]

    given = Conditioning(size=2 * HARMONICS * count, standardize=False)
    net: Keywords = {"hidden": stiff_hidden, "activation": "silu", "conditioning": given}
    stiff: list[Bijector] = [ActNorm(stiff_count), LULinear(stiff_count, rngs=rngs)]
    for index in range(stiff_layers):
        stiff.append(masked_layer(Affine(), stiff_count, index % 2 == 1, **net, rngs=rngs))

    conformation = Conformation(
        size,
        rotatable,
        Stack(couplings, scan=True),
        Chain(stiff),
        harmonics=HARMONICS,
        centroid_std=target.centroid_std,
    )
    bounds = Bounds(*internal.ranges, periodic=[*rotatable, -3, -2, -1])
    base = NormalAndTurns(stiff_count + 3, count + 3)
    model = MoleculeFlow(base, Chain([internal, bounds, conformation]), target)
    model.objective = reverse_kl(target, weight=0, likelihood_weight=1, force_weight=force_weight)
    return model


def _check_bent(internal: InternalCoordinates, target: Molecule) -> None:
    positions = target.structure.positions
    for first, middle, last, *_ in internal.z_matrix.rows[2:]:
        one, other = positions[[first, last]] - positions[middle]
        if one @ other < math.cos(STRAIGHT) * np.linalg.norm(one) * np.linalg.norm(other):
            raise InputError(
                f"The bonds at {target.structure.atom_name(middle)} lie on a line, where internal "
                "coordinates are singular. Use the builder tarflow_molecule."
            )


@register
def tarflow_molecule(
    shape: Shape,
    *,
    target: NamedTarget = None,
    blocks: int = 4,
    layers: int = 2,
    within_atom: tuple[int, ...] = (64,),
    net: Annotated[TransformerSize, without("prefix_tokens")] = TransformerSize(head_size=32),
    choice: Annotated[MapChoice, only("scale_bound")] = MapChoice(scale_bound=5.0),
    execution: Execution = Execution(),
    rngs: nnx.Rngs,
) -> MoleculeFlow:
    """TarFlow on Cartesian coordinates, with a token for each atom (arXiv:2502.18462).

    >>> target = flows.targets.molecule("alanine_dipeptide")
    >>> model = flows.models.tarflow_molecule(target.shape, target=target, rngs=nnx.Rngs(0))
    >>> model.latent_shape
    (22, 3)

    Args:
        shape: (atoms, 3).
        target: `flows.targets.molecule(...)`.
        blocks: the number of autoregressive blocks, in alternating order.
        layers: the depth of each block's transformer.
        within_atom: the hidden widths of a masked MLP in each block, through which an atom's three
            coordinates depend on each other.
    """
    target = check_molecule(target, shape)
    check_positive(blocks=blocks, layers=layers, within_atom=len(within_atom))
    past = Conditioning(size=within_atom[0], standardize=False)

    def block(index: int) -> Bijector:
        sizes = 3, 3 * choice.map.num_params + past.size, shape[:1]
        transformer = net.transformer(*sizes, execution, layers=layers, causal=True, rngs=rngs)
        within = masked_layer(
            choice.map, 3, False, hidden=within_atom, conditioning=past, rngs=rngs
        )
        return TokenAutoregressive(
            choice.map, transformer, reverse=index % 2 == 1, start_token=True, within=within
        )

    spread = target.centroid_std * math.sqrt(shape[0])
    stack = Stack(map(block, range(blocks)), scan=execution.scan)
    return MoleculeFlow(Normal(shape), Chain([Rescale(spread), stack]), target)

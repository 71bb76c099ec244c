"""The task `molecule`: the figures by which Boltzmann generators are compared."""

import logging
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Bool, Float

from flows.aliases import Json
from flows.core.model import Model
from flows.errors import InputError, RunError
from flows.evaluation.reweighting import Reweighted, weigh
from flows.evaluation.room import check_room, sample_bytes
from flows.evaluation.tasks import Result, register
from flows.molecules import Molecule, read_trajectory
from flows.molecules.target import check_molecule
from flows.molecules.trajectories import Frames, check_frames

Values = Float[np.ndarray, " n"]
# The basin of positive φ ends at this barrier. Beyond it lies the edge of the extended basin.
POSITIVE_PHI = (0.0, math.radians(130))
# Papers drop this share of the largest weights, which flatters the effective fraction.
DROPPED = 0.002
# A trajectory's errors come from this many stretches of it.
STRETCHES = 10
# A basin needs this many effective samples for a free energy.
FEWEST_IN_BASIN = 10
# Distances compare this many points. Matching torsions takes the cube of it.
COMPARED = 2000


@register
def molecule(model: Model, data: Any = None, *, num: int = 20_000, seed: int = 0) -> Result:
    """Weighs a molecule's samples, and compares them with a reference trajectory.

    Where the weights give no reliable estimates, those are None and "no_estimates" says why.
    `per_example` has the "samples", their "log_weights", and their "energies" and "torsions" with
    those of the reference.

    >>> target = flows.targets.molecule("alanine_dipeptide")
    >>> sizes = {"layers": 1, "stiff_layers": 1, "stiff_hidden": (8,)}
    >>> model = flows.models.smooth_molecule((22, 3), target=target, **sizes, rngs=nnx.Rngs(0))
    >>> _ = flows.molecules.simulate(target, "brief", nanoseconds=0.01, equilibration=0, replicas=1)
    >>> flows.initialize(model, flows.molecules.read_trajectory("brief", target))
    >>> flows.evaluation.molecule(model, "brief", num=100)["mirror_images"]["samples"]
    0.0

    Args:
        data: the reference: a trajectory's path, or its frames in their order. None leaves it out.
    """
    target = check_molecule(model.target)
    check_room(sample_bytes(model), num=num)
    frames = None if data is None else _frames(data, target)
    weighted = weigh(model, target, jax.random.key(seed), num, None)
    arrays = {"samples": weighted.samples, "log_weights": weighted.log_weights}
    arrays |= _observed(target, weighted.samples)
    inverted = np.asarray(target.structure.inverted(weighted.samples))
    is_mirrored = inverted[:, target.structure.is_stereocentre].any(1)
    result: Json = {
        "count": num,
        "effective_fraction": weighted.effective_fraction,
        "effective_fraction_without_largest": _without_largest(weighted),
        "tail": weighted.tail,
        "mirror_images": {
            "samples": float(is_mirrored.mean()),
            "reweighted": float(weighted.weights @ is_mirrored),
        },
    }
    result |= _estimates(target, weighted, arrays)
    if frames is not None:
        seen = _observed(target, frames)
        arrays |= {f"reference_{name}": values for name, values in seen.items()}
        result["reference"] = _of_reference(target, seen)
        weights = None if "no_estimates" in result else weighted.weights
        result["distances"] = _distances(arrays, seen, weights, np.random.default_rng(seed))
    arrays["residues"] = np.array(list(target.structure.backbone), str)
    return Result(result | {"seed": seed}, arrays)


def _frames(data: Any, target: Molecule) -> Frames:
    if isinstance(data, str | os.PathLike):
        frames = read_trajectory(data, target)
    elif (frames := np.asarray(data, np.float32)).shape[1:] != target.shape:
        raise InputError(f"Give frames of shape (n, {target.shape[0]}, 3), not {frames.shape}.")
    else:
        check_frames(frames, target.structure, "the reference")
    if len(frames) < STRETCHES:
        raise InputError(f"A reference needs {STRETCHES} frames or more, not {len(frames)}.")
    return frames


def _observed(target: Molecule, x: Frames) -> dict[str, np.ndarray]:
    energies = np.asarray(jax.vmap(target.energy)(jnp.asarray(x)), np.float64)
    return {"energies": energies, "torsions": np.asarray(target.structure.backbone_angles(x))}


def _without_largest(weighted: Reweighted) -> float | None:
    kept = np.argsort(weighted.log_weights)[: math.ceil((1 - DROPPED) * weighted.runs)]
    if np.isneginf(weighted.log_weights[kept]).all():
        return None
    return Reweighted(weighted.samples[kept], weighted.log_weights[kept]).effective_fraction


def _in_positive_basin(torsions: Float[np.ndarray, "n residues 2"]) -> Bool[np.ndarray, "_ n"]:
    phi = torsions[:, :, 0].T
    return (phi > POSITIVE_PHI[0]) & (phi < POSITIVE_PHI[1])


def _free_energy(share: float, error: float) -> Json:
    """That of the positive basin less that of the rest, in kT, from the basin's share."""
    value, slope = math.log((1 - share) / share), 1 / (share * (1 - share))
    return {"value": value, "standard_error": error * slope}


def _estimates(target: Molecule, weighted: Reweighted, arrays: dict[str, np.ndarray]) -> Json:
    try:
        log_z = weighted.log_z
    except RunError as error:
        logging.getLogger("flows").warning("%s", error)
        return {"log_z": None, "energy": None, "free_energy": None, "no_estimates": str(error)}

    def mean(values: np.ndarray) -> tuple[float, float]:
        found = Reweighted(values, weighted.log_weights).mean()
        return float(found.value), float(found.error)

    def is_sampled(inside: Bool[np.ndarray, " n"]) -> bool:
        weights = weighted.weights[inside]
        return weights.sum() ** 2 > FEWEST_IN_BASIN * (weights**2).sum()

    basins = zip(target.structure.backbone, _in_positive_basin(arrays["torsions"]), strict=True)
    free = {
        name: _free_energy(*mean(1.0 * basin)) if is_sampled(basin) and is_sampled(~basin) else None
        for name, basin in basins
    }
    names = ("value", "standard_error")
    return {
        "log_z": dict(zip(names, log_z, strict=True)),
        "energy": dict(zip(names, mean(arrays["energies"]), strict=True)),
        "free_energy": free,
    }


def _of_reference(target: Molecule, seen: dict[str, np.ndarray]) -> Json:
    def stretches(values: np.ndarray) -> Values:
        return np.array([part.mean() for part in np.array_split(values, STRETCHES)])

    def mean(values: np.ndarray) -> tuple[float, float]:
        return float(values.mean()), float(scipy.stats.sem(stretches(values)))

    def is_sampled(inside: Bool[np.ndarray, " n"]) -> bool:
        # One or two visits say nothing of a basin's share, nor of that share's error.
        return bool(np.count_nonzero(stretches(inside)) >= 3)

    basins = zip(target.structure.backbone, _in_positive_basin(seen["torsions"]), strict=True)
    free = {
        name: _free_energy(*mean(basin)) if is_sampled(basin) and is_sampled(~basin) else None
        for name, basin in basins
    }
    energy = dict(zip(("value", "standard_error"), mean(seen["energies"]), strict=True))
    return {"count": len(seen["energies"]), "energy": energy, "free_energy": free}


def _distances(
    drawn: dict[str, np.ndarray],
    seen: dict[str, np.ndarray],
    weights: Values | None,
    rng: np.random.Generator,
) -> Json:
    """Wasserstein-2 distances to the reference. That between its halves shows the noise."""
    frames, samples = len(seen["energies"]), len(drawn["energies"])
    count = min(COMPARED, frames // 2, samples)
    first, second = (
        rng.choice(half, count, replace=False) for half in np.array_split(np.arange(frames), 2)
    )
    whole = rng.choice(frames, count, replace=False)
    resampled = None if weights is None else rng.choice(samples, count, p=weights)
    found: Json = {"count": count}
    for name, distance in (("energies", line_distance), ("torsions", torus_distance)):
        ours, theirs = drawn[name], seen[name]
        if ours.size:
            found[name] = {
                "samples": distance(ours[:count], theirs[whole]),
                "reweighted": None if weights is None else distance(ours[resampled], theirs[whole]),
                "reference_halves": distance(theirs[first], theirs[second]),
            }
    return found


def line_distance(one: Values, other: Values) -> float:
    """The Wasserstein-2 distance between equally many numbers."""
    return math.sqrt(np.mean((np.sort(one) - np.sort(other)) ** 2))


def torus_distance(one: Float[np.ndarray, "n ..."], other: Float[np.ndarray, "n ..."]) -> float:
    """The Wasserstein-2 distance between equally many sets of angles, in radians."""
    costs = np.zeros((len(one), len(other)))
    for ours, theirs in zip(
        one.reshape(len(one), -1).T, other.reshape(len(one), -1).T, strict=True
    ):
        costs += ((ours[:, None] - theirs + math.pi) % (2 * math.pi) - math.pi) ** 2
    return math.sqrt(costs[scipy.optimize.linear_sum_assignment(costs)].mean())

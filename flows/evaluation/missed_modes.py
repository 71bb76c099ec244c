"""Reweighting, with a search for the modes that the model has missed."""

import dataclasses
import math
import warnings
from typing import Any, TypeGuard

import jax
import numpy as np
import scipy
from jaxtyping import Array, Float, Key

from flows.bases import Normal
from flows.core import arguments, spaces
from flows.core.context import Cond
from flows.core.flow import Flow
from flows.core.model import Model
from flows.core.target import LogDensity, as_target, confined, log_densities, scores
from flows.errors import RunError
from flows.evaluation import annealing
from flows.evaluation.reweighting import ModeCheck, Reweighted, weigh
from flows.molecules import Molecule
from flows.sampling.broad import broad_start
from flows.sampling.latent import LatentSpace, box_of_flow, limits_of
from flows.sampling.outskirts import search_outskirts
from flows.sampling.refit import tune_with_refits
from flows.sampling.smc import CHUNK, Annealer

PARTICLES, OVERLAP, MAX_MOVES = 4096, 0.8, 8
# A missed share of the mass, or a difference in log Z, below this draws no warning.
TOLERANCE = 0.01
# The search around a flow takes this many points for each of its samples.
OUTSKIRTS = 8
ADVICE = "Do not trust the estimates; flows.fit_sampler trains a model that covers modes."


def reweight(
    model: Model,
    log_density: LogDensity,
    key: jax.Array,
    n: int = 10_000,
    cond: Cond = None,
    *,
    check: bool = True,
) -> Reweighted:
    """`flows.reweight` for a JAX function. Its check anneals, and searches around the model."""
    result = weigh(model, log_density, key, n, cond)
    if not check:
        return result
    found = _check(model, log_density, check_key(key, n, 1), result, cond)
    if found.verdict != "missed" and _has_normal_latents(model) and _is_one(model, cond):
        space = LatentSpace.of(model, log_density, cond)
        found = _with_outskirts(found, space, check_key(key, n, 2), result)
    return with_check(result, found)


def check_key(key: jax.Array, n: int, search: int) -> Key[Array, ""]:
    """The key of one search, from a user's key for all `n` samples or for each."""
    own = arguments.one_key(key.ravel()[0] if np.shape(key) == (n,) else key)
    return jax.random.fold_in(own, search)


def with_check(result: Reweighted, found: ModeCheck) -> Reweighted:
    if found.verdict in ("missed", "disagrees"):
        warnings.warn(found.reason, stacklevel=3)
    return dataclasses.replace(result, check=found)


def _check(
    model: Model, log_density: LogDensity, key: Key[Array, ""], result: Reweighted, cond: Cond
) -> ModeCheck:
    if isinstance(log_density, Molecule):
        reason = "No broad start reaches a molecule. Compare with replica exchange instead."
        return ModeCheck("not run", reason)
    limits = limits_of(model) if isinstance(model, Flow) else None
    if limits is None and model.space != spaces.REAL:
        return ModeCheck("not run", f"There is no broad start for this model of {model.space}.")
    target = as_target(log_density, result.samples.shape[1:])
    if isinstance(model, Flow):
        box = box_of_flow(model)
        target = confined(target, box.low, box.high)
    try:
        jax.eval_shape(lambda x: scores(target, x), result.samples[:1])
    except (ValueError, TypeError, NotImplementedError) as error:
        return ModeCheck("not run", f"JAX cannot differentiate the target: {error}")
    first, second = jax.random.split(key)
    try:
        start, spent = broad_start(target, first, result.samples)
        annealer = Annealer(LatentSpace(start, None, target), second, MAX_MOVES, spent + PARTICLES)
        stages = tune_with_refits(annealer, CHUNK, OVERLAP)[0]
        annealed = annealing.run(annealer, stages, PARTICLES, resample=True)
    except RunError as error:
        return ModeCheck("disagrees", f"The check for missed modes failed. {error}")
    values = np.asarray(jax.jit(lambda x: log_densities(target, x))(annealed.samples))
    return compare(model, result, annealed, values, cond)


def compare(
    model: Model,
    result: Reweighted,
    annealed: annealing.Annealed,
    log_target: Float[np.ndarray, " n"],
    cond: Cond,
) -> ModeCheck:
    """The verdict on a model's `result`, given the target's log-density at annealed samples."""
    unseen = None
    if isinstance(model, Flow):
        count = len(result.samples)
        rows = np.arange(len(log_target)) % count
        conds = jax.tree.map(lambda each: each[rows], model.check_cond(cond, (count,)))
        with np.errstate(invalid="ignore"):
            log_weights = log_target - np.asarray(model.log_prob(annealed.samples, conds))
        # A model that overflows to NaN at a point does not cover it.
        unseen = ~(log_weights <= result.log_weights.max() + TOLERANCE)
    return _compare(result, annealed, unseen)


def _has_normal_latents(model: Model) -> TypeGuard[Flow]:
    return isinstance(model, Flow) and type(model.base) is Normal and model.base.variance is None


def _is_one(model: Flow, cond: Cond) -> bool:
    """Whether all samples share one condition."""
    if model.conditioning is None:
        return cond is None
    return not model.conditioning or model.conditioning.batch_shape(cond) in ((), (1,))


def _with_outskirts(
    check: ModeCheck, space: LatentSpace, key: Key[Array, ""], result: Reweighted
) -> ModeCheck:
    """The check, after a search that shares nothing with the annealer of `fit_sampler`."""
    count = OUTSKIRTS * len(result.samples)
    outskirts = search_outskirts(space, key, count, result.log_weights.max() + TOLERANCE)
    share = float(scipy.special.expit(outskirts.log_mass - result.unchecked_log_z().value))
    check = check._replace(evaluations=check.evaluations + count)
    if share <= _harmless_share(result):
        return check
    reason = f"{_missed(share, outskirts.point)} {ADVICE}"
    return check._replace(verdict="missed", reason=reason, missed_share=share)


def _harmless_share(result: Reweighted) -> float:
    """Mass that no sample has seen is harmless only where a reliable interval allows for it."""
    return max(TOLERANCE, 2 * result.unchecked_log_z().error if _is_reliable(result) else 0)


def _missed(share: float, point: Float[np.ndarray, "*event"]) -> str:
    where = np.array2string(point.ravel(), precision=3, threshold=12)
    return f"The model has missed about {share:.0%} of the target's mass, such as near {where}."


def _compare(result: Reweighted, annealed: annealing.Annealed, unseen: Any) -> ModeCheck:
    ours, theirs = result.unchecked_log_z(), annealed.unchecked_log_z()
    share = None if unseen is None else float(annealed.weights @ unseen)
    both = (
        f"Annealing from a broad start gives log Z = {theirs.value:.3f} ± {theirs.error:.3f}, and "
        f"the model's samples {ours.value:.3f} ± {ours.error:.3f}."
    )
    margin = max(TOLERANCE, annealing.SIGNIFICANCE * math.hypot(ours.error, theirs.error))
    if share is not None and share > _harmless_share(result):
        point = annealed.samples[np.argmax(annealed.weights * unseen)]
        verdict, reason = "missed", f"{_missed(share, point)} {both} {ADVICE}"
    elif theirs.value > ours.value + margin:
        verdict, reason = "missed", f"The model has missed some of the mass. {both} {ADVICE}"
    elif not (_is_reliable(annealed) and _is_reliable(result)):
        verdict, reason = "inconclusive", f"{both} The weights of one of them are not reliable."
    elif theirs.value < ours.value - margin:
        verdict, reason = "disagrees", f"{both} Annealing missed some mass, and confirms nothing."
    else:
        verdict, reason = "agrees", both
    return ModeCheck(verdict, reason, theirs, share, annealed.evaluations)


def _is_reliable(result: Reweighted) -> bool:
    try:
        result.check_weights()
    except RunError:
        return False
    return True

"""Draws from a prior that is cut down to where a posterior has its mass (arXiv:2210.04815)."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from flows.bijectors import Bounds
from flows.core.context import Cond
from flows.errors import RunError
from flows.inference.chart import Points, Values
from flows.inference.starts import FlowStart, Prior
from flows.models.simulation.flow import SimulatorFlow

# The region leaves out this share of the posterior's mass.
LEFT_OUT = 1e-4
BATCH_SIZE, MAX_BATCHES = 2**15, 256
# The threshold is a quantile of this many batches.
THRESHOLD_BATCHES = 4
# The candidates are worth this many times the points that are chosen from them.
SURPLUS = 4


class Region:
    """Where a posterior's density is above a threshold, and a wider flow that covers all of it.

    Rejection from the prior alone would never end where the region is a tiny part of it.
    """

    def __init__(self, model: SimulatorFlow, observed: Cond, rng: np.random.Generator):
        wide, size = model.unscreened(), model.event_shape[0]
        # This gives normal latents the variance of points that fill the region's ball evenly.
        factor = math.sqrt(scipy.stats.chi2.isf(LEFT_OUT, size) / (size + 2))
        wide.summarised.widen(factor * model.summarised.widening)
        self.posterior, self.wide = (
            FlowStart(model.unscreened(), observed),
            FlowStart(wide, observed),
        )
        batches = (self.posterior.draw(rng, BATCH_SIZE) for _ in range(THRESHOLD_BATCHES))
        self.threshold = np.quantile([self.posterior.log_prob(x) for x in batches], LEFT_OUT)


class Truncated(NamedTuple):
    """Points, and the share of the prior's mass in which they lie."""

    theta: Points
    acceptance: float


def draw_truncated(
    prior: Prior, box: Bounds, region: Region | None, count: int, rng: np.random.Generator
) -> Truncated:
    """`count` points of the prior inside the box and the region, by importance resampling."""
    points, weights, total, squares = list[Points](), list[Values](), 0.0, 0.0
    while len(points) < MAX_BATCHES and total**2 <= SURPLUS * count * squares:
        x, weight = _candidates(prior, box, region, rng)
        points.append(x[weight > 0])
        weights.append(weight[weight > 0])
        total, squares = total + weight.sum(), squares + (weight**2).sum()
    if total**2 <= count * squares:
        raise RunError(
            f"Too few of {len(points) * BATCH_SIZE:,} points lie where the prior, the bounds and "
            f"the posterior all have mass, to draw {count} from them."
        )
    # Evenly spaced places take no point twice unless its weight calls for that.
    places = (np.arange(count) + rng.random()) / count
    ends = np.cumsum(np.concatenate(weights))
    chosen = np.concatenate(points)[np.searchsorted(ends, places * ends[-1])]
    return Truncated(rng.permutation(chosen), min(1.0, total / (len(points) * BATCH_SIZE)))


def _candidates(
    prior: Prior, box: Bounds, region: Region | None, rng: np.random.Generator
) -> tuple[Points, Values]:
    """Points, and the truncated prior's density over the one that drew them."""
    if region is None:
        x = prior.draw(rng, BATCH_SIZE)
    else:
        halves = [start.draw(rng, BATCH_SIZE // 2) for start in (prior, region.wide)]
        x = rng.permutation(np.concatenate(halves))
    inside = (np.isfinite(x) & (x >= box.low) & (x <= box.high)).all(1)
    if region is None:
        return x, inside.astype(float)
    x = np.where(inside[:, None], x, x[inside.argmax()])
    log_prior = prior.log_prob(x)
    inside &= np.isfinite(log_prior) & (region.posterior.log_prob(x) > region.threshold)
    log_ratio = np.where(inside, log_prior, 0) - region.wide.log_prob(x)
    return x, np.where(inside, 2 * scipy.special.expit(log_ratio), 0)

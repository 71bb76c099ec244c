"""The posterior of one observation, from rounds of simulations that close in on it."""

import dataclasses
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import ArrayLike

from flows.aliases import Examples, Keywords, Option
from flows.core.ragged import with_gaps
from flows.errors import InputError, check_count
from flows.evaluation.draws import Draws
from flows.inference.chart import Points
from flows.inference.posterior_training import fit_posterior
from flows.inference.simulations import Observations
from flows.inference.simulator import Function, Outputs, Simulator
from flows.inference.starts import Prior
from flows.inference.truncation import Region, draw_truncated
from flows.inference.workers import BATCH_SIZE
from flows.models.building import BoundsPair
from flows.models.simulation.embedding import Network
from flows.models.simulation.flow import SimulatorFlow
from flows.models.simulation.posterior import RAGGED, posterior
from flows.models.simulation.screen import FEWEST, MIN_P_VALUE

TRAINING = ("steps", "validation")


@dataclasses.dataclass(frozen=True)
class Rounds:
    """What `fit_rounds` has found.

    Attributes:
        model: the posterior's flow, which takes `observed` as its condition and refuses any other.
        theta, x: all simulations, the failed ones included.
        acceptance: for each round, the share of the prior's mass that it drew from.
        failed: for each round, how many simulations failed.
        p_value: of the observation, among the first round's simulations.
    """

    model: SimulatorFlow
    observed: Examples
    theta: Points
    x: Outputs
    acceptance: tuple[float, ...]
    failed: tuple[int, ...]
    p_value: float
    names: tuple[str, ...] | None
    periods: dict[int, float]

    def draws(self, key: ArrayLike, n: int = 10_000) -> Draws:
        """Samples of the posterior, with the prior's names."""
        x = np.asarray(self.model.sample(key, n, self.observed), np.float64)
        return Draws(x, self.names, periods=self.periods)


def fit_rounds(
    prior: Any,
    simulator: Function | Simulator,
    observed: Examples,
    *,
    simulations: int = 10_000,
    rounds: int = 4,
    bounds: BoundsPair = None,
    periodic: Sequence[int | str] = (),
    embedding: str | Network = "mlp",
    min_p_value: float = MIN_P_VALUE,
    seed: int = 0,
    progress: bool | None = None,
    **options: Option,
) -> Rounds:
    """Trains the posterior of one observation, and simulates only where that has mass.

    Each round draws from the prior within the last posterior's region, and trains a new flow on
    the simulations of all rounds (arXiv:2210.04815).

    >>> from scipy import stats
    >>> tiny = {"simulations": 100, "rounds": 1, "steps": 2, "layers": 1, "hidden": (2,)}
    >>> found = flows.fit_rounds([stats.norm()], lambda a, rng: rng.normal(a), [0.5], **tiny)
    >>> found.acceptance, found.failed
    ((1.0,), (0,))

    Args:
        prior: as `flows.fit_sampler` takes it.
        simulator: a function of one point and a `numpy.random.Generator`, or a `flows.Simulator`.
        simulations: their number in all rounds together.
        bounds, periodic: as in `flows.fit_sampler`. The prior's support gives bounds too.
        min_p_value: an observation whose p-value after the first round is lower is refused.
        embedding, options: further arguments of `flows.fit_posterior`.
    """
    check_count(simulations=simulations, rounds=rounds)
    if simulations < rounds * FEWEST or not 0 <= min_p_value < 1:
        raise InputError(
            f"Each of {rounds} rounds needs {FEWEST} or more `simulations`, and `min_p_value` must "
            f"be from 0 to below 1, not {simulations} and {min_p_value}."
        )
    start, rng = Prior(prior), np.random.default_rng(seed)
    box = start.box(bounds, periodic)
    if not isinstance(simulator, Simulator):
        simulator = Simulator(simulator, progress=progress)
    sizes = {name: value for name, value in options.items() if name not in TRAINING}
    _check_before_simulating(start.size, observed, embedding, sizes)
    fitting: Keywords = {"bounds": (box.low, box.high), "periodic": box.periodic, **options}
    fitting |= {"embedding": embedding, "seed": seed, "progress": progress}

    theta, x, region = np.zeros((0, start.size)), Outputs(), None
    acceptance, failed = list[float](), list[int]()
    for number, rows in enumerate(np.array_split(np.arange(simulations), rounds), 1):
        drawn = draw_truncated(start, box, region, len(rows), rng)
        theta = np.concatenate([theta, drawn.theta])
        x += simulator.run(drawn.theta[:BATCH_SIZE], rng)
        _check_shape(observed, x, embedding in RAGGED)
        x += simulator.run(drawn.theta[BATCH_SIZE:], rng)
        kept = Observations(x, embedding in RAGGED).succeeded
        acceptance.append(drawn.acceptance)
        failed.append(len(x) - len(kept) - sum(failed))
        logging.getLogger("flows").info(
            "Round %d drew from %.3g of the prior's mass, and %d of its simulations failed.",
            *(number, acceptance[-1], failed[-1]),
        )
        if len(kept) < FEWEST:
            raise InputError(f"Only {len(kept)} of {len(x)} simulations succeeded. Run more.")
        model = fit_posterior(theta[kept], [x[row] for row in kept], **fitting)
        if number == 1:
            p_value = _screened(model, observed, min_p_value)
        region = Region(model, observed, rng) if number < rounds else None
    if sum(failed):
        warnings.warn(
            f"{sum(failed)} of {len(x)} simulations failed, and were left out.", stacklevel=2
        )
    model.summarised.screen.accept_only(model.features(observed))
    figures = tuple(acceptance), tuple(failed), p_value
    return Rounds(model, observed, theta, x, *figures, start.names, box.periods)


def _check_before_simulating(
    size: int, observed: Examples, embedding: str | Network, sizes: Keywords
) -> None:
    """Raises the errors that would otherwise come only after a costly round."""
    if observed is None or np.isinf(values := with_gaps(observed, "`observed`")).any():
        raise InputError("`observed` must be one observation, with finite values.")
    shape = values.shape or (1,)
    model = nnx.eval_shape(
        lambda: posterior((size,), observed=shape, embedding=embedding, **sizes, rngs=nnx.Rngs(0))
    )
    model.conditioning.check(observed, ())


def _check_shape(observed: Examples, x: Outputs, ragged: bool) -> None:
    own = np.shape(observed) or (1,)
    for one in x:
        if one is not None and one.size and np.isfinite(one).all():
            simulated = one.shape or (1,)
            if len(simulated) != len(own) or simulated[ragged:] != own[ragged:]:
                raise InputError(f"`observed` has shape {own}, but a simulation has {simulated}.")


def _screened(model: SimulatorFlow, observed: Examples, min_p_value: float) -> float:
    p_value = model.p_value(observed).item()
    if p_value < min_p_value:
        raise InputError(
            f"The observation is unlike all simulations from the prior (p = {p_value:.1g}), so "
            "further rounds would close in on a wrong answer. Check its units, the simulator and "
            "the prior. `min_p_value=0` turns this test off."
        )
    return p_value

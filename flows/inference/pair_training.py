"""Trains a flow of one half of each simulation, given the other half."""

import hashlib
import math
import numbers
from collections.abc import Callable

import numpy as np
import optax
from flax import nnx

from flows.bijectors import MaskedAutoregressive, Spline
from flows.core.dataset import Batch, DataInfo, Dataset, Indices, Seeds
from flows.data.batches import hold_out, ordered_batches
from flows.errors import InputError
from flows.inference.simulations import VALUES
from flows.models.simulation.flow import SimulatorFlow
from flows.training.centring import choose_offsets
from flows.training.data_checks import check_arrays
from flows.training.fit import fit
from flows.training.optimizer import muon, schedule

Read = Callable[[Indices], np.ndarray]
BATCH_SIZE, LEARNING_RATE = 256, 1.5e-2
# With less decay the flow learns its simulations by heart, and with more it blurs fine detail.
# Beyond this many simulations it shrinks, so that the weights remember as many passes over them.
WEIGHT_DECAY, USUAL_SIMULATIONS = 0.1, 10_000
# By default, training passes over the simulations this many times.
EPOCHS = 80
# Splines that narrow a density leave a trace of its mass over their whole range, which multiplies
# its deviation. They wait for this share of the steps, so that the affine layer does the narrowing.
SPLINES_WAIT = 0.3
# Training ends after this many validations without progress, beyond those of that wait.
PATIENCE = 10


class Pairs(Dataset):
    """A model's examples and conditions at the `rows` of the simulations, less its offsets."""

    def __init__(self, model: SimulatorFlow, examples: Read, conditions: Read, rows: Indices):
        self.model, self.examples, self.conditions, self.rows = model, examples, conditions, rows
        self.info = DataInfo("vector", model.event_shape)

    def __len__(self) -> int:
        return len(self.rows)

    def raw(self, rows: Indices) -> tuple[np.ndarray, np.ndarray]:
        """The examples and the conditions in the user's own terms."""
        return self.examples(self.rows[rows]), self.conditions(self.rows[rows])

    def centred(self, rows: Indices) -> tuple[np.ndarray, np.ndarray]:
        x, cond = self.raw(rows)
        offsets = self.model.offsets
        return (offsets.from_data(x), offsets.from_cond(cond)) if offsets else (x, cond)

    def take(self, rows: Indices, seeds: Seeds | None = None) -> Batch:
        x, cond = self.centred(rows)
        return {"x": x, "cond": self.model.conditioning.check(cond, (len(rows),))}

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for batch in ordered_batches(self, BATCH_SIZE):
            digest.update(batch["x"].tobytes() + batch["cond"].tobytes())
        return digest.hexdigest()[:16]

    def record(self, rng: np.random.Generator) -> None:
        """Shows the conditions to the trained model's screen."""
        screen = self.model.summarised.screen
        screen.fit(lambda rows: self.model.features(self.raw(rows)[1]), len(self), rng)


def train_on_pairs(
    pairs: Pairs, steps: int | None, validation: float, seed: int, progress: bool | None
) -> Indices:
    """Trains the pairs' model, and returns the rows that were held out, in random order."""
    if not isinstance(validation, numbers.Real):
        raise InputError(f"validation must be a share or count of simulations, not {validation!r}.")
    model, rng = pairs.model, np.random.default_rng(seed)
    train, held_out = hold_out(pairs, validation, seed)
    count = max(BATCH_SIZE, VALUES // math.prod(model.conditioning.vector_shape))
    sample = rng.permutation(len(pairs))[:count]
    if offsets := choose_offsets(model, *pairs.raw(sample)):
        model.set_offsets(offsets)
    check_arrays(model.centred(), *pairs.centred(sample))
    steps = max(1000, EPOCHS * len(pairs) // BATCH_SIZE) if steps is None else steps
    decay = WEIGHT_DECAY * min(1, USUAL_SIMULATIONS / len(pairs))
    eval_every, wait = max(10, len(pairs) // BATCH_SIZE), int(SPLINES_WAIT * steps)
    held = _held(_splines(model.centred()), wait)
    fit(
        model.centred(),
        train,
        steps=steps,
        batch_size=BATCH_SIZE,
        optimizer=optax.chain(held, _optimizer(steps, decay), held),
        validation=held_out,
        eval_every=eval_every,
        patience=PATIENCE + wait // eval_every,
        seed=seed,
        progress=progress,
    )
    return rng.permutation(held_out.rows)


def _splines(model: SimulatorFlow) -> tuple[str, ...]:
    """How the names of the spline layers' arrays begin."""
    return tuple(
        "/".join(map(str, path)) + "/"
        for path, part in nnx.iter_modules(model)
        if isinstance(part, MaskedAutoregressive) and isinstance(part.elementwise, Spline)
    )


def _held(prefixes: tuple[str, ...], steps: int) -> optax.GradientTransformation:
    """Sets the updates of some arrays to zero for the first `steps`."""
    return optax.masked(
        optax.scale_by_schedule(lambda step: step >= steps),
        lambda weights: {name: name.startswith(prefixes) for name in weights},
    )


def _optimizer(steps: int, decay: float) -> optax.GradientTransformation:
    """Muon, with a decay of the kernels alone, because a scale's would depend on the units."""
    rate = schedule(steps, LEARNING_RATE, final=0.0, warmup=0.05, decay=None)
    shrink = optax.add_decayed_weights(
        lambda step: -decay * rate(step),
        mask=lambda weights: {name: name.endswith("/kernel") for name in weights},
    )
    return optax.chain(muon(steps, learning_rate=LEARNING_RATE, weight_decay=0.0), shrink)

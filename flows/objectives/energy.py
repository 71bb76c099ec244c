"""Training a flow on an unnormalised density."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from flows.aliases import PyTree
from flows.core import spaces
from flows.core.capabilities import HasLayers, require
from flows.core.context import Context, Stream, fold_keys
from flows.core.dataset import Batch, Dataset, WithExtraArrays
from flows.core.flow import Flow
from flows.core.likelihood import maximum_likelihood
from flows.core.objective import (
    Keys,
    Losses,
    Objective,
    Progress,
    check_untracked,
    is_used,
    mean_square,
    register,
)
from flows.core.target import LogDensity, check_space, log_densities, scores
from flows.errors import InputError
from flows.nets.attention_choice import attention_backend

# Cooling starts at this multiple of the target's log-density.
FIRST_SHARPNESS = 0.1
# The forces of this many examples are computed at a time.
_BATCH_SIZE = 1024


@register
def reverse_kl(
    log_density: LogDensity,
    *,
    weight: float = 1.0,
    likelihood_weight: float = 0.0,
    force_weight: float = 0.0,
    cooling: float = 0.0,
) -> Objective:
    """The loss E_q[log q(x) - log_density(x)] / D over the flow's own samples, which needs no data.

    >>> model = flows.models.maf((2,), layers=1, hidden=(8,), rngs=nnx.Rngs(0))
    >>> loss = flows.objectives.reverse_kl(lambda x: -x @ x / 2)
    >>> flows.fit(model, objective=loss, steps=2)["loss"].shape
    (2,)

    Args:
        log_density: a JAX function of one point; minus the energy, in units of kT.
        weight: of that loss.
        likelihood_weight: of maximum likelihood on data from the target.
        force_weight: of the mean square difference of the two log-densities' gradients, on that
            data. The flow must be smooth.
        cooling: over this share of the steps, the target cools from ten times its temperature.
            Reverse KL alone tends to lose modes, and this helps to keep them.
    """
    if not callable(log_density):
        raise InputError("reverse_kl takes a function from one point to its log-density.")
    weights = (weight, likelihood_weight, force_weight)
    if not (min(weights) >= 0 < max(weights) and 0 <= cooling <= 1):
        raise InputError(
            "No weight may be negative, one must be above 0, and cooling is from 0 to 1."
        )
    return _ReverseKL(log_density, *weights, cooling, needs_data=max(weights[1:]) > 0)


def target_checks(log_density: LogDensity, x: Float[Array, "n *event"]) -> dict[str, PyTree]:
    """What `Objective.checks` looks at where a loss applies a target to the model's samples."""
    return {
        "The model's sample": x,
        "The target's log-density at a sample": log_densities(log_density, x),
        "The target's gradient at a sample": scores(log_density, x),
    }


def _tangent_part(force: Float[Array, "*shape"], x: Float[Array, "*shape"]) -> Array:
    """Removes the part along each quaternion, which changes its length and turns no body."""
    q = x[..., -4:]
    radial = (force[..., -4:] * q).sum(-1, keepdims=True) / (q**2).sum(-1, keepdims=True)
    return force.at[..., -4:].subtract(radial * q)


@dataclasses.dataclass(frozen=True)
class _ReverseKL(Objective):
    log_density: LogDensity
    weight: float
    likelihood_weight: float
    force_weight: float
    cooling: float
    needs_data: bool = False

    traced_weights = ("weight", "likelihood_weight", "force_weight")

    def __call__(self, model: Flow, batch: Batch, keys: Keys, progress: Progress) -> Losses:
        return self._losses(model, batch, keys, progress, training=True)

    def evaluate(self, model: Flow, batch: Batch, keys: Key[Array, " n"]) -> Losses:
        return self._losses(model, batch, keys, jnp.ones(()), training=False)

    def annotate(self, dataset: Dataset, training: bool) -> Dataset:
        """Adds the target's forces, which may cost more than a step and never change."""
        if not self.force_weight or dataset.variants != 1:
            return dataset
        at = jax.jit(functools.partial(scores, self.log_density))
        pieces = np.split(np.arange(len(dataset)), range(_BATCH_SIZE, len(dataset), _BATCH_SIZE))
        forces = [np.asarray(at(dataset.take(rows)["x"] * 1.0)) for rows in pieces]
        return WithExtraArrays(dataset, {"force": np.concatenate(forces)})

    def _losses(
        self, model: Flow, batch: Batch, keys: Key[Array, " n"], progress: Array, training: bool
    ) -> Losses:
        require(model, HasLayers)
        check_space(self.log_density, model.space)
        if not is_used(self.likelihood_weight):
            check_untracked(model.base, "reverse_kl without a likelihood_weight")
        loss, metrics, updates = jnp.zeros(len(keys)), {}, {}
        if is_used(self.weight):
            x, log_prob = self._draw(model, keys, training)
            wanted = log_densities(self.log_density, x)
            cooled = jnp.minimum(progress / self.cooling, 1) if self.cooling else 1.0
            sharpness = FIRST_SHARPNESS ** (1 - cooled)
            loss += self.weight * (log_prob - sharpness * wanted) / math.prod(model.event_shape)
            metrics["log_z_bound"] = wanted - log_prob
        if is_used(self.likelihood_weight):
            own = maximum_likelihood()
            likelihood = (
                own(model, batch, keys, progress) if training else own.evaluate(model, batch, keys)
            )
            loss += self.likelihood_weight * likelihood.loss
            metrics, updates = metrics | likelihood.metrics, likelihood.updates
        if is_used(self.force_weight):
            x = jnp.asarray(batch["x"], loss.dtype)
            # Fused attention has no second derivatives.
            with attention_backend("plain"):
                force = jax.grad(lambda x: model.log_density(x, batch.get("cond"))[0].sum())(x)
            error = force - (batch["force"] if "force" in batch else scores(self.log_density, x))
            if model.space in spaces.CURVED:
                error = _tangent_part(error, x)
            metrics["force_error"] = mean_square(error)
            loss += self.force_weight * metrics["force_error"]
        return Losses(loss, metrics, updates)

    def checks(self, model: Flow, batch: Batch, keys: Key[Array, " n"]) -> dict[str, PyTree]:
        found = {}
        if is_used(self.weight):
            found = target_checks(self.log_density, self._draw(model, keys, True)[0])
        if is_used(self.force_weight):
            found["The target's gradient at the data"] = scores(self.log_density, batch["x"] * 1.0)
        return found

    def _draw(self, model: Flow, keys: Key[Array, " n"], training: bool) -> tuple[Array, Array]:
        if model.conditioning:
            raise InputError("The target takes no condition, so the flow may take none either.")
        z = model.base.sample(fold_keys(keys, Stream.LATENTS))
        ctx = Context(fold_keys(keys, Stream.OWN) if training else None)
        x, log_det = model.map(z, None, ctx, to_data=True)
        return x, model.base.log_prob(z) - log_det

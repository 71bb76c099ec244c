"""The losses of an autoencoder, and of a flow on its latents."""

import dataclasses
from typing import TYPE_CHECKING

from flax import nnx
from jaxtyping import Array, Float, Key

from flows.context import Stream, fold_keys
from flows.data.dataset import Batch
from flows.noise import add_noise
from flows.objectives.base import Losses, Objective, mean_square

if TYPE_CHECKING:
    from flows.latent_flow import LatentFlow
    from flows.models.autoencoder import Autoencoder


class Reconstruction(Objective):
    """The mean square error of images decoded from their noisy latents."""

    def __call__(
        self, model: "Autoencoder", batch: Batch, keys: Key[Array, " n"], progress: Float[Array, ""]
    ) -> Losses:
        latents = add_noise(model.latent_noise, model.encoder(batch["x"]), keys)
        return Losses(model.decoder.error(latents, batch["x"]))


@dataclasses.dataclass(frozen=True)
class LatentLikelihood(Objective):
    """The flow's own loss, plus the square error of a decoder that learns from noisy latents.

    Behind a frozen encoder the two share no parameter, so one run stands for STARFlow's two stages.
    """

    reconstruction_weight: float = 1.0

    def __call__(
        self, model: "LatentFlow", batch: Batch, keys: Key[Array, " n"], progress: Float[Array, ""]
    ) -> Losses:
        latent = model.latent_batch(batch, keys)
        losses = model.flow.objective(model.flow, latent, keys, progress)
        return self._with_coders(losses, model, latent, batch, keys)

    def evaluate(self, model: "LatentFlow", batch: Batch, keys: Key[Array, " n"]) -> Losses:
        latent = model.latent_batch(batch, keys)
        losses = model.flow.objective.evaluate(model.flow, latent, keys)
        return self._with_coders(losses, model, latent, batch, keys)

    def _with_coders(
        self,
        losses: Losses,
        model: "LatentFlow",
        latent: Batch,
        batch: Batch,
        keys: Key[Array, " n"],
    ) -> Losses:
        updates = {f"flow/{name}": value for name, value in losses.updates.items()}
        if model.decoder is None or not nnx.state(model.decoder, nnx.Param):
            return dataclasses.replace(losses, updates=updates)
        noisy = add_noise(model.flow.noise, latent["x"], fold_keys(keys, Stream.OWN))
        error = model.decoder.error(noisy, batch["x"])
        metrics = {"reconstruction": error, "latent_mean_square": mean_square(latent["x"])}
        # A posterior of learned width earns its entropy, or it would shrink to a point.
        loss = losses.loss + self.reconstruction_weight * error - latent.get("entropy", 0.0)
        return Losses(loss, losses.metrics | metrics, updates)

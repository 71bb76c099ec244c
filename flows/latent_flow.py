"""A flow on the latents of an autoencoder, which takes and draws images."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Key

from flows import arguments
from flows.context import Cond
from flows.data.dataset import Batch
from flows.execution import over_batch
from flows.flow import Flow
from flows.model import Model
from flows.nets.image_coders import ImageToLatents, LatentsToImage
from flows.objectives.base import Objective
from flows.objectives.latent import LatentLikelihood
from flows.pretrained import PretrainedAutoencoder
from flows.pretrained.encoder import Encoder


class LatentFlow(Model):
    """Images go through an encoder to `flow`, and its samples through a decoder.

    A pretrained network runs on the host, so JAX cannot trace the methods that use one.

    Args:
        flow: the density of the latents, with their noise.
        encoder: unless it is frozen, the flow's loss trains it too.
        decoder: None for the pretrained encoder's own. It is trained on noisy latents unless it
            is frozen.
    """

    def __init__(
        self,
        flow: Flow,
        encoder: ImageToLatents | PretrainedAutoencoder,
        decoder: LatentsToImage | None,
        event_shape: tuple[int, ...],
        bits: int,
    ):
        self.flow, self.encoder, self.decoder = flow, encoder, decoder
        self.event_shape, self.bits, self.conditioning = event_shape, bits, flow.conditioning
        self.objective = LatentLikelihood()

    @property
    def likelihood_kind(self) -> str:
        return "density of noised latents"

    @property
    def encoders(self) -> tuple[Encoder, ...]:
        own = (self.encoder,) if isinstance(self.encoder, Encoder) else ()
        return (*super().encoders, *own)

    @property
    def training_encoders(self) -> tuple[Encoder, ...]:
        return self.flow.training_encoders

    def log_prob(self, x: ArrayLike, cond: Cond = None, key: Any = None) -> Float[Array, "*batch"]:
        """The log-density of the images' latents, not of the images. A `key` adds their noise."""
        return self.flow.log_prob(self._scored(x, key), cond, key)

    def sample(self, key: Any, n: int, cond: Cond = None, **options: Any) -> Any:
        """Decodes `flow.sample` with these options."""
        drawn = self.flow.sample(key, n, cond, **options)
        if options.get("report"):
            return self.to_images(drawn[0]), drawn[1]
        return self.to_images(drawn)

    def classify(
        self, x: ArrayLike, cond: Cond = None, key: Any = None, *, method: str = "bayes"
    ) -> Float[Array, "*batch classes"]:
        """log p(class | latents), as in `Flow.classify`."""
        return self.flow.classify(self._scored(x, key), cond, key, method=method)

    def to_latents(self, x: ArrayLike) -> Float[Array, "*batch rows columns channels"]:
        """The autoencoder's latents of images, which are the data of `flow`."""
        flat, batch = arguments.flatten_events(x, self.event_shape, "x")
        if isinstance(self.encoder, Encoder):
            latents = self.encoder.encode(np.asarray(flat), self.bits or 8)
            return jnp.asarray(latents.reshape(*batch, *self.flow.event_shape))
        return over_batch(_encode, self, flat, batch)

    def to_images(self, latents: ArrayLike) -> Float[Array, "*batch height width channels"]:
        """Decodes latents to unclipped pixel levels."""
        flat, batch = arguments.flatten_events(latents, self.flow.event_shape, "latents")
        if self.decoder is not None:
            return over_batch(_decode, self, flat, batch)
        assert isinstance(self.encoder, PretrainedAutoencoder)
        images = self.encoder.decode(np.asarray(flat), self.event_shape[2], self.bits or 8)
        return jnp.asarray(images.reshape(*batch, *self.event_shape))

    def latent_batch(self, batch: Batch, keys: Key[Array, " n"] | None) -> Batch:
        """A batch as `flow` takes it. The `keys` are for an encoder that draws its latents."""
        if isinstance(self.encoder, Encoder):
            return batch | {"x": batch[self.encoder.key]}
        return batch | {"x": self.encoder(batch["x"])}

    def default_objective(self) -> Objective:
        return self.objective

    def _scored(self, x: ArrayLike, key: Any) -> Float[Array, "*batch rows columns channels"]:
        return self.to_latents(x)


def _encode(model: Any, x: Array, shared: None) -> Array:
    return model.latent_batch({"x": x}, None)["x"]


def _decode(model: Any, latents: Array, shared: None) -> Array:
    return model.decoder(latents)

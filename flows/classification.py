"""log p(class | x) from a class-conditional flow. `vector` is any other condition."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flows.bijectors.base import Values
from flows.context import Cond

if TYPE_CHECKING:
    from flows.flow import Flow


def by_bayes(model: "Flow", x: Values, vector: Cond) -> Float[Array, "n classes"]:
    assert model.conditioning is not None
    labels = jnp.arange(model.conditioning.num_classes)
    scores = jax.lax.map(lambda label: _score(model, x, jnp.full(len(x), label), vector), labels)
    return jax.nn.log_softmax(scores.T)


def by_gradient(model: "Flow", x: Values, vector: Cond) -> Float[Array, "n classes"]:
    assert model.conditioning is not None
    classes = model.conditioning.num_classes
    # The paper's gradient by the logits is this one, centred and divided by the class count.
    even = jnp.full((len(x), classes), 1 / classes)
    return jax.nn.log_softmax(jax.grad(lambda w: _score(model, x, w, vector).sum())(even))


def _score(model: "Flow", x: Values, labels: Array, vector: Cond) -> Float[Array, " n"]:
    assert model.conditioning is not None
    return model.log_density(x, model.conditioning.join(labels, vector))[0]


CLASSIFIERS = {"bayes": by_bayes, "gradient": by_gradient}

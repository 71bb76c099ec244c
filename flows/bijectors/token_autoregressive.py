"""The autoregressive wiring over tokens, which is TarFlow's block."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from flows.bijectors.base import Bijector, Mapped, sum_per_example
from flows.bijectors.maps import Map
from flows.bijectors.solvers import Tokens, find_solver
from flows.context import Cond, Context
from flows.errors import InputError
from flows.nets.transformer import Cache, Transformer

GUIDANCE_OPTIONS = ("guidance", "guidance_rule", "anneal", "attention_temperature")


class TokenAutoregressive(Bijector):
    """Maps each token with parameters that a causal transformer computes from the earlier ones.

    Data to noise is one parallel pass; noise to data goes token by token with a KV cache.
    Zhai et al. 2024, arXiv:2412.06329.

    Args:
        elementwise: the map for each value.
        net: causal, from `size` values a token to `elementwise.num_params * size`.
        reverse: whether the last token comes first.
        start_token: whether a learned token precedes the first, which else passes through.
        guided: whether guidance acts on this block.

    Sampling options:
        guidance: the weight w; under the linear rule, raw = raw_c + w (raw_c - raw_u).
        guidance_rule: "linear", or for an affine map "gaussian"; by default the map's own.
        anneal: whether token i of T gets w i / (T - 1), counting a start token.
        attention_temperature: divides the attention logits of the unconditional branch.
        solver: "sequential", "jacobi", "gs_jacobi" or a `Jacobi`; or a list, one per block.
    """

    def __init__(
        self,
        elementwise: Map,
        net: Transformer,
        *,
        reverse: bool = False,
        start_token: bool = False,
        guided: bool = True,
    ):
        if not net.causal:
            raise InputError("An autoregressive block needs a transformer with causal=True.")
        self.elementwise, self.net, self.reverse = elementwise, net, reverse
        self.start_token, self.guided = start_token, guided
        self.options = ("solver", *GUIDANCE_OPTIONS * guided)

    def inverse_and_log_det(
        self, x: Tokens, cond: Cond = None, ctx: Context | None = None
    ) -> Mapped:
        x = self._to_sequence(x)
        raw = self.elementwise.unpack(self.net(x[:, :-1], cond))
        z, log_slope = self.elementwise.inverse(x[:, 1:], raw)
        return self._from_sequence(jnp.concatenate([x[:, :1], z], 1)), sum_per_example(log_slope)

    def forward_and_log_det(
        self, z: Tokens, cond: Cond = None, ctx: Context | None = None
    ) -> Mapped:
        ctx = ctx or Context()
        solver = find_solver(ctx.option("solver", "sequential"))
        # Wider weights promote the tokens, and a loop's state must keep one type.
        z = self._to_sequence(z).astype(jnp.promote_types(z.dtype, self.net.positions.dtype))
        predictor = Predictor(
            self.elementwise, self.net, z, cond, ctx if self.guided else Context()
        )

        def advance(tokens: Tokens, noise: Tokens, start: Array, cache: Cache) -> tuple:
            (successors, log_slope), cache = predictor(tokens, noise, start, cache)
            return successors.astype(z.dtype), log_slope.astype(z.dtype), cache

        x, log_det, calls, residual = solver.solve(advance, predictor.first_cache, z)
        ctx.record(
            {"calls": calls, "residual": residual, "converged": residual <= solver.tolerance}
        )
        return self._from_sequence(x), log_det

    def hidden(self, x: Tokens, cond: Cond, depth: int) -> Tokens:
        """The network's state after `depth` layers, for each of the `mapped` tokens."""
        return self.net.hidden(self._to_sequence(x)[:, :-1], cond, depth)

    def mapped(self, x: Tokens) -> Tokens:
        """The tokens that the block changes, in its own order."""
        return self._to_sequence(x)[:, 1:]

    def rebuild(self, z: Tokens, x: Tokens, cond: Cond) -> Tokens:
        """Noise to data in one parallel pass, with the network reading the known answer `x`."""
        z = self._to_sequence(z)
        raw = self.elementwise.unpack(self.net(self._to_sequence(x)[:, :-1], cond))
        rebuilt = self.elementwise.forward(z[:, 1:], raw)[0]
        return self._from_sequence(jnp.concatenate([z[:, :1], rebuilt], 1))

    def _to_sequence(self, x: Tokens) -> Tokens:
        x = x[:, ::-1] if self.reverse else x
        # The network adds a learned position to this zero, which makes it a learned token.
        return jnp.pad(x, [(0, 0), (1, 0), (0, 0)]) if self.start_token else x

    def _from_sequence(self, x: Tokens) -> Tokens:
        x = x[:, 1:] if self.start_token else x
        return x[:, ::-1] if self.reverse else x


class Predictor:
    """A block's cached pass with guidance applied. The two branches run as one batch."""

    def __init__(self, elementwise: Map, net: Transformer, z: Tokens, cond: Cond, ctx: Context):
        self.elementwise, self.rows, self.steps = elementwise, len(z), z.shape[1] - 1
        self.guidance, self.anneal = ctx.option("guidance"), ctx.option("anneal", False)
        if not isinstance(self.anneal, bool):
            raise InputError("anneal must be True or False.")
        self.dtype, self.rule = z.dtype, ctx.option("guidance_rule")
        temperature = ctx.option("attention_temperature")
        conditioning = net.conditioning
        if self.guidance is None:
            if temperature is not None or self.anneal or self.rule:
                raise InputError(
                    "guidance_rule, anneal and attention_temperature act only with guidance."
                )
        else:
            if temperature is None and not conditioning.has_null_class:
                raise InputError(
                    "Guidance needs a second branch: a model with classes and label_dropout, "
                    "or an attention_temperature such as 1.5."
                )
            other = conditioning.without_labels(cond) if conditioning.has_null_class else cond
            cond = jax.tree.map(lambda *both: jnp.concatenate(both), cond, other)
            if temperature is not None:
                temperature = jnp.repeat(jnp.array([1.0, temperature]), self.rows)
        self.decoder = net.decoder(cond, temperature)

    def first_cache(self, tokens: int) -> Cache:
        branches = 1 if self.guidance is None else 2
        return self.decoder.first_cache(branches * self.rows, tokens, self.dtype)

    def __call__(
        self, tokens: Tokens, noise: Tokens, start: Array, cache: Cache
    ) -> tuple[tuple[Tokens, Tokens], Cache]:
        """The successors of `tokens`, whose first position is `start`, with their log-slopes."""
        if self.guidance is None:
            outputs, cache = self.decoder(tokens, start, cache)
            return self.elementwise.forward(noise, self.elementwise.unpack(outputs)), cache
        outputs, cache = self.decoder(jnp.concatenate([tokens, tokens]), start, cache)
        conditional, unconditional = jnp.split(self.elementwise.unpack(outputs), 2, axis=1)
        weight = self.guidance
        if self.anneal:
            successors = start + 1 + jnp.arange(tokens.shape[1])[:, None]
            weight = weight * successors.astype(conditional.dtype) / self.steps
        guided = self.elementwise.forward_guided
        return guided(noise, conditional, unconditional, weight, self.rule), cache

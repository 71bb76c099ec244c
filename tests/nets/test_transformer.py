import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx

import flows
from flows.nets import Transformer
from flows.nets.norms import make_norm
from flows.nets.rotary import rotary_angles, rotate
from flows.pretrained import TextEncoder
from flows.testing import perturb

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 6, 3)).astype(np.float32)
CLASSES = {"conditioning": flows.Conditioning(3)}
CAPTIONS = {"conditioning": flows.Conditioning(0, 5, 0.1, TextEncoder("unused", "", 5, 4))}
OPTIONS = {
    "rms": {"norm": "rms"},
    "dyt": {"norm": "dyt"},
    "derf": {"norm": "derf"},
    "qk_norm": {"qk_norm": True},
    "rotary": {"rotary_grid": (2, 3)},
    "swiglu": {"swiglu": True},
    "prefix": {"prefix_tokens": 2},
    "wide": {"width": 256, "head_size": 64},
    "caption_added": CAPTIONS,
    "all": {"qk_norm": True, "rotary_grid": (6,), "swiglu": True, "prefix_tokens": 1, **CAPTIONS},
}


def build(**options):
    sizes = {"tokens": 6, "width": 8, "head_size": 4, "layers": 2, "final_norm": True}
    return perturb(Transformer(3, 2, **sizes | CLASSES | options, causal=True, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_cached_pass_equals_the_parallel_one(options):
    net = build(**options)
    cond = RNG.normal(size=(2, 4, 5)) if net.conditioning.text else np.array([2, 0])

    @jax.jit
    def passes(net, cond):
        decoder = net.decoder(cond)
        first, cache = decoder(X[:, :1], jnp.int32(0), decoder.first_cache(2, 6, X.dtype))
        rest, _ = decoder(X[:, 1:], jnp.int32(1), cache)
        return jnp.concatenate([first, rest], 1), net(X, cond), net(X, cond[::-1])

    cached, parallel, other_condition = passes(net, cond)
    np.testing.assert_allclose(cached, parallel, atol=1e-5)
    assert np.abs(other_condition - parallel).max() > 1e-3


@pytest.mark.parametrize("name", ["rms", "dyt", "derf"])
def test_norms_follow_their_formulas(name):
    norm = perturb(make_norm(name, 3))
    p = {key: np.asarray(value[...]) for key, value in nnx.state(norm).items()}
    core = {
        "rms": lambda: X / np.sqrt((X**2).mean(-1, keepdims=True) + 1e-5),
        "dyt": lambda: np.tanh(p["slope"] * X),
        "derf": lambda: scipy.special.erf(p["slope"] * X + p["shift"]),
    }[name]()
    np.testing.assert_allclose(norm(X), core * p["scale"] + p.get("bias", 0), atol=1e-5)


def test_rotated_products_depend_on_the_offset_along_both_axes_and_nothing_else():
    angles = rotary_angles((3, 4), 8)
    q, k = rotate(np.tile(RNG.normal(size=(2, 1, 1, 8)), (12, 1)).astype(np.float32), angles)[:, 0]
    products = np.reshape(q @ k.T, (3, 4, 3, 4))
    np.testing.assert_allclose(products[1:, 1:, 1:, 1:], products[:-1, :-1, :-1, :-1], atol=1e-5)
    assert len(np.unique(products[0, 0].round(4))) == 12


def test_qk_norm_makes_attention_blind_to_the_size_of_queries_and_keys():
    net = build(qk_norm=True)
    larger = nnx.clone(net)
    for array in (larger.layers.qkv.kernel, larger.layers.qkv.bias):
        array[...] = array[...].at[..., :16].multiply(5)
    run = jax.jit(lambda net: net(X, np.array([0, 1])))
    np.testing.assert_allclose(run(larger), run(net), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "rsm"}, "Unknown norm"),
        ({"rotary_grid": (2, 2)}, "does not hold 6 tokens"),
        ({"rotary_grid": (2, 3), "head_size": 2}, "even head_size of 4"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(flows.InputError, match=message):
        build(**options)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flows
from flows.bijectors import Smooth
from flows.testing import perturb

RAW = np.random.default_rng(0).normal(size=13)


@pytest.mark.parametrize("periodic", [False, True])
def test_first_and_second_derivatives_of_the_inverse_equal_finite_differences(periodic):
    mapping, step = Smooth(3, (0.0, 1.0), periodic), 1e-5

    def both(inputs):
        return jnp.stack(mapping.forward(inputs[0], inputs[1:]))

    with jax.enable_x64(True):
        point = np.concatenate([[0.37], RAW])
        for function in (both, jax.jacrev(both)):
            at = jax.jit(jax.vmap(function))
            ahead, behind = (at(point + sign * step * np.eye(14)) for sign in (1, -1))
            differences = np.moveaxis((ahead - behind) / (2 * step), 0, -1)
            derivative = jax.jit(jax.jacrev(function))(point)
            np.testing.assert_allclose(derivative, differences, atol=1e-6, rtol=1e-5)


def test_on_a_circle_the_slope_and_the_force_are_continuous_at_the_seam():
    def log_slope(x):
        return Smooth(3, (0.0, 1.0), True).inverse(x, RAW)[1]

    with jax.enable_x64(True):
        for function in (log_slope, jax.grad(log_slope), jax.grad(jax.grad(log_slope))):
            at = jax.jit(function)
            np.testing.assert_allclose(at(1e-9), at(1 - 1e-9), rtol=1e-5)


def test_a_nan_stays_a_nan():
    for method in (Smooth(3).forward, Smooth(3).inverse):
        assert np.isnan(method(jnp.array(np.nan), jnp.asarray(RAW))).all()


@pytest.mark.parametrize("periodic", [False, True])
def test_a_smooth_flow_integrates_to_one_over_its_box(periodic):
    sizes = {"low": -1.0, "high": 2.0, "layers": 2, "bins": 2, "hidden": (4,)}
    model = perturb(flows.models.smooth((2,), periodic=periodic, **sizes, rngs=nnx.Rngs(0)))
    x = -1 + 3 * (np.indices((150, 150)).reshape(2, -1).T + 0.5) / 150
    log_prob = np.asarray(model.log_prob(x))
    assert 9 * np.exp(log_prob).mean() == pytest.approx(1, abs=1e-3) and log_prob.std() > 0.1
    beyond = model.log_prob(x + np.array([3, 0]))
    np.testing.assert_allclose(beyond, log_prob if periodic else -np.inf, atol=1e-3)

import jax
import numpy as np
import pytest
import scipy.linalg
from flax import nnx

import flows
from flows.testing import perturb

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def model():
    return perturb(flows.models.rigid((3, 7), blocks=2, width=8, rngs=nnx.Rngs(0)), scale=1.5)


def tangents(x):
    """An orthonormal basis of the directions in which positions and unit quaternions can move."""
    blocks = [part for body in x for part in (np.eye(3), scipy.linalg.null_space(body[None, 3:]))]
    return scipy.linalg.block_diag(*blocks)


def test_the_log_det_of_several_bodies_is_that_between_the_tangent_spaces(model):
    x, log_prob = (np.asarray(part[0]) for part in model.sample_and_log_prob(KEY, 1))
    z, log_det = model.encode(x)
    jacobian = jax.jit(jax.jacfwd(lambda x: model.encode(x)[0]))(x).reshape(21, 21)
    expected = np.linalg.slogdet(tangents(np.asarray(z)).T @ np.float64(jacobian) @ tangents(x))[1]
    np.testing.assert_allclose(np.linalg.norm(x[:, 3:], axis=1), 1, atol=1e-5)
    assert log_det == pytest.approx(expected, abs=1e-3) and abs(expected) > 0.1
    assert model.log_prob(x) == pytest.approx(log_prob, abs=1e-3)


def test_the_density_ignores_the_sign_of_each_quaternion(model):
    x = np.repeat(model.sample_and_log_prob(KEY, 1)[0], 8, 0).copy()
    x = np.array(x)
    x[..., 3:] *= 1 - 2 * np.indices((2, 2, 2)).reshape(3, 8).T[..., None]
    assert np.ptp(model.log_prob(x)) < 1e-5


def test_the_density_has_mean_one_over_uniform_rotations():
    model = perturb(flows.models.rigid((2, 4), blocks=2, width=8, rngs=nnx.Rngs(0)))
    q = scipy.spatial.transform.Rotation.random(40_000, rng=0).as_quat().reshape(-1, 2, 4)
    density = np.exp(model.log_prob(q))
    assert density.std() > 0.1 and abs(density.mean() - 1) < 3 * density.std() / 141


def test_the_tetrahedrons_quadrature_and_samples_match_uniform_rotations():
    target = flows.targets.tetrahedron(strength=2.0, centre=(0.3, -0.2, 0.1))
    uniform = flows.models.rigid((1, 4), blocks=1, width=4, rngs=nnx.Rngs(0))
    found = flows.reweight(uniform, target, jax.random.key(0), 50_000)
    assert abs(found.log_z.value - target.log_z) < 4 * found.log_z.error < 0.02
    energy = target.observables["energy"]
    exact = jax.vmap(energy)(target.examples(jax.random.key(1), 20_000))
    assert exact.mean() == pytest.approx(found.mean(energy).value, abs=0.03)


def test_twists_keep_the_density_normalised_and_even():
    model = flows.models.rigid((1, 4), blocks=1, width=4, twists=3, rngs=nnx.Rngs(0))
    model = flows.testing.perturb(model, scale=0.25)
    q = np.random.default_rng(0).normal(size=(20_000, 1, 4))
    density = np.exp(model.log_prob(q))
    assert density.std() > 0.3
    assert abs(density.mean() - 1) < 4 * density.std() / np.sqrt(len(q)) < 0.1
    np.testing.assert_allclose(np.exp(model.log_prob(-q)), density, rtol=0.01)

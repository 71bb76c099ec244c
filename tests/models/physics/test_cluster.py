"""The flow of identical particles, and the targets that it learns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_grads
from scipy import stats

import flows
from flows.core.target import scores
from flows.nets.cluster_field import ClusterField

KEY = jax.random.key(0)
SIZES = {"width": 8, "channels": 3, "bumps": 6}


@pytest.mark.parametrize("shape", [(2, 1), (4, 3)])
def test_the_fields_divergence_is_autodiffs_and_its_gradient_is_right(shape):
    field = flows.testing.perturb(ClusterField(**SIZES, reach=4.0, rngs=nnx.Rngs(0)), scale=0.4)
    x, t = jax.random.normal(KEY, (3, *shape)), jnp.array([0.05, 0.4, 0.9])
    velocity, divergence = jax.jit(field.with_divergence)(x, t)
    np.testing.assert_allclose(velocity, jax.jit(field)(x, t), atol=1e-5)
    jacobian = jax.jit(jax.jacrev(field))(x, t)
    np.testing.assert_allclose(divergence, np.einsum("nidnid->n", jacobian), atol=1e-4)
    assert np.abs(divergence).min() > 0.01
    check_grads(jax.jit(lambda x: field(x, t)), (x,), 1, modes=["rev"], eps=1e-2, rtol=0.03)


def test_the_density_has_the_particles_symmetries_and_a_normal_centroid():
    model = flows.models.cluster((3, 2), **SIZES, tolerance=1e-6, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)
    flows.initialize(model, rng.normal(0, 30, (64, 3, 2)))
    model = flows.testing.perturb(model, scale=0.15)
    x, log_prob = map(np.asarray, model.sample_and_log_prob(KEY, 4))
    centroid = x.mean(1, keepdims=True)
    assert 10 < x.std() < 90 and np.abs(centroid).max() < 3
    moved = (x - centroid)[:, [2, 0, 1]] @ stats.ortho_group.rvs(2, random_state=0)
    wanted = log_prob + 3 * (centroid**2).sum((1, 2)) / 2
    np.testing.assert_allclose(model.log_prob(moved), wanted, atol=2e-3)


@pytest.mark.parametrize(
    "target",
    [
        flows.targets.double_well_cluster(count=3, sweeps=300),
        flows.targets.lennard_jones_cluster(count=4, depth=2.0, sweeps=200),
    ],
    ids=["double_well", "lennard_jones"],
)
def test_monte_carlo_samples_obey_the_virial_theorem(target):
    x = target.examples(KEY, 4000)
    virial = -(x * scores(target, x)).sum((1, 2))
    assert abs(virial.mean() - x[0].size) < 4 * stats.sem(virial) < 2
    assert x.mean(1).var() == pytest.approx(1 / len(x[0]), rel=0.06)


def test_two_particles_in_a_double_well_have_quadratures_shares():
    r = np.linspace(0, 9, 9001)
    density = r * np.exp(4 * (r - 4) ** 2 - 0.9 * (r - 4) ** 4)
    x = flows.targets.double_well_cluster(count=2, sweeps=500).examples(KEY, 4000)
    near = np.linalg.norm(x[:, 0] - x[:, 1], axis=1) < 4
    assert near.mean() == pytest.approx(density[r < 4].sum() / density.sum(), abs=0.03)

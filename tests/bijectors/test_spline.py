import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec
from jax.test_util import check_grads

from flows import InputError
from flows.bijectors.pointwise import Pointwise
from flows.bijectors.spline import Spline

LINEAR = Spline(8, 5.0)
BOUNDED = Spline(3, (0.1, 2.3), "bounded")
CIRCULAR = Spline(3, np.pi, "periodic")
COUNT = 20_000

each_boundary = pytest.mark.parametrize(
    "spline", [LINEAR, BOUNDED, CIRCULAR], ids=lambda spline: spline.boundary
)


def draw(spline, std, shape=(COUNT,), seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    x = rng.uniform(*spline.interval, shape)
    return x.astype(dtype), rng.normal(0, std, (spline.num_params, *shape)).astype(dtype)


knots = jax.jit(Spline.knots, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def values_and_gradients(spline, x, raw):
    def total(x, raw):
        results = spline.inverse(x, raw) + spline.forward(x, raw)
        return sum(results).sum(), results

    gradients, results = jax.grad(total, (0, 1), has_aux=True)(x, raw)
    return *results, *gradients


@each_boundary
def test_zero_parameters_are_the_identity(spline):
    x, raw = draw(spline, 0)
    if spline is LINEAR:
        x[:4] = [1e-6, 0.01, 1, 100]
    for direction in (spline.inverse, spline.forward):
        y, log_slope = direction(x, raw)
        np.testing.assert_allclose(y, x, atol=1e-5)
        np.testing.assert_allclose(log_slope, 0, atol=1e-5)


@each_boundary
@pytest.mark.parametrize(("std", "allowed"), [(1, 2e-3), (3, 0.05), (30, 0.05)])
def test_float32_round_trip_holds_for_large_parameters(spline, std, allowed):
    x, raw = draw(spline, std)
    there, back = spline.inverse(x, raw)[0], spline.forward(x, raw)[0]
    error = np.abs(
        np.stack([spline.forward(there, raw)[0], spline.inverse(back, raw)[0]]) - x
    ).max()
    print(f"{spline.boundary}, deviation {std}: {error:.2g}")
    assert error < allowed


@pytest.mark.slow
@pytest.mark.parametrize("std", [1, 3, 10, 30])
def test_values_and_gradients_are_finite_at_knots_and_in_the_tails(std):
    x, raw = draw(LINEAR, std)
    inner = np.arange(COUNT) % 7 + 1, np.arange(COUNT)
    at_knots = [np.asarray(places)[inner] for places in knots(LINEAR, raw)[:2]]
    below_knots = [np.nextafter(places, np.float32(-9)) for places in at_knots]
    tails = np.resize(np.float32([-5, 5, -6, 6, -1e4, 1e4, 1e30]), COUNT)
    for inputs in (x, *at_knots, *below_knots, tails):
        assert all(np.isfinite(part).all() for part in values_and_gradients(LINEAR, inputs, raw))


def test_gradient_at_a_knot_is_the_slope_there():
    raw = draw(LINEAR, 1)[1]
    x = np.asarray(knots(LINEAR, raw)[0][3])
    (_, log_slope), (slope, _) = jax.jvp(lambda x: LINEAR.inverse(x, raw), (x,), (np.ones_like(x),))
    np.testing.assert_allclose(slope, np.exp(log_slope), rtol=1e-3)


@pytest.mark.parametrize("x", [[5.0, -6.0], [5.0], [-6.0], []])
def test_a_batch_in_the_tails_passes_through(x):
    spline, x = Spline(2, 4.0), np.float32(x)
    for direction in (spline.inverse, spline.forward):
        y, log_slope = direction(x, draw(spline, 1, x.shape)[1])
        np.testing.assert_array_equal(y, x)
        np.testing.assert_array_equal(log_slope, np.zeros_like(x))


@each_boundary
def test_a_missing_value_stays_missing_and_alone(spline):
    x, raw = draw(spline, 1)
    x[0] = np.nan
    for part in spline.inverse(x, raw):
        np.testing.assert_array_equal(np.isnan(part), np.isnan(x))


def test_bounded_spline_keeps_its_interval_and_gives_outside_data_no_density():
    x, raw = draw(BOUNDED, 30)
    low, high = np.float32(BOUNDED.interval)
    ends = np.resize([low, high, np.nextafter(high, low)], COUNT)
    samples = BOUNDED.forward(ends, raw)[0]
    assert ((low <= samples) & (samples <= high)).all()
    assert np.isfinite(BOUNDED.inverse(samples, raw)[1]).all()
    x[:4] = [0.0999, 2.3001, -1e30, np.inf]
    z, log_slope = BOUNDED.inverse(x, raw)
    assert not np.isnan(z).any()
    assert (log_slope[:4] == -np.inf).all() and np.isfinite(log_slope[4:]).all()


def test_a_periodic_spline_repeats_and_is_smooth_at_the_seam():
    x, raw = draw(CIRCULAR, 0.5)
    (z, log_slope), (turned, turned_slope) = (CIRCULAR.inverse(x + t, raw) for t in (0, 4 * np.pi))
    np.testing.assert_allclose(turned, z + 4 * np.pi, atol=1e-3)
    np.testing.assert_allclose(turned_slope, log_slope, atol=1e-2)
    before, after = (CIRCULAR.inverse(np.full_like(x, np.pi + d), raw)[1] for d in (-1e-6, 1e-6))
    assert np.std(before) > 0.3
    np.testing.assert_allclose(before, after, atol=1e-2)


def test_one_spline_can_hold_a_spike_hundreds_of_times_the_mean_density():
    raw = np.zeros((LINEAR.num_params, COUNT), np.float32)
    raw[:8], raw[8:16], raw[3], raw[11] = 6, -6, -6, 6
    x = np.asarray(knots(LINEAR, raw)[0])[3:5].mean(0)
    assert np.exp(LINEAR.inverse(x, raw)[1]).min() > 500


@pytest.mark.slow
@each_boundary
def test_agrees_with_distrax_given_the_same_knots(spline):
    import distrax

    def inverse_softplus(value):
        return value + np.log(-np.expm1(-value))

    with jax.enable_x64():
        x, raw = draw(spline, 1.5, (500,), dtype=np.float64)
        places, heights, slopes = map(np.asarray, knots(spline, raw))
        tiny = 1e-9
        log_sizes = [np.log(np.diff(edges, axis=0) - tiny) for edges in (places, heights)]
        offset = inverse_softplus(1 - tiny)
        params = np.concatenate([*log_sizes, inverse_softplus(slopes - tiny) - offset]).T
        boundary = {"linear": "identity", "bounded": "unconstrained", "periodic": "circular"}

        @jax.jit
        def theirs(params, x):
            other = distrax.RationalQuadraticSpline(
                params, *spline.interval, boundary[spline.boundary], tiny, tiny
            )
            return other.forward_and_log_det(x) + other.inverse_and_log_det(x)

        ours = spline.inverse(x, raw) + spline.forward(x, raw)
        np.testing.assert_allclose(ours, theirs(params, x), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "order"),
    [(Spline(2, 1.0).inverse, 2), (BOUNDED.forward, 1), (CIRCULAR.inverse, 1)],
    ids=["linear", "bounded", "periodic"],
)
def test_derivatives_match_finite_differences_in_both_modes(method, order):
    with jax.enable_x64():
        arguments = draw(method.__self__, 1, (12,), dtype=np.float64)
        check_grads(method, arguments, order, modes=["rev"], eps=1e-7, atol=1e-4, rtol=1e-4)
        check_grads(method, arguments, 1, modes=["fwd"], eps=1e-7, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@settings(derandomize=True, max_examples=4, deadline=None, database=None)
@given(
    bins=st.integers(2, 12),
    low=st.floats(-3, 1),
    span=st.floats(0.01, 4),
    boundary=st.sampled_from(["linear", "bounded", "periodic"]),
    shape=st.lists(st.integers(1, 3), max_size=3),
    std=st.sampled_from([3, 0.1, 1, 30]),
)
def test_any_spline_is_increasing_and_invertible(bins, low, span, boundary, shape, std):
    spline = Spline(bins, (low, low + span), boundary)
    raw = draw(spline, std, shape)[1]
    x = np.sort(draw(spline, std, (200, *shape))[0], 0)
    z, log_slope = spline.inverse(x, raw)
    assert z.shape == log_slope.shape == x.shape
    assert np.isfinite(log_slope).all() and (np.diff(z, axis=0) > -1e-5).all()
    np.testing.assert_allclose(spline.forward(z, raw)[0], x, atol=0.05 if std > 1 else 2e-3)


def test_half_precision_inputs_are_mapped_in_float32():
    x, raw = (part.astype(jnp.bfloat16) for part in draw(LINEAR, 1))
    wide = LINEAR.inverse(x.astype(np.float32), raw.astype(np.float32))
    for part, expected in zip(LINEAR.inverse(x, raw), wide, strict=True):
        assert part.dtype == jnp.float32
        np.testing.assert_allclose(part, expected, atol=1e-4)


def test_differentiates_inside_shard_map():
    spline = Spline(2)
    x, raw = draw(spline, 1, (4,))
    mesh, split = Mesh(jax.devices()[:1], ("rows",)), PartitionSpec("rows")

    def slopes(x):
        z, pull_back = jax.vjp(lambda x: spline.inverse(x, raw)[0], x)
        return pull_back(jnp.ones_like(z))[0]

    found = jax.jit(jax.shard_map(slopes, mesh=mesh, in_specs=split, out_specs=split))(x)
    np.testing.assert_allclose(found, np.exp(spline.inverse(x, raw)[1]), rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Spline(1), "bins from 2"),
        (lambda: Spline(bound=0.0), "above 0"),
        (lambda: Spline(bound=(1.0, 1.0)), "low below high"),
        (lambda: Spline(bound=(0.0, np.inf)), "finite"),
        (lambda: Spline(boundary="circle"), "periodic"),
        (lambda: Spline(2).inverse(np.zeros(3), np.zeros((6, 3))), "takes 5 parameters"),
        (lambda: Pointwise(Spline(), (0,)), "no empty axis"),
        (lambda: Pointwise(Spline(), (3,)).inverse_and_log_det(np.zeros((3, 1))), "does not fit"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()

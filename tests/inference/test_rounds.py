import jax
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import flows
from flows.inference.starts import Prior
from flows.inference.truncation import LEFT_OUT, Region, draw_truncated

KEY = jax.random.key(0)
TINY = {"steps": 2, "layers": 1, "hidden": (4,), "bins": 2}
THETA = np.linspace(0, 1, 300)[:, None]


def noisy(theta, rng):
    return rng.normal(theta, 0.1)


def run(function, **options):
    simulator = flows.Simulator(function, **options)
    return simulator.run(THETA, np.random.default_rng(0)), simulator.simulations


@pytest.mark.parametrize("scale", [3.0, 3e4])
def test_truncation_draws_from_the_prior_within_the_region(scale):
    # A new model is a standard normal, whose region is an interval.
    model = flows.models.posterior((1,), layers=1, hidden=(4,), rngs=nnx.Rngs(0))
    rng, prior = np.random.default_rng(0), stats.norm(scale / 2, scale)
    region, start = Region(model, [0.0], rng), Prior([prior])
    end = np.sqrt(-2 * region.threshold - np.log(2 * np.pi))
    assert end == pytest.approx(stats.norm.isf(LEFT_OUT / 2), abs=0.25)
    drawn = draw_truncated(start, start.box(None, ()), region, 4000, rng)
    mass = prior.cdf(end) - prior.cdf(-end)
    assert drawn.acceptance == pytest.approx(mass, rel=0.03)
    assert (
        stats.kstest((prior.cdf(drawn.theta[:, 0]) - prior.cdf(-end)) / mass, "uniform")[1] > 0.01
    )


@pytest.mark.slow
def test_a_narrow_posterior_leaves_no_mass_over_its_wide_prior():
    rng = np.random.default_rng(0)
    theta = np.c_[rng.normal(0, 2, 5000), rng.exponential(2, 5000)]
    model = flows.fit_posterior(theta, rng.normal(theta, 0.1), bounds=([None, 0], None))
    for observed in ([1, 0.5], [-3, 4.0]):
        np.testing.assert_allclose(model.sample(KEY, 30_000, observed).std(0), 0.1, rtol=0.2)


def test_a_checkpoint_resumes_and_knows_its_simulator(tmp_path):
    def interrupted(theta, rng):
        if theta[0] > 0.9:
            raise KeyboardInterrupt
        return noisy(theta, rng)

    with pytest.raises(KeyboardInterrupt):
        run(interrupted, checkpoint=tmp_path)
    resumed, simulations = run(noisy, checkpoint=tmp_path)
    np.testing.assert_array_equal(resumed, run(noisy)[0])
    assert simulations == 300 - 256 + 2
    with pytest.raises(flows.InputError, match="another simulator"):
        run(lambda theta, rng: rng.normal(theta, 0.2), checkpoint=tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(flows.InputError, match="truncated or damaged"):
        run(noisy, checkpoint=tmp_path)


def test_a_pool_gives_the_same_simulations():
    np.testing.assert_array_equal(run(lambda a, rng: rng.normal(a, 0.1), pool=2)[0], run(noisy)[0])


def test_a_simulator_may_reuse_its_output_array():
    output = np.zeros(1)
    np.testing.assert_array_equal(run(lambda a, rng: np.multiply(a, 2, output))[0], 2 * THETA)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"simulator": lambda theta: theta}, flows.RunError, "all 256 points(.|\n)*TypeError"),
        ({"observed": [0.5, 0.5]}, flows.InputError, r"`observed` has shape \(2,\)"),
        ({"observed": [np.nan]}, flows.InputError, "not finite"),
        ({"simulations": 100}, flows.InputError, "40 or more"),
        ({"layers": 0}, flows.InputError, "layers"),
        (
            {"simulator": flows.Simulator(lambda a, rng: a[:1], vectorized=True)},
            flows.InputError,
            "1 rows",
        ),
    ],
)
def test_a_mistake_shows_before_much_is_simulated(options, error, message):
    with pytest.raises(error, match=message):
        flows.fit_rounds(
            **{"prior": [stats.norm()], "simulator": noisy, "observed": [0.5]} | options
        )


def test_an_observation_beyond_the_prior_stops_the_rounds():
    with pytest.raises(flows.InputError, match="unlike all simulations from the prior"):
        flows.fit_rounds([stats.uniform()], noisy, [3.0], simulations=2000, **TINY)


@pytest.mark.slow
def test_rounds_find_the_posterior_where_the_simulator_can_fail():
    def simulator(theta, rng):
        if theta[0] > rng.normal(1, 0.05):
            raise FloatingPointError
        return 1e3 * rng.normal(theta, 0.1)

    prior = {"a": stats.norm(0, 2), "b": stats.expon(scale=2)}
    options = {
        "simulations": 3000,
        "rounds": 2,
        "steps": 500,
        "layers": 1,
        "hidden": (32,),
        "bins": 4,
    }
    with pytest.warns(UserWarning, match="of 3000 simulations failed"):
        found = flows.fit_rounds(prior, simulator, [1000.0, 500.0], **options)
    assert found.acceptance[0] == 1 and found.acceptance[1] < 0.6
    assert sum(found.failed) == sum(x is None for x in found.x) > 300
    # That the observed run succeeded is evidence too, and lowers the mean by 0.07.
    a = np.linspace(0.5, 1.5, 1001)
    weights = prior["a"].pdf(a) * stats.norm.pdf(a, 1, 0.1) * stats.norm.sf(a, 1, 0.05)
    draws = found.draws(KEY)
    assert draws["a"].mean() == pytest.approx(np.average(a, weights=weights), abs=0.035)
    assert np.median(draws["b"]) == pytest.approx(0.495, abs=0.07)
    assert np.subtract(*np.quantile(draws["b"], [0.84, 0.16])) == pytest.approx(0.2, rel=0.3)


@pytest.mark.slow
def test_the_last_flow_serves_only_its_observation_after_loading(tmp_path):
    found = flows.fit_rounds([stats.uniform()], noisy, [0.5], simulations=100, rounds=1, **TINY)
    flows.save(found.model, tmp_path)
    model = flows.load(tmp_path)
    np.testing.assert_array_equal(model.sample(KEY, 2, 0.5), found.draws(KEY, 2).samples)
    with pytest.raises(flows.InputError, match="for one other observation"):
        model.sample(KEY, 2, 0.501)

"""The flows of molecules, and the figures that compare them."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import flows
from flows.evaluation import molecule_figures
from flows.evaluation.reweighting import Reweighted
from flows.molecules import read_trajectory, write_trajectory
from flows.molecules.structure import BUNDLED
from tests.molecules.samples import TINY, alanine, shaken, water, water_frames, water_log_z

KEY = jax.random.key(0)


def test_a_near_perfect_flow_has_equal_weights_and_quadratures_log_z():
    target = water(500.0)
    model = flows.models.smooth_molecule((3, 3), target=target, **TINY, rngs=nnx.Rngs(0))
    flows.fit(model, water_frames(500.0), steps=2, batch_size=1000)
    found = flows.reweight(model, target, KEY, 4000)
    assert found.effective_fraction > 0.95 and found.check.verdict == "not run"
    assert found.log_z.value == pytest.approx(water_log_z(500.0), abs=0.015)


@pytest.mark.slow
def test_tarflow_has_the_right_weight_for_the_centroid():
    target, sizes = water(30_000.0), {"blocks": 2, "layers": 1, "width": 16, "within_atom": (16,)}
    model = flows.models.tarflow_molecule((3, 3), target=target, **sizes, rngs=nnx.Rngs(0))
    frames = water_frames(30_000.0, 8000)
    # These few frames have bonds that `fit` would take for broken ones.
    is_whole = (np.linalg.norm(frames[:, 1:] - frames[:, :1], axis=2) > 0.061).all(1)
    flows.fit(model, frames[is_whole], steps=100)
    found = flows.reweight(model, target, KEY, 20_000, check=False)
    assert abs(found.log_z.value - water_log_z(30_000.0)) < 4 * found.log_z.error < 0.3
    spread = found.mean(lambda x: (x.mean(0) ** 2).mean() / target.centroid_std**2)
    assert abs(spread.value - 1) < 4 * spread.error < 0.3


@pytest.mark.parametrize("elementwise", ["smooth", "spline"])
def test_a_perturbed_flow_scores_its_samples_alike_in_any_orientation(elementwise):
    options = TINY | {"target": alanine(), "elementwise": elementwise}
    model = flows.models.smooth_molecule((22, 3), **options, rngs=nnx.Rngs(0))
    flows.initialize(model, shaken(64))
    model = flows.testing.perturb(model, scale=0.05)
    x, log_prob = model.sample_and_log_prob(KEY, 8)
    np.testing.assert_allclose(model.log_prob(x), log_prob, atol=0.02)
    np.testing.assert_allclose(model.log_prob(x[..., [1, 2, 0]]), log_prob, atol=0.02)
    assert not alanine().structure.inverted(x).any()


def test_distances_match_all_pairings():
    one, other = np.random.default_rng(0).uniform(-np.pi, np.pi, (2, 5, 1, 2))
    orders = list(map(list, itertools.permutations(range(5))))
    arcs = np.angle(np.exp(1j * (one - other[orders])))
    wanted = np.sqrt((arcs**2).sum((2, 3)).mean(1).min())
    assert molecule_figures.torus_distance(one, other) == pytest.approx(wanted)
    first, second = one[:, 0, 0], other[:, 0, 0]
    wanted = np.sqrt(((first - second[orders]) ** 2).mean(1).min())
    assert molecule_figures.line_distance(first, second) == pytest.approx(wanted)


def test_the_free_energys_error_is_its_scatter():
    def estimate(seed):
        rng = np.random.default_rng(seed)
        is_positive = rng.random(1000) < 0.3
        # The extended basin reaches past 180 degrees, and is not the positive one.
        phi = np.radians(np.where(is_positive, 60, rng.choice([-70, 175], 1000)))
        log_weights = np.where(is_positive, np.log(0.1 / 0.3), np.log(0.9 / 0.7))
        weighted = Reweighted(phi, log_weights + rng.normal(0, 0.5, 1000))
        arrays = {"energies": phi, "torsions": np.stack([phi, phi], 1)[:, None]}
        return molecule_figures._estimates(alanine(), weighted, arrays)["free_energy"]["ALA2"]

    values, errors = np.transpose([list(estimate(seed).values()) for seed in range(60)])
    assert values.mean() == pytest.approx(np.log(9), abs=0.04)
    assert values.std() == pytest.approx(errors.mean(), rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["alanine", "alanine_tarflow"])
def test_a_run_needs_its_pdb_file_only_to_start(command, tmp_path, preset):
    (pdb := tmp_path / "mine.pdb").write_text(BUNDLED["alanine_dipeptide"].read_text())
    write_trajectory(tmp_path / "frames.xtc", shaken(400) + 3, alanine())
    sizes = {"layers": 1, "bins": 2, "hidden": "4,", "stiff_layers": 1, "stiff_hidden": "8,"}
    sizes = sizes if preset == "alanine" else {"blocks": 1, "layers": 1, "width": 8}
    line = [f"--config={preset}", f"--config.target.pdb={pdb}", "--config.steps=2"]
    line += [f"--config.model.{key}={value}" for key, value in sizes.items()]
    run = f"--workdir={tmp_path}/run"
    status, _, said = command("train", *line, run)
    assert status == 2 and "flows-simulate" in said
    line.append(f"--config.data.source={tmp_path}/frames.xtc")
    assert command("train", *line, run, "--stop_after=1")[0] == 0
    pdb.write_text(pdb.read_text().replace("2.577", "2.578"))
    status, _, said = command("train", *line, run)
    assert status == 2 and "target.pdb has changed" in said
    pdb.unlink()
    assert command("train", run)[0] == 0

    outputs = f"--out={tmp_path}/plot.png", f"--out={tmp_path}/all.npz"
    status, result, said = command("eval", "molecule", run, "--num=2000", *outputs)
    assert status == 0 and result["reference"]["count"] == 400, said
    assert result["free_energy"] is None and "collapsed" in result["no_estimates"]
    mirrored = result["mirror_images"]
    assert mirrored["samples"] == pytest.approx(0 if preset == "alanine" else 0.5, abs=0.1)
    assert mirrored["reweighted"] == 0
    assert np.load(tmp_path / "all.npz")["samples"].shape == (2000, 22, 3)
    status, result, _ = command("eval", "likelihood", run, f"--data={tmp_path}/frames.xtc")
    assert status == 0 and result["count"] == 400
    if preset == "alanine":
        assert command("eval", "sample", run, "--num=5", f"--out={tmp_path}/drawn.dcd")[0] == 0
        assert read_trajectory(tmp_path / "drawn.dcd", alanine()).shape == (5, 22, 3)

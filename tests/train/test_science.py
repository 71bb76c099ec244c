"""The presets with a target, dependent rows or a fair encoder, through the commands."""

import itertools
import json

import numpy as np
import pytest

import flows

# What makes each preset small, and the task that evaluates it.
PRESETS = {
    "boltzmann_many_well": ({"model.layers": 1}, "reweight"),
    "fab_mixture": ({"model.layers": 1, "model.bins": 2}, None),
    "smooth_circle": ({"data.source": "target:100"}, "reweight"),
    "rigid_rotation": ({"model.blocks": 1}, "reweight"),
    "liquid_pair": ({"data.source": "target:100", "model.bumps": 2}, "reweight"),
    "liquid_ternary": ({"data.source": "target:10", "target.sweeps": 2, "model.bumps": 2}, None),
    "double_well": ({"data.source": "target:100", "model.width": 4}, None),
    "rigid_tetrahedron": ({"data.source": "target:100", "model.twists": 1}, "reweight"),
    "dgfs_mixture": ({"model.path_steps": 2, "target.spacing": 1}, "reweight"),
    "dependent_families": ({}, "likelihood"),
    "fair_gaussians": ({"model.layers": 1}, "fairness"),
    "fair_adult": ({"data.test": 0.3}, "fairness"),
}
TARGET = """
import flows

@flows.targets.register
def tilted(slope: float = 0.0, broken: bool = False):
    def log_density(x):
        return slope * x[0] - (x**2).sum() / 2 + (float("nan") if broken else 0)

    return flows.targets.Target(log_density, shape=(2,))
"""


def flags(**keys):
    return [f"--config.{key}={value}" for key, value in keys.items()]


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_two_steps_of_the_preset_and_its_evaluation(command, tmp_path, name):
    (keys, task), run = PRESETS[name], f"--workdir={tmp_path}/run"
    if name == "fair_adult":
        rows = np.random.default_rng(0).integers(2, size=(200, 15)).astype(str)
        rows[:, [1, 5, 6, 7, 8, 9, 14]] = np.char.add("kind", rows[:, [1, 5, 6, 7, 8, 9, 14]])
        np.savetxt(tmp_path / "adult.csv", rows, "%s", ", ")
        keys = keys | {"data.source": tmp_path / "adult.csv", "data.header": False}
    small = flags(steps=2, batch_size=4, sample_every=0, **keys)
    assert command("train", f"--config={name}", run, *small)[0] == 0
    metrics = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert np.isfinite(next(metrics)["loss"])
    if task is None:
        return
    status, result, _ = command("eval", task, run, *["--no_check"] * (task == "reweight"))
    assert status == 0
    if "exact_log_z" in result:  # The weights make up for any untrained model.
        assert abs(result["log_z"] - result["exact_log_z"]) < 4 * result["standard_error"]
    if task == "fairness":
        reached, error = (result["adversary"][k] for k in ("balanced_accuracy", "standard_error"))
        assert 0.3 < reached < 1
        assert result["adversary_bound"] > reached + error
        assert result["adversary_bound"] == pytest.approx((1 + result["distance"]["high"]) / 2)


def test_a_target_of_your_own_is_named_in_a_config_and_resumes_exactly(command, tmp_path):
    (tmp_path / "mine.py").write_text(TARGET)
    mine, runs = f"--import={tmp_path}/mine.py", [tmp_path / name for name in "abc"]
    keys = {"target.name": "tilted", "target.slope": 0.5, "model.layers": 1, "model.bins": 2}
    train = ["--config=boltzmann_many_well", mine, *flags(steps=4, sample_every=0, **keys)]
    for run, stop in [(runs[0], 4), (runs[1], 2), (runs[1], 4)]:
        assert command("train", *train, f"--workdir={run}", f"--stop_after={stop}")[0] == 0
    whole, resumed = (flows.core.skeleton.split(flows.load(run))[1] for run in runs[:2])
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)

    reweight = ["eval", "reweight", f"--workdir={runs[0]}", mine]
    result = command(*reweight)[1]
    assert abs(result["log_z"] - np.log(2 * np.pi) - 0.125) < 4 * result["standard_error"]
    np.testing.assert_allclose(result["averages"]["x"]["mean"], [0.5, 0], atol=0.05)
    assert result["mode_check"]["verdict"] == "agrees"
    reweight.append("--no_check")
    faults = {'"slope": 9': "weights have collapsed", '"broken": true': "is NaN"}
    for option, message in faults.items():
        status, result, said = command(*reweight, f'--target={{"name": "tilted", {option}}}')
        assert (status, result) == (1, None) and message in said
    status, _, said = command("train", *train, f"--workdir={runs[2]}", "--config.target.broken")
    assert status == 1 and "Mend the target" in said


@pytest.mark.parametrize(
    ("preset", "keys", "message"),
    [
        ("boltzmann_many_well", {"target.name": "manywell"}, "Did you mean 'many_well'"),
        ("boltzmann_many_well", {"target.pears": 2}, "Did you mean 'target.pairs'"),
        ("boltzmann_many_well", {"objective.force_weight": 1}, "needs training data"),
        ("boltzmann_many_well", {"data.source": "target:100"}, "would not use the data"),
        ("dgfs_mixture", {"reverse_kl.cooling": 0.5}, "Set objective.name=reverse_kl"),
        ("dgfs_mixture", {"objective.cooling": 0.5}, "that objective.name picks"),
        ("smooth_circle", {"data.source": "absent.npy"}, "no file at absent.npy"),
        ("dependent_families", {"model.name": "smooth"}, "which smooth does not model"),
        ("fair_gaussians", {"model.sensitive": "x1"}, "'x1' must have two categories"),
        ("dependent_families", {"data.correlation": 1}, "correlation must be in"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(command, tmp_path, preset, keys, message):
    status, _, said = command(
        "train", f"--config={preset}", f"--workdir={tmp_path}", *flags(**keys)
    )
    assert status == 2 and message in said and not list(itertools.islice(tmp_path.iterdir(), 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "exact", "fraction"),
    [("boltzmann_many_well", 10.29348, 0.8), ("rigid_rotation", 2.43338, 0.5)],
)
def test_the_preset_finds_the_exact_log_z(command, tmp_path, name, exact, fraction):
    run = f"--workdir={tmp_path}"
    assert command("train", f"--config={name}", run, *flags(steps=400, sample_every=0))[0] == 0
    result = command("eval", "reweight", run, "--no_check")[1]
    assert abs(result["log_z"] - exact) < 0.02 and result["effective_fraction"] > fraction


@pytest.mark.slow
def test_the_smooth_preset_finds_the_entropy_and_the_force_and_conserves_energy(command, tmp_path):
    from benchmarks.science import on_circle

    run = f"--workdir={tmp_path}"
    assert command("train", "--config=smooth_circle", run, *flags(steps=400))[0] == 0
    result = on_circle(flows.load(tmp_path))
    assert abs(result["entropy"] + 0.5716) < 0.02
    assert result["force_error"] < 0.5 and result["energy_drift"] < 0.01

"""Every two-core preset, made tiny.

One preset of each builder is trained, then loaded and sampled in a new process. The others have
their training step traced, which finds what a config can get wrong without compiling anything.
"""

import json

import jax
import numpy as np
import pytest

import configs
import flows
from flows.data.splits import open_splits
from tests.models.stub import builders
from tests.train import processes
from tests.train.test_science import PRESETS as SCIENCE
from train.config import load_config
from train.main import main

pytestmark = pytest.mark.slow

WITHOUT_DENSITY = {"autoencoder_fashion", "biflow_fashion"}
SEQUENCES, MOLECULES = ("series", "video"), ("alanine", "alanine_tarflow")
# Tables, sequences, captions and the presets for science have tests of their own.
PRESETS = [
    name
    for name in configs.PRESETS
    if not name.startswith("table")
    and name not in ("starflow_text_fashion", "jetformer_fashion", "demo", "lennard_jones_13")
    and name not in (*SCIENCE, *SEQUENCES, *MOLECULES)
    and "Not run" not in configs.PRESETS[name].__doc__
]
# These vary a builder that another preset trains.
TRACED = {
    "cifar10_gpu",
    "fashion",
    "fields",
    "glow_spline_fashion",
    "quickstart",
    "samples_cifar10",
    "super_resolution",
    "tarflow_fashion_bpd",
    "tarflow_spline_fashion",
}
TRAINED = [name for name in PRESETS if name not in TRACED]


def is_of_rows(name):
    return "toy" in name or name == "bsds300"


def tiny(name, data, folder):
    """The flags of a preset at its smallest. `folder` holds the runs and files that it needs."""
    config = load_config(name)
    keys = {"steps": 2, "batch_size": 4, "sample_every": 0, "data.validation": 0}
    keys |= {"model.num_classes": None} if "num_classes" in config["model"] else {}
    keys |= {"data.source": "toy:moons" if is_of_rows(name) else data}
    small = {"blocks": 1, "layers": 1, "width": 8, "hidden": "8,"}
    keys |= {f"model.{key}": value for key, value in small.items() if key in config["model"]}
    if "biflow" in name:
        keys |= {"model.teacher": folder / "tarflow_fashion", "model.exact_blocks": 0}
    if "flowback" in name:
        keys |= {"model.features": folder / "features.npy", "model.aligned_blocks": 1}
    return [f"--config={name}", *(f"--config.{key}={value}" for key, value in keys.items())]


@pytest.fixture(scope="module")
def folder(tiny_data, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("presets"), []
    np.save(folder / "features.npy", np.random.default_rng(0).normal(size=(90, 3)))
    # Teachers first.
    for name in sorted(TRAINED, key=lambda name: "biflow" in name):
        run = f"--workdir={folder}/{name}"
        assert main([*tiny(name, tiny_data, folder), run]) == 0
        if name not in WITHOUT_DENSITY:
            scores = f"--per_example={folder}/{name}.csv"
            jobs.append(["eval", "likelihood", run, "--limit=4", scores])
        if name != "autoencoder_fashion":
            jobs.append(["eval", "sample", run, "--num=4", f"--out={folder}/{name}.npz"])
    processes.run(jobs, devices=2)
    return folder


def test_every_builder_has_a_preset():
    presets = [*TRAINED, *SCIENCE, *SEQUENCES, *MOLECULES]
    built = {load_config(name)["model"]["name"] for name in presets}
    # Their own calls, such as fit_sampler, train the last three, and sphere has its own tests.
    assert built ^ set(builders()) == {"jetformer", "sphere", "sampler", "posterior", "likelihood"}


@pytest.mark.parametrize("name", sorted(TRACED))
def test_the_training_step_of_a_variant_can_be_traced(command, tiny_data, tmp_path, name):
    status, result, said = command("train", *tiny(name, tiny_data, tmp_path), "--dry_run")
    assert status == 0, said
    assert result["parameters"] > 0


@pytest.mark.parametrize("name", sorted(set(TRAINED) - WITHOUT_DENSITY))
def test_a_new_process_gives_the_same_scores(folder, name):
    model = flows.load(folder / name)
    data = json.loads((folder / name / "config.json").read_text())["data"]
    batch = open_splits(data).test.take(np.arange(4))
    keys = flows.core.context.example_keys(jax.random.key(0), np.arange(4))
    written = np.genfromtxt(folder / f"{name}.csv", delimiter=",", names=True)["log_prob"]
    np.testing.assert_allclose(
        written,
        model.log_prob(batch["x"], batch["cond"] if model.conditioning else None, keys),
        rtol=1e-5,
    )


@pytest.mark.parametrize("name", sorted(set(TRAINED) - {"autoencoder_fashion"}))
def test_a_new_process_draws_finite_samples(folder, name):
    shape = (4, 2) if is_of_rows(name) else (4, 8, 8, 1)
    samples = np.load(folder / f"{name}.npz")["samples"]
    assert samples.shape == shape and np.isfinite(samples).all() and samples.std() > 0

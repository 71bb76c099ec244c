"""Tiny models of every family, and a run, as a release stores them.

`python -m tests.storage.stored_models` writes the archives that are missing: that of a new format
version, and one for each new entry of `LATER`. An archive is never written again: it stands for
what users have on their disks.
"""

import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from flax import nnx

import flows
from flows import models
from flows.backend.files import FORMAT_VERSION
from flows.core.offsets import Offsets
from flows.models.transformer.imported.jet_model import imported_jet
from flows.models.transformer.imported.starflow_model import imported_starflow
from tests.molecules.samples import TINY, shaken
from train.main import main as train

FIXTURES = Path(__file__).parents[1] / "fixtures"
IMAGE, ROW = (4, 4, 1), (2,)
TOKENS = {"patch_size": 2, "width": 8}
CONVOLUTIONS = {"levels": 1, "blocks": 1, "width": 2}
CODERS = {"factor": 2, "latent_channels": 2}
FEATURES = {"name": "facebook/dinov2-small", "digest": "", "size": 3, "patch_size": 14}
FRAME = pd.DataFrame(
    {
        "size": np.arange(1, 13) ** 1.5,
        "kind": list("abc") * 4,
        "group": list("mf") * 6,
        "label": list("nnyy") * 3,
    }
)
FAIR = {"sensitive": "group", "label": "label", "hidden": (2,), "layers": 1, "verbose": False}
RUN = ["--config=nsf_toy", "--config.steps=4", "--config.batch_size=8", "--config.log_every=1"]
RUN += ["--config.model.layers=1", "--config.model.hidden=4,", "--config.model.bins=2"]
RUN += ["--config.sample_every=0", "--config.data.validation=8"]


def build(name):
    builder, first, options = (FAMILIES | LATER)[name]
    parts = {
        key: build(value) for key, value in options.items() if key in ("teacher", "autoencoder")
    }
    model = builder(first, **options | parts, rngs=nnx.Rngs(0))
    if name in ("tarflow_local", "pixel_autoregressive", "pixel_flow"):
        walk = np.random.default_rng(0).normal(size=(64, *first)).cumsum(1).cumsum(2)
        batch = {"x": np.float32(128 + 12 * walk).round()}
        model.initialize(batch, jax.random.split(jax.random.key(0), 64))
    if name == "ebflow_decorrelated":
        flows.initialize(model, np.random.default_rng(0).integers(0, 256, (64, *first), np.uint8))
    if name in ("sequence", "sequence_video", "tarflow_given_array"):
        walk = np.random.default_rng(0).normal(size=(64, *first)).cumsum(1)
        flows.initialize(model, walk, walk[:, ::2, ::2] ** 3 if model.takes_array else None)
    if name == "smooth_molecule":
        flows.initialize(model, shaken(64))
        return flows.testing.perturb(model, scale=0.03)
    if name == "maf_centred":
        model.set_offsets(Offsets.of([0.5, -1.25], None, needs_float64=False))
    return flows.testing.perturb(model, scale=0.3)


FAMILIES = {
    "tarflow": (models.tarflow, IMAGE, TOKENS | {"blocks": 2, "layers": 1, "num_classes": 2}),
    "autoencoder": (models.autoencoder, IMAGE, CODERS | {"width": 2, "layers": 1}),
    "starflow": (
        models.starflow,
        IMAGE,
        TOKENS | {"patch_size": 1, "layers": (1,), "autoencoder": "autoencoder"},
    ),
    "biflow": (models.biflow, IMAGE, {"teacher": "tarflow", "width": 8}),
    "flowback": (
        models.flowback,
        IMAGE,
        TOKENS | {"blocks": 2, "layers": 1, "features": FEATURES, "projector_width": 2},
    ),
    "simflow": (
        models.simflow,
        IMAGE,
        CODERS | {"coder_width": 2, "coder_layers": 1, "width": 8, "layers": (1,)},
    ),
    "jetformer": (
        models.jetformer,
        IMAGE,
        TOKENS | {"blocks": 1, "flow_width": 4, "layers": 1, "kept_channels": 2, "text_tokens": 2},
    ),
    "jet": (models.jet, IMAGE, TOKENS | {"blocks": 2, "channel_blocks": 1}),
    "glow": (models.glow, IMAGE, CONVOLUTIONS),
    "cinc": (models.cinc, IMAGE, CONVOLUTIONS),
    "finc": (models.finc, IMAGE, CONVOLUTIONS),
    "nanoflow": (models.nanoflow, IMAGE, CONVOLUTIONS),
    "realnvp": (models.realnvp, IMAGE, CONVOLUTIONS),
    "maf": (models.maf, ROW, {"layers": 1, "hidden": (4,)}),
    "nsf": (models.nsf, ROW, {"layers": 1, "hidden": (4,), "bins": 2}),
    "cnf": (models.cnf, ROW, {"hidden": (2,)}),
    "smooth": (models.smooth, ROW, {"layers": 1, "bins": 2, "hidden": (2,), "periodic": True}),
    "ebflow": (models.ebflow, ROW, {}),
    "rigid": (models.rigid, (2, 7), {"blocks": 1, "width": 4}),
    "dgfs": (models.dgfs, ROW, {"target": "mixture", "path_steps": 2, "hidden": (2,)}),
    "liquid": (models.liquid, (2, 2), {"target": "lennard_jones", "bumps": 2}),
    "table": (
        models.table,
        FRAME,
        {"public": "kind", "layers": 1, "hidden": (4,), "bins": 2, "verbose": False},
    ),
    "fair": (models.fair, FRAME, FAIR),
    "fair_categorical": (models.fair, FRAME, FAIR | {"ignore": ["size"]}),
}
LOCAL = {"neighbours": 1, "within_patch": (6,), "elementwise": "mixture", "bins": 2}
LOCAL |= {"base": "logistic", "attention": False, "start_token": True, "dequantiser_width": 2}
# Each builder or option that came after format-1.zip has its own archive, in fixtures/models.
LATER = {"tarflow_local": (models.tarflow, IMAGE, TOKENS | LOCAL | {"blocks": 2, "layers": 1})}
PIXELS = TOKENS | {"layers": 1, "neighbours": 1, "within_patch": (6,), "bins": 2}
LATER["pixel_autoregressive"] = (models.pixel_autoregressive, IMAGE, PIXELS)
# This archive names the builder tarflow, which the migration replaces.
LATER["tarflow_discretised"] = LATER["pixel_autoregressive"]
LATER["pixel_flow"] = (
    models.pixel_flow,
    IMAGE,
    {"width": 8, "layers": 1, "neighbours": 1, "within_patch": (6,), "bins": 2}
    | {"later_width": 4, "dequantiser_width": 2},
)
SPLINES = {"layers": 2, "hidden": (4,), "bins": 2}
LATER["sampler"] = (models.sampler, ROW, SPLINES)
LATER["posterior"] = (models.posterior, ROW, SPLINES | {"low": (-1, None), "high": (1, 2)})
LATER["posterior_set"] = (models.posterior, ROW, SPLINES | {"observed": (4,), "embedding": "set"})
LATER["posterior_series"] = (
    *LATER["posterior"][:2],
    LATER["posterior_set"][2] | {"embedding": "series"},
)
LATER["likelihood"] = (models.likelihood, ROW, SPLINES)
LATER["sampler_straightened"] = (models.sampler, ROW, SPLINES | {"straighten": True, "low": (-2,)})
LATER["sphere"] = (models.sphere, (3,), SPLINES)
LATER["nsf_periodic"] = (models.nsf, ROW, SPLINES | {"bounds": (-1, (1, None)), "periodic": (0,)})
LATER["maf_centred"] = FAMILIES["maf"]
LATER["ebflow_standardized"] = (models.ebflow, ROW, {})
LATER["ebflow_whitened"] = (models.ebflow, IMAGE, {"whiten": True, "whitening": "cosine"})
LATER["ebflow_decorrelated"] = (models.ebflow, IMAGE, {})
LATER["itarflow"] = (models.itarflow, IMAGE, TOKENS | {"layers": (1,), "num_classes": 2})
LATER["flow_matching"] = (models.flow_matching, IMAGE, TOKENS | {"layers": 1, "conv_width": 2})
LATER["ntm"] = (models.ntm, IMAGE, TOKENS | {"layers": 1, "blocks": 1, "sampling_steps": 2})
COUPLED = LATER["flow_matching"][2] | {"teacher": "tarflow", "num_classes": 2}
LATER["flow_matching_coupled"] = (models.flow_matching, IMAGE, COUPLED)
# The release before `published_coupling` wrote this archive.
LATER["flow_matching_first_coupling"] = LATER["flow_matching_coupled"]
LATER["biflow_exact"] = (models.biflow, IMAGE, FAMILIES["biflow"][2] | {"exact_blocks": 1})
COLUMNS = {"width": 4, "layers": 1, "bins": 2}
LATER["column_tarflow"] = (
    models.column_tarflow,
    ROW,
    COLUMNS | {"lags": 2, "elementwise": "monotone"},
)
LATER["column_tarflow_bernstein"] = (
    models.column_tarflow,
    ROW,
    COLUMNS | {"blocks": 2, "elementwise": "bernstein"},
)
GAPPY = FRAME.assign(day=["2024-01-05", None, *["2024-03-09"] * (len(FRAME) - 2)])
LATER["any_order"] = (
    models.table,
    GAPPY,
    {"public": "kind", "width": 4, "blocks": 1, "orders": 2, "verbose": False},
)
LEVELS = {"levels": 2, "width": 4, "layers": 1, "within_patch": (4,), "bins": 2, "num_classes": 2}
LATER["pyramid"] = (models.pyramid, IMAGE, LEVELS | {"detail_width": 4, "detail_layers": 1})
IMPORTED = {"patch_size": 2, "head_size": 4}
STARFLOW = {"span": 2, "widths": (4,), "layers": (1,), "conditioned": (False,)}
LATER["imported_starflow"] = (imported_starflow, IMAGE, IMPORTED | STARFLOW)
LATER["imported_jet"] = (imported_jet, IMAGE, IMPORTED | {"blocks": 1, "layers": 1, "width": 4})
SEQUENCES = {"width": 4, "layers": 1, "within_patch": (4,), "bins": 2}
LATER["sequence"] = (models.sequence, (8, 2), SEQUENCES | {"memory": 3, "period": 3})
LATER["sequence_video"] = (models.sequence, (3, *IMAGE), SEQUENCES | {"patch_size": 2})
GIVEN = {"blocks": 1, "layers": 1, "bits": None, "cond_shape": (2, 2, 1)}
LATER["tarflow_given_array"] = (models.tarflow, IMAGE, TOKENS | GIVEN)
LATER["rigid_twisted"] = (models.rigid, (1, 4), {"blocks": 1, "width": 4, "twists": 1})
LATER["cluster"] = (models.cluster, (3, 2), {"width": 4, "channels": 2, "tolerance": 1e-6})
LATER["smooth_molecule"] = (models.smooth_molecule, (22, 3), TINY | {"target": "molecule"})
ATOMS = {"target": "molecule", "blocks": 1, "layers": 1, "width": 4, "within_atom": (4,)}
LATER["tarflow_molecule"] = (models.tarflow_molecule, (22, 3), ATOMS)


def outputs(name, model):
    """Log-densities at fixed points, or the nearest that the model has."""
    shape, key = (2, *model.event_shape), jax.random.key(0)
    x = np.sin(np.arange(np.prod(shape)) + 1.0).reshape(shape).astype(np.float32)
    x = x if model.bits is None else 128 + 100 * x
    if name.startswith("fair"):
        return model.encode(FRAME, key)
    special = {
        "autoencoder": lambda: model.decoder(model.encoder(x)),
        "biflow": lambda: model.sample(key, 2),
        "biflow_exact": lambda: model.sample(key, 2),
        "flow_matching": lambda: model.sample(key, 2),
        "flow_matching_coupled": lambda: model.sample(key, 2),
        "flow_matching_first_coupling": lambda: model.sample(key, 2),
        "ntm": lambda: model.log_prob(x, key=key),
        "dgfs": lambda: model.propose(key, 2)[1],
        "liquid": lambda: model.transport(x)[1],
        "posterior": lambda: model.log_prob(x, [0.5]),
        "posterior_set": lambda: model.log_prob(x, [0.5, np.nan, -1.0]),
        "posterior_series": lambda: model.log_prob(x, [0.5, np.nan, -1.0]),
        "likelihood": lambda: model.log_prob(x, [0.5]),
        "pyramid": lambda: np.append(model.log_prob(x), model.denoise(x)),
        "sequence": lambda: model.log_prob(x, lengths=[8, 5]),
        "tarflow_given_array": lambda: model.log_prob(x, x[:, 1::2, 1::2]),
        "smooth_molecule": lambda: model.log_prob(shaken(2)),
        "tarflow_molecule": lambda: model.log_prob(shaken(2)),
        "any_order": lambda: model.log_prob(GAPPY),
        "table": lambda: model.log_prob(FRAME),
        # Only a call with a key passes through the dequantiser.
        "tarflow_local": lambda: model.log_prob(np.round(96 + x / 4), key=key),
        "pixel_flow": lambda: model.log_prob(np.round(96 + x / 4), key=key),
    }
    return np.asarray(special.get(name, lambda: model.log_prob(x))())


def pack(folder, archive):
    for marker in Path(folder).rglob("commit_success.txt"):
        marker.write_text("")  # It holds the path of the folder.
    shutil.make_archive(str(archive.with_suffix("")), "zip", folder)


def write_model(name, archive):
    with tempfile.TemporaryDirectory() as folder:
        flows.save(model := build(name), f"{folder}/model")
        np.save(f"{folder}/expected.npy", outputs(name, model))
        pack(folder, archive)


def write_format(archive):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as whole:
        expected = {}
        for name in FAMILIES:
            flows.save(model := build(name), f"{folder}/{name}")
            expected[name] = outputs(name, model)
        assert train([*RUN, f"--workdir={folder}/run", "--stop_after=2"]) == 0
        assert train([*RUN, f"--workdir={whole}"]) == 0
        expected["run"] = outputs("run", flows.load(f"{folder}/run"))
        expected["finished_run"] = outputs("run", flows.load(whole))
        shutil.rmtree(f"{folder}/run/tensorboard")  # Its files hold the name of the machine.
        np.savez(f"{folder}/expected.npz", **expected)
        pack(folder, archive)


if __name__ == "__main__":
    if not (archive := FIXTURES / f"format-{FORMAT_VERSION}.zip").exists():
        write_format(archive)
    for name in LATER:
        if not (archive := FIXTURES / "models" / f"{name}.zip").exists():
            write_model(name, archive)

"""Upgrades what an earlier release stored, in memory. No other module knows those releases.

A stored model or run holds every argument and key of its time, so one that it lacks came later.
The tables below give it the value that keeps the old behaviour, whatever the default is now.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from flows.aliases import Json
from flows.backend import files
from flows.core.builders import BUILDERS

_REVERSE_KL: Json = {"weight": 1.0, "likelihood_weight": 0.0, "force_weight": 0.0, "cooling": 0.0}
_MULTISCALE: Json = {"dequantiser_width": 0, "reversible": False}
_ALIGNMENT: Json = {"aligned_patch": "predicts", "centre_features": False}
_NO_DENOISER: Json = {"denoiser_layers": 0, "denoiser_attention": True, "denoiser_target": "noise"}
_TARFLOW: Json = {
    "attention": True,
    "neighbours": 0,
    "within_patch": [],
    "start_token": False,
    "base": "normal",
    "dequantiser_width": 0,
}
_RANGES: Json = {"bounds": None, "periodic": []}
_ADDED_ARGUMENTS: dict[str, Json] = {
    "biflow": {"early_features": False, "exact_blocks": 0},
    "cinc": _MULTISCALE,
    "cnf": {"standardize": False, **_RANGES},
    "column_tarflow": _RANGES,
    "ebflow": {"whiten": False, "standardize": False, "energy_weight": 0.0, "whitening": "cosine"},
    "finc": _MULTISCALE,
    "flow_matching": {"published_coupling": False},
    "flowback": {
        **_TARFLOW,
        **_ALIGNMENT,
        "expansion": 4,
        "norm": "layer",
        "qk_norm": False,
        "prefix_tokens": 0,
        "elementwise": "affine",
        "scale_bound": None,
        "bins": 8,
        "spline_bound": 3.0,
        "logit": None,
        "scan": None,
    },
    "glow": _MULTISCALE,
    "jet": _MULTISCALE,
    "jetformer": {"noise_std": None, "dequantiser_width": 0},
    "maf": _RANGES,
    "nanoflow": _MULTISCALE,
    "nsf": {"reversible": False, **_RANGES},
    "posterior": {"shared_units": True, "periodic": []},
    "realnvp": _MULTISCALE,
    "rigid": {"twists": 0},
    "sampler": {"straighten": False, "low": None, "high": None, "periodic": []},
    "simflow": {**_ALIGNMENT, "perceptual_weight": 0.0},
    "starflow": {"dequantiser_width": 0, **_NO_DENOISER},
    "tarflow": _TARFLOW | _NO_DENOISER,
}
# Every builder with a condition vector gained `cond_dropout`, and four of them `cond_shape`.
_WITH_VECTORS = (
    *("cinc", "cnf", "column_tarflow", "finc", "flow_matching", "flowback", "glow", "itarflow"),
    *("jet", "maf", "nanoflow", "nsf", "ntm", "pixel_autoregressive", "pixel_flow"),
    *("pixel_flowback", "pyramid", "realnvp", "simflow", "starflow", "tarflow"),
)
_WITH_ARRAYS = ("flow_matching", "glow", "pyramid", "tarflow")
_WITH_ORDERS = ("flowback", "itarflow", "starflow", "tarflow")
_ADDED_KEYS: Json = {
    "epochs": None,
    "init_from": None,
    "reinit": [],
    "freeze": [],
    "keep_best": None,
    "best_mode": None,
    "blocks_every": 0,
    "data": {
        "alpha": True,
        "any_order": None,
        "channels_first": None,
        "day_first": None,
        "depth": None,
        "join_gaps": False,
        "order": "stored",
        "pixel_range": None,
        "public": [],
        "shift": 0,
        "time": None,
        "window": None,
    },
    "objective": {"name": None},
    "optimizer": {"name": "adamw"},
    "tracker": {"name": "tensorboard"},
    "sample": {"guidance_rule": None, "anneal": None, "attention_temperature": None},
    "quality": {
        "every": 0,
        "num": 1000,
        "limit": 10_000,
        "reference": None,
        "features": "dinov2",
        "feature_weights": None,
        "feature_resolution": None,
    },
    "dry_run": {"device": None, "batch_size": 256},
}
# With discretised=True, these builders made what now has its own, which fixes some arguments.
_DISCRETISED = {"tarflow": "pixel_autoregressive", "flowback": "pixel_flowback"}
_FIXED_WHEN_DISCRETISED = (
    "blocks",
    "base",
    "start_token",
    "noise_std",
    "logit",
    "dequantiser_width",
    "scan",
    "cond_shape",
    "order",
    *_NO_DENOISER,
)
_UNKNOWN_PRESET = "(not recorded)"
# With these values, the standardisation of a condition or of heavy tails changes nothing, and
# neither do the widening and the screen of a posterior.
_NEUTRAL_ARRAYS = {
    "cond_centre": 0,
    "cond_log_scale": 0,
    "cond_bend": 0,
    "cond_initialized": True,
    "tail_bend": 0,
    "log_widening": 0,
    **{f"screen_{name}": 0 for name in ("units", "axes", "spread", "only", "points", "gaps")},
    **{f"screen_{name}": 0 for name in ("scores", "level", "counts")},
}


def upgrade_recipe(value: Any) -> Any:
    """The content of model.json, or a part of it, with every argument of its builders."""
    if not isinstance(value, dict):
        return value
    upgraded = {key: upgrade_recipe(item) for key, item in value.items()}
    builder, arguments = upgraded.get("builder"), upgraded.get("arguments")
    if isinstance(builder, str) and isinstance(arguments, dict):
        upgraded["builder"], upgraded["arguments"] = _upgrade_call(builder, arguments)
    return upgraded


def upgrade_config(config: Json, version: int) -> Json:
    """A run's config with every key. `version` is the format version in the run's run.json."""
    config = _filled(config, _ADDED_KEYS)
    model = upgrade_recipe(config.get("model", {}))
    if "name" in model:
        name, arguments = _upgrade_call(model["name"], model)
        config["model"] = arguments | {"name": name}
    if config["optimizer"]["name"] in ("adamw", "muon"):
        config["optimizer"].setdefault("decay", None)
    if config["objective"]["name"] == "score_matching":
        config["objective"].setdefault("energy_weight", 0.0)
    # The options of reverse KL had a section, which only a run with that loss could change.
    if (options := config.pop("reverse_kl", _REVERSE_KL)) != _REVERSE_KL:
        config["objective"] = {"name": "reverse_kl", **options}
    if version == 1 and config["keep_best"] is not None:
        config["keep_best"] = _renamed_figure(config["keep_best"])
    return config


def upgrade_run(record: Json, folder: epath.Path) -> Json:
    """The content of the run.json in `folder`, with every entry of the present format."""
    version = record["format_version"]
    if version == 1:
        has_saved = _has_saved(record, folder)
        record = record | {"preset": _UNKNOWN_PRESET, "code": {}, "has_saved": has_saved}
        if "config" not in record:
            record["config"] = _config_as_trained(folder)
    return record | {"config": upgrade_config(record["config"], version)}


def may_come_from_preset(record: Json, builder: str) -> bool:
    """Whether a run that has not recorded its preset may be from one with this builder."""
    stored = record["config"]["model"]["name"]
    # The preset `table` built the spline flow then.
    fits = stored == builder or (stored, builder) == ("table", "any_order")
    return record["preset"] == _UNKNOWN_PRESET and fits


def upgrade_index(index: Json) -> Json:
    """The index of a folder of arrays, with its notes in the present format."""
    if "format_version" in index:
        return index
    index = copy.deepcopy(index) | {"format_version": 1}
    if "best_by" in (progress := index.get("progress", {})):
        progress["best_by"] = " ".join(map(_renamed_figure, progress["best_by"].split(" ")))
    return index


def absent_arrays(
    index: Json, wanted: Mapping[str, jax.ShapeDtypeStruct], stored: Collection[str]
) -> dict[str, np.ndarray]:
    """Those of the `wanted` arrays that the format of `index` lacked, set to change nothing."""
    if index["format_version"] > 1:
        return {}
    absent = {}
    for name, like in wanted.items():
        variable = name.rpartition("/")[2]
        if variable in _NEUTRAL_ARRAYS and name not in stored:
            absent[name] = np.full(like.shape, _NEUTRAL_ARRAYS[variable], like.dtype)
    return absent


def _upgrade_call(builder: str, arguments: Json) -> tuple[str, Json]:
    """The builder and the arguments that now make the same model."""
    # A user's builder may have taken the name of one of ours, and has not changed.
    if builder not in BUILDERS or not BUILDERS[builder].__module__.startswith("flows."):
        return builder, arguments
    arguments = _filled(arguments, _ADDED_ARGUMENTS.get(builder, {}))
    if builder in _WITH_VECTORS:
        arguments.setdefault("cond_dropout", 0.0)
    if builder in _WITH_ARRAYS:
        arguments.setdefault("cond_shape", None)
    if builder in _WITH_ORDERS:
        arguments.setdefault("order", "raster")
    if builder in _DISCRETISED and arguments.pop("discretised", False):
        kept = {k: v for k, v in arguments.items() if k not in _FIXED_WHEN_DISCRETISED}
        return _DISCRETISED[builder], kept
    return builder, arguments


def _filled(stored: Json, added: Json) -> Json:
    """A copy of `stored`, with the entries of `added` that it or one of its sections lacks."""
    filled = copy.deepcopy(stored)
    for key, value in added.items():
        if isinstance(value, dict):
            filled[key] = _filled(filled.get(key, {}), value)
        else:
            filled.setdefault(key, value)
    return filled


def _renamed_figure(name: str) -> str:
    """Format 1 called the Fréchet distance in Inception's features `fid` under any protocol."""
    return "quality_frechet_distance" if name == "quality_fid" else name


def _has_saved(record: Json, folder: epath.Path) -> bool:
    """Format 1 made its folder of checkpoints before its log, so a log alone shows a loss."""
    names = files.names(folder)
    has_resumed = len(record["starts"]) > 1
    return has_resumed or ("metrics.jsonl" in names and "checkpoints" not in names)


def _config_as_trained(folder: epath.Path) -> Json:
    """A user may have edited config.json, but model.json shows what the weights were trained as."""
    config = files.read_json(folder / "config.json")
    for key, value in files.read_json(folder / "model.json")["arguments"].items():
        # The config names a part by its path, and leaves the classes and bits to the data.
        is_comparable = not isinstance(value, dict) and key not in ("num_classes", "bits")
        if key in config["model"] and is_comparable:
            config["model"][key] = value
    return config

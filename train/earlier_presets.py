"""Keeps the commands and runs of earlier releases working where a preset has changed since."""

import logging
from typing import Any

from configs import table, table_spline
from flows.storage.runs import flatten

# Values by dotted key.
Flat = dict[str, Any]

_MUON = ("optimizer.name", "optimizer.decay")
# These keys of each preset have had other values in a release.
CHANGED = {
    "biflow_fashion": (*_MUON, "model.early_features", "model.exact_blocks", "model.expansion"),
    "flowback_fashion": (
        "model.alignment_weight",
        "model.centre_features",
        "model.feature_resolution",
    ),
    "jetformer_fashion": (*_MUON, "model.curriculum", "model.latent_noise", "model.noise_std"),
    "simflow_fashion": (*_MUON, "model.perceptual_weight"),
    "jet_imagenet64": ("data.source",),
    "realnvp_imagenet32": ("data.source",),
    "tarflow_imagenet64_bpd": ("data.source",),
}
_FLOW_SIZES = ("layers", "hidden", "bins", "spline_bound", "activation", "scan")
_FLOW_CHOICES = ("data.heavy_tails", "data.group", "objective.name")


def as_the_run_began(name: str, given: Flat, stored: Flat) -> Flat:
    """The preset `name`, with the `stored` run's own values for the keys that have changed."""
    if stored.get("model.name") != given.get("model.name"):
        return given
    changed = CHANGED.get(name, ())
    kept = {key: value for key, value in given.items() if key not in changed}
    return kept | {key: stored[key] for key in changed if key in stored}


def with_the_flow(given: Flat, flags: Flat, stored: Flat) -> Flat:
    """`given`, with `table_spline`'s values for those of `table` if any key asks for the flow."""
    new, old = (flatten(one.get_config().to_dict()) for one in (table, table_spline))
    asked = given | flags
    if not (given.get("data.any_order") or given.get("model.name") == new["model.name"]):
        return given
    causes = [key for key in _FLOW_CHOICES if asked.get(key)]
    causes += [f"model.{key}" for key in _FLOW_SIZES if f"model.{key}" in asked]
    causes += ["data.any_order"] * (asked.get("data.any_order") is False)
    causes += ["model.name"] * (asked.get("model.name") != new["model.name"])
    causes += ["the run's model"] * (stored.get("model.name") == old["model.name"])
    if not causes:
        return given
    logging.getLogger("flows").info("Because of %s, the preset is table_spline.", causes[0])
    return given | {key: old[key] for key in old if key in given and given[key] == new[key]}

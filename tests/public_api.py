"""Lists the public interface. `make api` records it."""

import argparse
import importlib
import inspect
import json
from pathlib import Path

from flax import nnx

import configs
import flows
from eval import doctor
from eval import main as evaluate
from flows.core.builders import find_builder
from flows.models.physics.liquid import Liquid
from flows.models.transformer.jetformer.model import JetFormer
from flows.models.transformer.sequence.model import SequenceFlow
from flows.models.vector.ebflow import EBFlow
from flows.tables.models.fair.model import FairModel
from flows.tables.models.table_model import TableDensity
from train import config, export, import_checkpoint, prepare, simulate
from train import main as train

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "tests/fixtures/public-api.json"
PARTS = "models bijectors bases nets objectives targets molecules pretrained plots interop testing"
PARTS += " training evaluation"
MODULES = ["flows", *(f"flows.{name}" for name in PARTS.split())]
MODULES += ["flows.variables", "flows.data.sources", "flows.data.tables.read"]
# Methods that the trainer and the objectives call, and users do not.
INTERNAL = {
    "adopt",
    "check_source",
    "numbered",
    "make_batch",
    "make_dataset",
    "checked_batch",
    "for_each_cond",
    "sampling_batch",
    "values_per_example",
}
INTERNAL |= {"latent_batch", "score_values", "read_conditions", "trajectory", "map", "adapt"}
INTERNAL |= {"draw_values", "possible_conditions", "coding", "modelled", "order"}
INTERNAL |= {"as_dict", "array_of", "with_null_branch", "drops_labels", "drops_vector"}
INTERNAL |= {"has_global_part", "noise_unit", "takes_array", "in_order"}
INTERNAL |= {"split", "join", "without_labels", "drop_labels", "check", "for_block", "record"}
# What users override, or call to make a part.
EXTENDED = {
    "Bijector": "forward_and_log_det inverse_and_log_det initialize",
    "Map": "forward inverse forward_guided",
    "Base": "log_prob sample statistics",
    "Objective": "__call__ evaluate",
    "Solver": "solve",
    "Tracker": "log log_picture close",
    "Split": "divide join counted",
    "Channels": "halves",
    "Mask": "checkerboard stripes",
    "Permute": "random reverse",
    "TextEncoder": "open encode",
    "VisionEncoder": "open encode",
    "PretrainedAutoencoder": "open encode",
}
# Their constructors are not for users, or are another library's.
OPAQUE = (Exception, nnx.Variable, flows.Context, flows.Estimate)
# Builders return these, so their methods are public although the classes are not.
RETURNED = {
    "jetformer": [JetFormer.caption],
    "ebflow": [EBFlow.energy, EBFlow.log_normalizer],
    "sequence": [SequenceFlow.forecast, SequenceFlow.padded],
    "liquid": [Liquid.transport],
    "fair": [FairModel.encode, FairModel.predict, FairModel.distance],
}


def exported():
    """By module, each public object by its name."""
    modules = map(importlib.import_module, MODULES)
    found = {m.__name__: {name: getattr(m, name) for name in m.__all__} for m in modules}
    return {
        module: {name: value for name, value in names.items() if not inspect.ismodule(value)}
        for module, names in found.items()
    }


def members(cls):
    """The public methods and properties of a class of `flows` itself, or of a builder's model."""
    if not inspect.isclass(cls):
        return {method.__name__: method for method in RETURNED.get(cls.__name__, [])}
    if cls.__name__ in EXTENDED:
        return {name: getattr(cls, name) for name in EXTENDED[cls.__name__].split()}
    if cls.__name__ not in flows.__all__:
        return {}
    own = (vars(TableDensity) if issubclass(cls, TableDensity) else {}) | vars(cls)
    own = {n: v for n, v in own.items() if not n.startswith(("_", "check_"))}
    kinds = (property, classmethod, type(members))
    return {
        n: getattr(cls, n) for n, v in own.items() if isinstance(v, kinds) and n not in INTERNAL
    }


def arguments(value):
    """Each argument as text: its name, with * if it needs that, and any default."""
    if isinstance(value, property) or (inspect.isclass(value) and issubclass(value, OPAQUE)):
        return []
    found = []
    for p in inspect.signature(
        value.__init__ if inspect.isclass(value) else value
    ).parameters.values():
        if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            plain = isinstance(p.default, bool | int | float | str | tuple | None)
            default = "" if p.default is p.empty else f"={p.default!r}" if plain else "=..."
            found.append("*" * (p.kind is p.KEYWORD_ONLY) + p.name + default)
    return found


def flags(name, parser):
    found = {name: []}
    for action in parser._actions:
        found[name] += [f"*{flag}={action.default!r}" for flag in action.option_strings]
        if isinstance(action, argparse._SubParsersAction):
            for task, own in action.choices.items():
                found |= flags(f"{name} {task}", own)
    return found


def interface():
    found = {}
    for module, names in exported().items():
        for name, value in names.items():
            found[f"{module}.{name}"] = arguments(value)
            for member, method in members(value).items():
                found[f"{module}.{name}.{member}"] = arguments(method)
    found |= {
        f"model.name={name}": arguments(find_builder(name))
        for name in ("table", "any_order", "fair")
    }
    found |= flags("flows-train", train.make_parser()) | flags("flows-eval", evaluate.make_parser())
    found |= flags("flows-import", import_checkpoint.make_parser())
    found |= flags("flows-export", export.make_parser())
    found |= flags("flows-prepare", prepare.make_parser())
    found |= flags("flows-simulate", simulate.make_parser())
    found |= flags("flows-doctor", doctor.make_parser())
    keys = config.flatten(config.defaults().to_dict())
    found["config"] = [f"*{key}={value!r}" for key, value in keys.items()]
    return found | {"presets": [f"*{name}=" for name in sorted(configs.PRESETS)]}


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in interface().items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")

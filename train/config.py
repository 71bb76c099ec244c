"""From a preset or a file, and flags, to one checked config."""

import inspect
import logging
import math
import typing
from collections.abc import Sequence
from pathlib import Path

from etils import epath
from ml_collections import ConfigDict

from flows.aliases import Json
from flows.backend import files, retries
from flows.core import builders
from flows.core.dataset import Dataset
from flows.core.objective import OBJECTIVES
from flows.core.schedule import interval_for, steps_for
from flows.core.target import TARGETS, completed
from flows.data import splits
from flows.errors import InputError, check_positive, suggest
from flows.storage.arrays import checkpoint_steps
from flows.storage.models import CHECKPOINTS, read_description
from flows.storage.runs import CONFIG, RUN, flatten, read_config, read_run
from flows.training.optimizer import OPTIMIZERS
from flows.training.trackers import TRACKERS
from flows_commands import common, values

from . import configs, key_hints, resuming
from .defaults import defaults

# A config is nested dicts of values that JSON can hold.
Config = Json
# The type of each dotted key.
Kinds = dict[str, values.Kind]

# The data decides these builder arguments, unless the config does.
FROM_DATA = ("num_classes", "bits", "cond_shape")
DEFAULT_STEPS = 1000
_USE_THE_FLOW = "Use --config=table_spline."
# The `name` in each of these sections picks a part. The run supplies the listed arguments.
NAMED_PARTS = {
    "target": (TARGETS, ()),
    "objective": (OBJECTIVES, ("log_density",)),
    "optimizer": (OPTIMIZERS, ("steps",)),
    "tracker": (TRACKERS, ("folder", "step", "config")),
}


def load_config(
    name: str | None, overrides: Sequence[str] = (), workdir: str | None = None
) -> Config:
    """The preset or file `name` on top of the defaults, then the flags `--config.KEY=VALUE`.

    Without a name, the config is that of the run in `workdir`. Once that run has a checkpoint,
    its config replaces the defaults, and its own preset too.
    """
    texts = values.split_flags(overrides, "--config.")
    folder = files.absolute(workdir) if workdir else None
    stored = flatten(_read_run_config(folder)) if folder else {}
    if name is None and not stored and "init_from" not in texts:
        cause = f"There is no run in {workdir} to resume. " if workdir else ""
        raise InputError(f"{cause}Give --config=NAME_OR_FILE; --list_presets shows the presets.")
    given = stored if name is None else flatten(_read(name))
    given = _with_source_model(given, texts, stored)
    if folder and stored and name is not None and checkpoint_steps(folder / CHECKPOINTS):
        given = resuming.on_top_of_run(name, given, texts, stored, read_run(folder))
    base = defaults()
    kinds = _types(base) | dict.fromkeys(["freeze", "reinit"], tuple[str, ...])
    kinds |= {f"data.{key}": kind for key, kind in splits.option_types().items()}
    builder = texts.get("model.name", given.get("model.name", base.model.name))
    kinds |= {f"model.{key}": kind for key, (_, kind) in _builder_arguments(builder).items()}
    if builder != given.get("model.name", builder):
        given = _for_another_builder(given, kinds, builder)
    config = default_values(builder)
    for section in NAMED_PARTS:
        _add_named_part(section, config, kinds, given, texts)
    for key in [*given, *texts]:
        if key not in kinds:
            raise InputError(f"Unknown config key '{key}'. {_hint(key, kinds, builder)}")
    if isinstance(given.get("data.condition"), str):
        given["data.condition"] = (given["data.condition"],)
    config |= {key: values.conform(key, value, kinds[key]) for key, value in given.items()}
    config |= {key: values.parse(key, text, kinds[key]) for key, text in texts.items()}
    if unset := [key for key, value in config.items() if value is inspect.Parameter.empty]:
        raise InputError(f"This config needs a value for --config.{unset[0]}.")
    check_positive(**{key: config[key] for key in ("checkpoint_every", "keep_checkpoints")})
    config |= _implied_declarations(config, texts) | _length(config, texts)
    nested = _nest(config)
    # Paths are made absolute, so that the run resumes from any working directory.
    for key, path in parts(nested).items():
        if Path(path).expanduser().exists():
            nested["model"][key] = str(Path(path).expanduser().absolute())
    if nested["reinit"] and nested["init_from"] is None:
        raise InputError("reinit names arrays that are not loaded, so it needs init_from.")
    nested["init_from"] = _absolute(nested["init_from"])
    nested["target"] = completed(nested["target"])
    return nested | {"data": splits.with_absolute_paths(nested["data"])}


def _read_run_config(folder: epath.Path) -> Config:
    """The config of the run in `folder`, or an empty one if there is no run."""
    names = retries.retried(lambda: files.names(folder), f"list {folder}")
    return read_config(folder) if RUN in names and CONFIG in names else {}


def _hint(key: str, kinds: Kinds, builder: str) -> str:
    """What to do about a key that is not among the `kinds`."""
    section, _, name = key.partition(".")
    if builder == "any_order" and section == "model" and name in _builder_arguments("table"):
        return f"It belongs to the spline flow. {_USE_THE_FLOW}"
    if section in OBJECTIVES:
        return f"Set objective.name={section}, and give its options as objective.{name}."
    return key_hints.hint(key, kinds)


def _for_another_builder(given: Config, kinds: Kinds, builder: str) -> Config:
    """`given`, without those of its own builder's arguments that `builder` cannot take."""
    unfit = [
        key
        for key, value in given.items()
        if key.startswith("model.") and not (key in kinds and _is_of_type(value, kinds[key]))
    ]
    if unfit:
        logging.getLogger("flows").info("Left out for %s: %s.", builder, ", ".join(unfit))
    return {key: value for key, value in given.items() if key not in unfit}


def _is_of_type(value: object, kind: values.Kind) -> bool:
    try:
        values.conform("", value, kind)
    except InputError:
        return False
    return True


def _implied_declarations(config: Config, texts: dict[str, str]) -> Config:
    """The keys of `data` that follow from a table's model."""
    if config["model.name"] == "any_order":
        asked = [key for key in ("data.heavy_tails", "data.group", "objective.name") if config[key]]
        if config["data.any_order"] is False:
            asked.append("data.any_order=False")
        if asked:
            raise InputError(f"The any-order model cannot take {asked[0]}. {_USE_THE_FLOW}")
        return {"data.any_order": True}
    if config["data.any_order"]:
        raise InputError(
            f"data.any_order, which --config=table sets, is not for {config['model.name']}. "
            f"{_USE_THE_FLOW}"
        )
    if config["model.name"] != "fair" or "data.condition" in texts:
        return {}
    roles = (config["model.sensitive"], config["model.label"])
    if not all(roles) or set(roles) == set(config["data.condition"]):
        return {}
    return {"data.condition": roles, "data.categorical": (*config["data.categorical"], *roles)}


def _length(config: Config, texts: dict[str, str]) -> Config:
    """The keys `steps` and `epochs`, of which one is left to set the length of the run."""
    steps, epochs = config["steps"], config["epochs"]
    if epochs is None:
        return {"steps": DEFAULT_STEPS if steps is None else steps}
    check_positive(epochs=epochs)
    if "epochs" in texts and "steps" in texts and steps is not None:
        raise InputError("Give --config.steps or --config.epochs, not both.")
    if "epochs" in texts or not steps:
        return {"steps": 0}
    if "steps" not in texts:
        logging.getLogger("flows").warning(
            "The config has both steps and epochs, and its %d steps count. For the epochs, set "
            "steps to None.",
            steps,
        )
    return {"epochs": None}


def with_length(config: Config, train: Dataset | None) -> Config:
    """`config` with a number of steps in place of `epochs` or of 0, and likewise `eval_every`."""
    steps, epochs = config["steps"], config["epochs"]
    if steps == 0:
        if train is None:
            key = "steps=0" if epochs is None else "epochs"
            raise InputError(f"{key} follows the size of the data, and there is none. Set steps.")
        if epochs is None:
            steps = steps_for(len(train))
        else:
            check_positive(batch_size=config["batch_size"])
            steps = math.ceil(epochs * len(train) / config["batch_size"])
    eval_every = config["eval_every"] or interval_for(steps)
    return config | {"steps": steps, "epochs": None, "eval_every": eval_every}


def _with_source_model(given: Config, texts: dict[str, str], stored: Config) -> Config:
    """`given`, with the builder and arguments of the model that `init_from` names.

    They replace those of a preset. A file that names the model itself may change them.
    """
    in_file = given.get("init_from")
    flagged = "init_from" in texts
    source = values.parse("init_from", texts["init_from"], str | None) if flagged else in_file
    if not isinstance(source, str):
        return given
    if _absolute(source) != _absolute(in_file):
        given = {key: value for key, value in given.items() if not key.startswith("model.")}
    elif given.keys() >= default_values(given.get("model.name", "tarflow")).keys():
        return given  # A run's config.json is complete.
    if stored.get("init_from") == _absolute(source) and not Path(source).expanduser().exists():
        # The run holds all that it needs, so its source may be gone.
        return {key: value for key, value in stored.items() if key.startswith("model.")} | given
    recipe = read_description(source)[1]
    if recipe["builder"] == "on_table":
        recipe = recipe["arguments"]
    if recipe["builder"] is None or texts.get("model.name", recipe["builder"]) != recipe["builder"]:
        return given
    known, arguments = _builder_arguments(recipe["builder"]), recipe["arguments"]
    # The new data decides the classes, but a model without any stays so.
    model = {k: v for k, v in arguments.items() if k in known and not (k in FROM_DATA and v)}
    return flatten({"model": {"name": recipe["builder"], **model}}) | given


def _absolute(path: str | None) -> str | None:
    return str(files.absolute(path)) if path and files.is_local(path) else path


def parts(config: Config) -> dict[str, str]:
    """The builder's arguments that name another model or a pretrained network."""
    keys = builders.submodels(builders.find_builder(config["model"]["name"]))
    return {
        key: value
        for key, value in config["model"].items()
        if key in keys and isinstance(value, str)
    }


def default_values(builder: str) -> Config:
    """The value of each dotted key that a config leaves out."""
    own = {f"model.{key}": default for key, (default, _) in _builder_arguments(builder).items()}
    return flatten(defaults().to_dict()) | own


def _add_named_part(
    section: str, config: Config, kinds: Kinds, given: Config, texts: dict[str, str]
) -> None:
    """Gives a section the defaults and types of its part's arguments, in place of the usual's."""
    (registry, supplied), key = NAMED_PARTS[section], f"{section}.name"
    kinds[key] = str if section == "optimizer" else str | None
    in_file = given.get(key, config[key])
    name = values.parse(key, texts[key], kinds[key]) if key in texts else in_file
    options = {} if name is None else registry.options(name, skip=supplied)
    own = {f"{section}.{option}": entry for option, entry in options.items()}
    for old in {*given, *config} - {key, "optimizer.average"}:
        # A file's options belong to its own part. Optimizers share those of the same name.
        if old.startswith(f"{section}.") and not (section == "optimizer" and old in own):
            if name != in_file or (old in config and given.get(old) == config[old]):
                given.pop(old, None)
            config.pop(old, None)
            kinds.pop(old, None)
    for option, (default, kind) in own.items():
        config[option], kinds[option] = default, kind


def _read(name: str) -> Config:
    if name in configs.PRESETS:
        return configs.merged(defaults().to_dict(), **configs.PRESETS[name]())
    if name.lower().endswith(".json") or (files.absolute(name) / CONFIG).exists():
        path = files.absolute(name)
        path = path if name.lower().endswith(".json") else path / CONFIG
        is_of_run = path.name == CONFIG and (path.parent / RUN).exists()
        return read_config(path.parent) if is_of_run else files.read_json(path)
    if not (name.endswith(".py") or "/" in name):
        raise InputError(f"Unknown preset '{name}'. {suggest(name, configs.PRESETS)}")
    module = common.import_file(name)
    config = module.get_config() if hasattr(module, "get_config") else None
    if not isinstance(config, ConfigDict | dict):
        raise InputError(f"{name} must define get_config(), which returns a dict or a ConfigDict.")
    return config.to_dict() if isinstance(config, ConfigDict) else config


def _types(config: ConfigDict, prefix: str = "") -> Kinds:
    kinds: Kinds = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            kinds |= _types(value, f"{key}.")
        else:
            kind = config.get_type(key)
            kinds[prefix + key] = kind | None if value is None else kind
    return kinds


def _builder_arguments(name: str) -> dict[str, tuple[object, values.Kind]]:
    """The default and the type of each argument that a config may set."""
    builder = builders.find_builder(name)
    hints = typing.get_type_hints(builder)
    found: dict[str, tuple[object, values.Kind]] = {}
    for key, parameter in list(inspect.signature(builder).parameters.items())[1:]:
        if key in ("rngs", "schema", "target"):
            continue
        if key in FROM_DATA:
            found[key] = (None, tuple[int, ...] | None if key == "cond_shape" else int | None)
        elif key in builders.submodels(builder):
            found[key] = (parameter.default, str | dict | None)
        else:
            found[key] = (parameter.default, hints.get(key, object))
    return found


def _nest(flat: Config) -> Config:
    config: Config = {}
    for key, value in flat.items():
        section, dot, name = key.partition(".")
        if dot:
            config.setdefault(section, {})[name] = value
        else:
            config[key] = value
    return config

"""From a checked config to the data, the model and the other parts of a run."""

import functools
import inspect
import logging
from collections.abc import Callable

import numpy as np
import optax

from flows.aliases import Json
from flows.backend import files
from flows.core import builders
from flows.core.dataset import DataInfo, Dataset, Splits, Subset
from flows.core.model import Model
from flows.core.objective import OBJECTIVES
from flows.data import splits
from flows.data.images.degradations import Degradation
from flows.data.images.folder_structure import some
from flows.data.images.pairs import Paired
from flows.errors import InputError
from flows.molecules import Molecule
from flows.objectives import Objective, reverse_kl
from flows.storage import hub
from flows.storage.runs import RUN, configured_target, flatten, read_run
from flows.training.optimizer import OPTIMIZERS
from flows.training.trackers import TRACKERS, Tracker
from flows.training.trainer import Settings

from .config import DEFAULT_STEPS, FROM_DATA, NAMED_PARTS, Config, parts, with_length


def open_data(config: Config, schema: Json | None = None) -> tuple[Splits | None, DataInfo]:
    """The splits, which a run on a target may do without, and what an example is."""
    target = configured_target(config)
    if target is not None and not config["data"]["source"]:
        if isinstance(target, Molecule):
            raise InputError(
                "A molecule's flow learns from a trajectory. Make one with flows-simulate, and "
                "give its folder as --config.data.source."
            )
        return None, DataInfo("vector", target.shape)
    source = splits.open_splits(config["data"], target, schema)
    return source, source.train.info


def model_maker(config: Config, info: DataInfo) -> Callable[[], Model]:
    """What builds the config's model, with the shape, classes and bit depth from the data."""
    arguments = {key: value for key, value in config["model"].items() if key != "name"}
    name = config["model"]["name"]
    parameters = inspect.signature(builders.find_builder(name)).parameters
    if "schema" in parameters and info.schema is None:
        raise InputError(f"The builder {name} needs a table file as --config.data.source.")
    if info.cond_shape and "cond_shape" not in parameters:
        raise InputError(
            f"The data has an array as its condition, which the builder {name} cannot take. "
            "Use tarflow, pyramid, glow or flow_matching."
        )
    if name == "sequence" and info.kind != "sequence":
        raise InputError(
            "The builder sequence needs sequences. Set --config.data.window to their length, or "
            "to 0, and give a table or a NumPy file as the source."
        )
    if info.columns and {"columns", "time_step"} <= parameters.keys():
        arguments |= {"columns": info.columns, "time_step": info.time_step}
    found = vars(info) | ({"bits": None} if info.kind == "array" else {})
    for key in FROM_DATA:
        if key in arguments and arguments[key] is None:
            arguments[key] = found[key]
    if info.kind in ("image", "array") and arguments.get("bits", found["bits"]) != found["bits"]:
        raise InputError("Set the bit depth with --config.data.bits; the model follows the data.")
    if "target" in parameters:
        arguments["target"] = configured_target(config)
    if info.schema is not None and "schema" not in parameters:
        name, arguments = "on_table", {"builder": name, "arguments": arguments}
    if info.schema is not None:
        arguments["schema"] = info.schema
    shape = next(iter(inspect.signature(builders.find_builder(name)).parameters))
    return functools.partial(builders.build, name, {shape: info.shape, **arguments}, config["seed"])


def check_classes(config: Config, model: Model, info: DataInfo) -> None:
    """Raises an error for labels that the model, or a run that it learns from, would misread."""
    classes = model.conditioning.num_classes if model.conditioning else 0
    if classes and not info.num_classes:
        raise InputError(f"model.num_classes is {classes}, but the data has no labels.")
    if 0 < classes < info.num_classes:
        raise InputError(
            f"Label {info.num_classes - 1} in the data is out of range: model.num_classes is "
            f"{classes}. Leave it unset to take the count from the data, or from a teacher."
        )
    # Only a builder without that argument has its classes from one of its parts.
    if not classes or "num_classes" in config["model"]:
        return
    for key, path in parts(config).items():
        if ((run := hub.locate(path)) / RUN).exists():
            names = tuple(read_run(run)["data"]["info"]["class_names"])
            if names != info.class_names:
                raise InputError(
                    f"The {key} was trained on the classes {some(names)}, but the data has "
                    f"{some(info.class_names)}. They must be the same, in the same order."
                )


def check_condition(model: Model, train: Dataset | None) -> None:
    """Raises an error for a model that needs a condition vector which the data lacks."""
    conditioning = model.conditioning
    if conditioning and conditioning.is_array and train is not None:
        return _check_inputs(model, conditioning.vector_shape, train)
    size = conditioning.size if conditioning and not conditioning.text else 0
    if not size or train is None or train.info.schema is not None:
        return
    cond = train.take(np.zeros(1, np.int32)).get("cond")
    is_label = train.info.num_classes and not isinstance(cond, dict)
    if cond is None or is_label:
        raise InputError(
            f"model.cond_size is {size}, but the data has no condition vectors. "
            "A table has them, from the columns in --config.data.condition."
        )


def _check_inputs(model: Model, shape: tuple[int, ...], train: Dataset) -> None:
    if train.info.cond_shape != shape:
        found = f"inputs of shape {train.info.cond_shape}" if train.info.cond_shape else "no inputs"
        raise InputError(
            f"model.cond_shape is {shape}, but the data has {found}. Leave it unset, and name the "
            "inputs with --config.data.condition."
        )
    pairs = train
    while isinstance(pairs, Subset) and not isinstance(pairs, Paired):
        pairs = pairs.whole
    is_derived = isinstance(pairs, Paired) and isinstance(pairs.inputs, Degradation)
    if is_derived and model.bits is None and not model.noise.gaussian:
        logging.getLogger("flows").warning(
            "These inputs fix a part of each real array exactly, so its density has no limit and "
            "the score no meaning. Add noise with --config.model.noise_std, such as 0.02."
        )


def objective(config: Config, model: Model) -> Objective:
    """The named loss, else reverse KL to a target that the model does not hold, else its own."""
    target, name = configured_target(config), config["objective"]["name"]
    if name is None and target is not None and model.target is None:
        return reverse_kl(target)
    if name is None:
        return model.default_objective()
    if target is None and "log_density" in OBJECTIVES.options(name):
        raise InputError(f"The objective {name} needs --config.target.name.")
    return OBJECTIVES.make(name, **_options("objective", config, log_density=target))


def settings(config: Config) -> Settings:
    own = {key: config[key] for key in inspect.signature(Settings).parameters if key in config}
    return Settings(**own, average=config["optimizer"]["average"])


def optimizer(config: Config) -> optax.GradientTransformation:
    name = config["optimizer"]["name"]
    return OPTIMIZERS.make(name, config["steps"], **_options("optimizer", config))


def tracker(config: Config, folder: files.PathLike, step: int) -> Tracker:
    if config["tracker"]["name"] is None:
        return Tracker()
    options = _options("tracker", config, folder=folder, step=step, config=flatten(config))
    return TRACKERS.make(config["tracker"]["name"], **options)


def check_without_data(config: Config) -> None:
    """Raises the errors of the loop's and the optimizer's keys, before any data is read."""
    assumed = with_length(config | {"steps": config["steps"] or DEFAULT_STEPS}, None)
    settings(assumed)
    optimizer(assumed)


def _options(section: str, config: Config, /, **supplied: object) -> Config:
    """Those of a section's keys, and of the `supplied` arguments, that its named part takes."""
    options = config[section] | supplied
    taken = NAMED_PARTS[section][0].options(options.pop("name"))
    return {key: value for key, value in options.items() if key in taken}

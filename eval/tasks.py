"""Translates flags into the arguments of a task, and writes the files that they ask for."""

import argparse
import functools
import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import flows
from flows import evaluation
from flows.aliases import Json
from flows.core.target import Target
from flows.errors import InputError
from flows.evaluation.examples import num_classes, read_inputs
from flows.evaluation.sampling import SamplerOptions
from flows.evaluation.tasks import TASKS
from flows.molecules import trajectories
from flows.plots.arrays import pairs_picture
from flows.plots.named_grid import named_grid
from flows.plots.pictures import has_picture, picture
from flows.tables.models.table_model import TableModel
from flows_commands import values

from . import uses
from .forecasts import forecast
from .loaded_run import Command, Flags, LoadedRun, data_changes
from .molecules import molecule, sample_frames
from .writers import TABLES, check_output, write


def add_own_flags(flags: argparse.ArgumentParser, task: str) -> None:
    """Adds a flag for each argument of a user's task, except for the model and the data."""

    def read(kind: Any, text: str) -> Any:
        try:
            return values.parse("it", text, kind)
        except InputError as error:
            raise argparse.ArgumentTypeError(error) from None

    flags.description = inspect.getdoc(TASKS[task])
    for name, (default, kind) in list(TASKS.options(task, skip=["data"]).items())[1:]:
        required = default is inspect.Parameter.empty
        kind = type(default) if kind is Any and not required and default is not None else kind
        settings: Flags = {"nargs": "?", "const": True} if kind is bool else {}
        settings |= {"required": True} if required else {"default": default, "help": "%(default)s"}
        flags.add_argument(f"--{name}", type=functools.partial(read, kind), **settings)


def open_run(flags: Flags, data_flags: Sequence[str]) -> LoadedRun:
    """The run or saved model that the flags name."""
    changes = data_changes(flags, data_flags)
    chosen = {name: flags[name] for name in ("dtype", "fsdp", "step", "weights")}
    model = flows.load(flags["workdir"], **chosen)
    if isinstance(model, TableModel):
        from .tables import TableRun  # pandas is slow to import.

        return TableRun(model, changes)
    return LoadedRun(model, changes)


def run_task(name: str, run: LoadedRun, flags: Flags) -> Json:
    """The result of a task, which receives each flag that its signature names."""
    known = {*inspect.signature(TASKS[name]).parameters, *SamplerOptions.__annotations__}
    options = {key: value for key, value in flags.items() if key in known}
    usual = functools.partial(uses.run_use if name in uses.SUFFIXES else _on_data, name)
    commands: dict[str, Command] = {"sample": _sample, "reweight": _reweight, "fairness": _fairness}
    commands |= {"forecast": forecast, "molecule": molecule}
    return (run.own_command(name) or commands.get(name, usual))(run, flags, options)


def _on_data(name: str, run: LoadedRun, flags: Flags, options: Flags) -> Json:
    """A task that takes the data, if it asks for any, and may write a row for each example."""
    parameters = inspect.signature(TASKS[name]).parameters
    wanted = flags.get("per_example") if "per_example" not in parameters else None
    table = wanted and check_output(wanted, TABLES)
    described: Json = {}
    if "data" in parameters:
        options["data"], described = run.open_data(flags["data"], flags["split"])
        if "limit" not in parameters:
            options["data"] = run.first(options["data"], flags["limit"])
    result = TASKS[name](run.model, **options)
    if isinstance(result, evaluation.Result) and described:
        result["data"] = described | result.get("data", {})
    if table:
        columns = result.per_example
        if name == "classify" and run.class_names:
            columns["class"] = np.array([*run.class_names, ""])[columns["predicted"]]
        write(table, columns)
    return result


def _reweight(run: LoadedRun, flags: Flags, options: Flags) -> Json:
    options["target"] = _target(flags["target"], run.target)
    if flags["out"]:
        options["keep"] = functools.partial(write, check_output(flags["out"], [".npz"]))
    return _on_data("reweight", run, flags, options)


def _fairness(run: LoadedRun, flags: Flags, options: Flags) -> Json:
    if run.recorded:
        options["train_data"] = run.open_data(None, "train")[0]
    return _on_data("fairness", run, flags, options)


def _sample(run: LoadedRun, flags: Flags, options: Flags) -> Json:
    if run.model.takes_array and not flags["unconditional"]:
        return _sample_given(run, flags, options)
    if Path(flags["out"]).suffix.lower() in trajectories.SUFFIXES:
        return sample_frames(run, flags, options)
    out, pictures = (
        Path(options.pop("out")).expanduser(),
        [".png"] if has_picture(run.model) else [],
    )
    if out.suffix.lower() == ".png" and not pictures:
        raise InputError(
            "A .png shows grey or colour images, or two columns, but these samples have shape "
            f"{run.model.event_shape}. Write an .npz file."
        )
    # A folder's name may hold a dot, as in guidance-1.5.
    folder = flags["out"].endswith("/") or out.is_dir() or not out.suffix[1:2].isalpha()
    if not folder or out.suffix.lower() in (".png", ".npz", *TABLES):
        check_output(flags["out"], [*pictures, ".npz", *TABLES])
    if flags["titles"] and (run.model.bits is None or out.suffix.lower() != ".png"):
        raise InputError("--titles is for a .png of images.")
    if flags["data"] or flags["split"]:
        raise InputError("--conditions and --data are for a model of a table, or of pairs.")
    return _draw(run, out, run.with_own_sampler(options), flags["titles"]) | {"out": str(out)}


def _sample_given(run: LoadedRun, flags: Flags, options: Flags) -> Json:
    """Samples for each input, from --conditions alone or else from pairs."""
    out, inputs = check_output(options.pop("out"), [".png", ".npz", *TABLES]), flags["conditions"]
    if inputs and not (flags["data"] or flags["split"]):
        options["conditions"] = read_inputs(run.model, inputs, run.inputs_config)
        described: Json = {"source": inputs}
    else:
        run.name_inputs(options.pop("conditions"))
        options["data"], described = run.open_data(flags["data"], flags["split"])
    result = evaluation.sample(run.model, **run.with_own_sampler(options))
    drawn = result.per_example
    if out.suffix.lower() == ".png":
        shown = drawn["inputs"], drawn["samples"], drawn.get("truth")
        write(out, pairs_picture(*shown, run.model.bits))
    elif out.suffix.lower() in TABLES:
        write(out, {name: column for name, column in drawn.items() if column.ndim == 1})
    else:
        write(out, drawn)
    return result | {"data": described | result["data"], "out": str(out)}


def _draw(run: LoadedRun, out: Path, options: Flags, titles: bool) -> Json:
    if out.suffix.lower() not in (".png", *TABLES):
        return evaluation.sample(run.model, class_names=run.class_names, out=out, **options)
    result = evaluation.sample(run.model, class_names=run.class_names, **options)
    content, x = result.per_example, result.per_example["samples"]
    if titles:
        names = result.get("prompts") or run.class_names
        # The classes take turns, so their first appearances are the columns.
        columns = dict.fromkeys(content.get("labels", ()))
        named = [names[label] if 0 <= label < len(names) else str(label) for label in columns]
        content = named_grid(x, named or [""], run.model.bits or 8)
    elif out.suffix.lower() == ".png":
        # Each prompt or class gets its own column of the picture.
        chosen = options["label"] and len(set(content["labels"]))
        classes = chosen or num_classes(run.model)
        count = len(result.get("prompts", ())) or classes
        content = picture(run.model, x, content.get("labels"), count)
    elif out.suffix.lower() in TABLES:
        labels = {"label": content["labels"]} if "labels" in content else {}
        content = {f"x{i}": column for i, column in enumerate(x.reshape(len(x), -1).T)} | labels
    write(out, content)
    return result


def _target(text: str | None, own: Target | None) -> Target | Json | None:
    """The target that --target names. The run's own target keeps the options that are left out."""
    if text is None:
        return own
    try:
        given = json.loads(text) if text.lstrip().startswith("{") else {"name": text}
    except ValueError as error:
        raise InputError(f"--target is neither a name nor JSON: {error}") from None
    kept = json.loads(own.recipe) if own and own.recipe else {"name": ""}
    return kept | given if given.get("name", kept["name"]) == kept["name"] else given

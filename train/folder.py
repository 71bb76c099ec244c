"""The run folder: who may write to it, and what it records about the run."""

import dataclasses
import datetime
import importlib.metadata
import json
import logging
import platform
from pathlib import Path

import jax
from etils import epath

from flows.aliases import Json
from flows.backend import files, retries
from flows.core.dataset import DataInfo, Splits
from flows.core.model import Model
from flows.core.objective import OBJECTIVES
from flows.core.target import TARGETS
from flows.data.images.folder_structure import holds_image_files
from flows.data.splits import fingerprints
from flows.errors import InputError, RunError
from flows.storage import user_code
from flows.storage.arrays import checkpoint_steps
from flows.storage.models import CHECKPOINTS, DESCRIPTION, read_description
from flows.storage.runs import CONFIG, METRICS, RUN, flatten, read_run
from flows.training.optimizer import OPTIMIZERS

from .config import Config, default_values, parts

# These keys and sections may differ when a run resumes. The data may move, but not change.
MAY_CHANGE = (
    "steps",
    "log_every",
    "eval_every",
    "sample_every",
    "checkpoint_every",
    "keep_checkpoints",
    "patience",
    "fsdp",
    "accumulate",
    "max_skipped",
    "keep_best",
    "best_mode",
    "blocks_every",
    "quality",
    "data.source",
    "data.data_dir",
    "data.depth",
    "data.encoding",
    "model.remat",
    "model.reversible",
    "model.scan",
    "optimizer.learning_rate",
    "sample",
    "tracker",
    "dry_run",
)
_PACKAGES = ("flows-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def describe_data(source: Splits | None, info: DataInfo, model: Model) -> Json:
    """What an example is, and the count and fingerprint of each split."""
    splits = {
        name: {"count": len(split), **fingerprints(split, model)}
        for name, split in (vars(source) if source else {}).items()
        if split is not None
    }
    return {"info": dataclasses.asdict(info), "splits": splits}


def check_config(folder: epath.Path, config: Config) -> None:
    """Checks that the folder is free, or holds a run that `config` continues."""
    if files.is_local(folder) and Path(folder).is_file():
        raise InputError(f"{folder} is a file. Give a folder as --workdir.")
    if str(folder) == config["data"]["source"] and holds_image_files(Path(folder)):
        raise InputError(
            f"{folder} holds the training images, and the run's samples would join them. "
            "Give the run a --workdir of its own."
        )
    names = retries.retried(lambda: files.names(folder), f"list {folder}")
    if RUN not in names:
        for name in (DESCRIPTION, CONFIG, CHECKPOINTS, METRICS):
            if name in names:
                raise InputError(f"{folder} is not a run, but has a {name}. Use a new --workdir.")
        return
    run = read_run(folder)
    if has_begun(folder):
        _check_continues(folder, config)
    elif run["has_saved"]:
        raise InputError(
            f"The run in {folder} has saved checkpoints, but {folder / CHECKPOINTS} holds none "
            "now. Put them back to resume, or use a new --workdir."
        )


def _check_continues(folder: epath.Path, config: Config) -> None:
    # The inputs of pairs may move too. Their fingerprint shows any other change.
    movable = ["data.condition"] if read_run(folder)["data"]["info"].get("cond_shape") else []
    changes = _changes(folder, config).items()
    fixed = [text for key, text in changes if not (_may_change(key) or key in movable)]
    if fixed:
        if len(fixed) > 4:
            fixed = [*fixed[:4], f"and {len(fixed) - 4} more"]
        raise InputError(
            "\n  ".join([f"{folder} holds a run with other settings:", *fixed])
            + "\nUse a new --workdir, or restore those values to resume. "
            "With --workdir alone, a run resumes with its own settings."
        )
    if (reached := checkpoint_steps(folder / CHECKPOINTS)[0]) > config["steps"]:
        raise InputError(f"The run is at step {reached}, past steps={config['steps']}.")
    user_code.check(folder, _code(config, read_description(folder)[1]))


def with_own_parts(folder: epath.Path, config: Config) -> Config:
    """The config to build from. A run that has begun holds its own teacher and other parts."""
    if not (parts(config) and has_begun(folder)):
        return config
    saved = read_description(folder)[1]["arguments"]
    return config | {"model": config["model"] | {key: saved[key] for key in parts(config)}}


def check_data(folder: epath.Path, config: Config, data: Json) -> None:
    """Raises an error for data other than what the run was trained on."""
    if has_begun(folder) and read_run(folder)["data"]["splits"] != data["splits"]:
        raise InputError(
            f"The data in {config['data']['source']} differs from what the run in {folder} "
            "was trained on. Use a new --workdir, or restore the data to resume."
        )


def record(
    folder: epath.Path,
    config: Config,
    data: Json,
    model: Json,
    start: Json,
    preset: str | None,
) -> None:
    """Writes the config, the model's description, the data's fingerprint and this `start`."""
    starts, changes = [], {}
    if resumed := has_begun(folder):
        before = read_run(folder)
        starts, changes, preset = before["starts"], _changes(folder, config), before["preset"]
        for change in changes.values():
            logging.getLogger("flows").info("Changed: %s", change)
    start = start | {
        "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "versions": {name: _version(name) for name in _PACKAGES},
        "python": platform.python_version(),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "hosts": jax.process_count(),
        "changes": list(changes.values()),
    }
    run = {
        "format_version": files.FORMAT_VERSION,
        "preset": preset,
        "has_saved": resumed,
        "data": data,
        "starts": [*starts, start],
        "code": user_code.keep(folder, _code(config, model)),
        # This copy shows what a user has edited in config.json since.
        "config": config,
    }
    # run.json comes before the other two, because it marks the folder as a run.
    files.write_json(folder / RUN, run)
    files.write_json(folder / CONFIG, config)
    files.write_json(folder / DESCRIPTION, model)


def record_first_save(folder: epath.Path) -> None:
    """Notes that the run has a checkpoint, so that it never starts afresh if that goes missing."""
    try:
        if not (run := read_run(folder))["has_saved"]:
            files.write_json(folder / RUN, run | {"has_saved": True})
    except (InputError, RunError) as error:
        # The checkpoint itself is complete, and the next save makes the note.
        logging.getLogger("flows").warning("%s", error)


def _code(config: Config, description: Json) -> list[user_code.Part]:
    """The functions and classes on which the numbers of a run depend."""
    registries = {"target": TARGETS, "objective": OBJECTIVES, "optimizer": OPTIMIZERS}
    names = {section: config[section]["name"] for section in registries}
    named = [registries[section][name] for section, name in names.items() if name is not None]
    return [*user_code.builders_of(description), *named]


def stored_schema(folder: epath.Path) -> Json | None:
    """The schema of a table's run that has begun, on which its weights depend."""
    if RUN not in retries.retried(lambda: files.names(folder), f"list {folder}"):
        return None
    return read_run(folder)["data"]["info"]["schema"] if has_begun(folder) else None


def has_begun(folder: epath.Path) -> bool:
    """Without a checkpoint there is nothing to lose, and any config may start afresh."""
    return bool(checkpoint_steps(folder / CHECKPOINTS))


def _changes(folder: epath.Path, config: Config) -> dict[str, str]:
    old, new = flatten(read_run(folder)["config"]), flatten(json.loads(json.dumps(config)))
    if old["model.name"] == new["model.name"]:
        # A user's builder may have gained an argument, which then had its default.
        added = {k: v for k, v in default_values(new["model.name"]).items() if k not in old}
        old |= json.loads(json.dumps(added, default=str))
    return {
        key: _change(key, old[key], new[key]) for key in new if key in old and old[key] != new[key]
    }


def _change(key: str, old: object, new: object) -> str:
    is_file_content = "\\n" in repr([old, new])
    return f"{key} has changed" if is_file_content else f"{key} was {old} and is now {new}"


def _may_change(key: str) -> bool:
    return key in MAY_CHANGE or key.split(".")[0] in MAY_CHANGE


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"

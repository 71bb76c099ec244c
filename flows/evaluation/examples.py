"""Turns the data that a user passes to a task into a `Dataset`."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from flows.aliases import Json
from flows.bijectors.standardize import has_channel_units
from flows.core.arguments import flatten_cond
from flows.core.context import Cond
from flows.core.dataset import (
    ArrayDataset,
    DataInfo,
    Dataset,
    Subset,
    source_indices,
)
from flows.core.model import Model
from flows.core.padding import as_sequences
from flows.core.target import Target
from flows.data import splits
from flows.data.examples_file import read_examples
from flows.data.images.arrays import keys_named
from flows.data.images.dataset import ImageDataset
from flows.data.images.scoring import match_classes
from flows.data.points import open_points
from flows.data.sequences import STEP_TOLERANCE, SequenceOptions, Sequences, check_values
from flows.data.sources import (
    INPUTS_KEY,
    SOURCES,
    Declarations,
    ImageOptions,
    as_one,
    open_inputs,
    open_sequences,
    open_source,
    open_split,
)
from flows.data.tables.options import ReadOptions
from flows.errors import InputError, check_positive
from flows.evaluation.tasks import HasOwnTasks
from flows.models.transformer.sequence.model import SequenceFlow
from flows.molecules import Molecule

# An array, a pair (x, cond), a source such as a path, a Dataset, or a table model's DataFrame.
Data = Any


def open_examples(
    model: Model, data: Data, limit: int | None = None, labels: bool = True, training: bool = False
) -> tuple[Dataset, Json]:
    """The first `limit` examples, and a description of all of `data` for the result.

    Without `labels`, a source's classes need not be the model's. With `training`, a source gives
    its training split in place of the examples to score.
    """
    if isinstance(model, HasOwnTasks):
        raise InputError("This task does not apply to this model.")
    described = {}
    if isinstance(data, str | os.PathLike):
        described["source"] = os.fspath(data)
        options, names = {"bits": data_bits(model)}, model.class_names if labels else None
        data = read_source(model, described["source"], options, model.target, names, training)
    elif isinstance(model, SequenceFlow) and not isinstance(data, Dataset):
        data = _from_sequences(model, *(data if isinstance(data, tuple) else [data]))
    elif not isinstance(data, Dataset):
        data = _from_arrays(model, *(data if isinstance(data, tuple) else [data]))
    if data.info.shape != model.event_shape:
        resizable = isinstance(data, ImageDataset) and len(model.event_shape) == 3
        raise InputError(
            f"The data has shape {data.info.shape}, but the model takes {model.event_shape}."
            + (" Images can be resized with `size=HEIGHT,WIDTH`." if resizable else "")
        )
    bits = None if data.info.kind == "array" else data.info.bits
    if data.info.kind in ("image", "array") and model.bits not in (None, bits):
        raise InputError(f"The model takes {model.bits}-bit images. Leave out `bits`.")
    if model.takes_array and data.info.cond_shape:
        _check_inputs(model, data.info.cond_shape)
    described |= splits.fingerprints(data, model)
    if limit is not None:
        check_positive(limit=limit)
        data = Subset(data, np.arange(min(limit, len(data))))
    return data, described


def read_source(
    model: Model,
    source: str,
    data_config: Json,
    target: Target | None,
    class_names: Sequence[str] | None = (),
    training: bool = False,
) -> Dataset:
    """The examples of a source, with their labels matched to the model's classes.

    `class_names` of None leaves the labels as the source has them. `training` chooses its
    training split in place of the examples to score.
    """
    if isinstance(model, SequenceFlow):
        return _read_sequences(model, source, data_config)
    if isinstance(target, Molecule):
        return open_points(target, source, seed=1)
    shape, classes = model.event_shape, 0 if class_names is None else num_classes(model)
    # A run of three axes has read its data as images, even if its model has no bit depth.
    takes_images = model.bits is not None or (len(shape) == 3 and data_config.get("source"))
    has_vectors = model.conditioning and model.conditioning.size and not model.takes_array
    takes_images = takes_images or (data_bits(model) is None and not has_vectors)
    if not takes_images and source not in SOURCES and (path := Path(source).expanduser()).is_file():
        x, cond = read_examples(path, splits.options(ReadOptions, data_config))
        return _from_arrays(model, x[:, None] if x.ndim == 1 and shape == (1,) else x, cond)
    if target is not None:
        # The training data was drawn with seed 0, so seed 1 gives new points.
        return open_points(target, source, seed=1)
    channels = {"channels": shape[2]} if len(shape) == 3 and shape[2] in (1, 3) else {}
    options = splits.options(ImageOptions, data_config | channels)
    declared = Declarations(condition=_inputs_of(model, source, data_config))
    read = _open_training if training else functools.partial(open_split, declared=declared)
    if class_names or not classes:
        return read(source, options, (class_names or ()) if classes else ())
    # A model outside a run knows its classes only by number. Names are numbered in sorted order,
    # which gives the right numbers only if no class is missing.
    dataset = read(source, options)
    found = dataset.info.class_names
    if found and all(name.isdecimal() for name in found):
        return read(source, options, [str(label) for label in range(classes)])
    if found and len(found) != classes:
        raise InputError(
            f"The data has {len(found)} classes, and the model {classes} without "
            "names. Name each class's folder by its number, from 0."
        )
    return dataset


def _read_sequences(model: SequenceFlow, source: str, data_config: Json) -> Sequences:
    """A source's test split, or else all of it, in windows of the model's length."""
    time, *frame = model.event_shape
    config = data_config | {"window": time, "bits": 8}
    opened = open_sequences(
        source,
        splits.options(SequenceOptions, config),
        splits.options(ImageOptions, config),
        splits.options(ReadOptions, config),
        splits.options(Declarations, config),
        model.columns,
    )
    found = opened.test or opened.train
    assert isinstance(found, Sequences)
    if found.info.shape[1:] != tuple(frame):
        raise InputError(
            f"{source} has frames of shape {found.info.shape[1:]}, but the model takes "
            f"{tuple(frame)}."
        )
    step, own = found.info.time_step, model.time_step
    if step and own and not math.isclose(step, own, rel_tol=STEP_TOLERANCE):
        raise InputError(
            f"The rows of {source} are {step:g} apart, but the model learnt steps of {own:g} "
            "(seconds, for dates). Resample the table."
        )
    names, known = found.info.class_names, model.class_names
    if "cond" in found.extras and known and not all(map(str.isdecimal, known)):
        found.extras["cond"] = model.numbered(np.array(names)[found.extras["cond"]])
    return found.tiled(time)


def _from_sequences(model: SequenceFlow, x: Data, cond: Cond = None) -> Sequences:
    """Sequences in memory. Without `cond` they have none, which a task may allow."""
    parts = as_sequences(x, model.event_shape[1:])
    check_values(parts, "the data")
    cond = None if cond is None else model.check_cond(cond, (len(parts),))
    return Sequences(parts, model.event_shape[0], {"cond": cond}).tiled()


def data_bits(model: Model) -> int | None:
    """The `bits` with which a model's data is read: None for real arrays."""
    is_real = model.bits is None and len(model.event_shape) == 3 and has_channel_units(model)
    return None if is_real else model.bits or 8


def _inputs_of(model: Model, source: str, data_config: Json) -> Sequence[str]:
    """The `condition` of a source of pairs. By default an npz file has its own."""
    if not model.takes_array:
        return ()
    own = [INPUTS_KEY] if keys_named(Path(source).expanduser(), INPUTS_KEY) else []
    return data_config.get("condition") or own


def read_inputs(model: Model, source: str, data_config: Json | None = None) -> Dataset:
    """The conditions in a folder or a file, for a model that takes an array."""
    assert model.conditioning is not None
    channels = model.conditioning.size if model.conditioning.size in (1, 3) else None
    own = {"bits": model.bits, "channels": channels, "flip": False}
    opened = open_inputs(source, splits.options(ImageOptions, (data_config or {}) | own))
    parts = [opened.test] if opened.test else [opened.train, opened.validation]
    inputs = as_one(parts, model.class_names if num_classes(model) else ())
    _check_inputs(model, inputs.info.shape)
    return inputs


def _check_inputs(model: Model, shape: tuple[int, ...]) -> None:
    if model.conditioning and shape != (wanted := model.conditioning.vector_shape):
        raise InputError(f"The inputs have shape {shape}, but the model takes {wanted}.")


def own_cond(model: Model, cond: Cond) -> Cond:
    """The parts of a batch's condition that the model takes, where the batch holds pairs."""
    if not isinstance(cond, dict) or not model.conditioning:
        return cond
    if model.takes_array:
        return cond if num_classes(model) else cond["vector"]
    # A run with `cond_shape=()` ignores its data's inputs.
    return cond if model.conditioning.size else cond.get("label")


def _open_training(source: str, options: ImageOptions, class_names: Sequence[str] = ()) -> Dataset:
    dataset = open_source(source, options).train
    return match_classes(dataset, class_names) if isinstance(dataset, ImageDataset) else dataset


def _from_arrays(model: Model, x: ArrayLike, cond: Cond = None) -> Dataset:
    x = np.asanyarray(x)
    if not x.ndim or not len(x) or x.dtype.kind not in "fiub":
        raise InputError(f"The data must hold examples of real numbers, not {x.dtype} {x.shape}.")
    model.check_levels(x)
    cond = flatten_cond(model.numbered(cond), x.shape[:1])
    if model.takes_array and cond is not None:
        cond = cond if isinstance(cond, dict) else {"vector": cond}
        given = np.shape(cond.get("vector"))[1:]
        info = DataInfo("image" if model.bits else "array", x.shape[1:], bits=model.bits or 8)
        return ArrayDataset({"x": x, "cond": cond}, dataclasses.replace(info, cond_shape=given))
    kind = cond.dtype.kind if isinstance(cond, np.ndarray) and cond.ndim == 1 else None
    classes = int(cond.max()) + 1 if kind in ("i", "u") else 0
    info = DataInfo("image" if model.bits else "vector", x.shape[1:], classes, bits=model.bits or 8)
    return ArrayDataset({"x": x, "cond": cond.astype(str) if kind == "O" else cond}, info)


def num_classes(model: Model) -> int:
    return model.conditioning.num_classes if model.conditioning else 0


def spread(count: int, wanted: int) -> np.ndarray:
    """Indices that cover all `count` examples evenly, in case those are sorted by class."""
    return np.arange(wanted) * count // wanted


def captions_of(dataset: Dataset) -> np.ndarray:
    """The captions that were passed as `cond`, or else those of the data's source."""
    from flows.data.images.captions import captions  # This imports pandas, which is slow.

    source, indices = source_indices(dataset)
    cond = np.asarray(source.arrays.get("cond") if isinstance(source, ArrayDataset) else None)
    return cond[indices] if cond.dtype.kind == "U" else captions(dataset)


def identifiers(dataset: Dataset) -> dict[str, np.ndarray]:
    """The columns that identify each example: its index, and its file's name if it has one."""
    source, indices = source_indices(dataset)
    names = getattr(source, "names", None)
    files = {} if names is None else {"file": np.asarray(names)[indices]}
    return {"index": np.arange(len(dataset)), **files}

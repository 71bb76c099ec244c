"""Data for a model of a target: points in its own coordinates, which no schema may rescale."""

import functools
from pathlib import Path

import jax
import numpy as np

from flows.backend.cache import cached_rows
from flows.backend.numpy_files import read_floats
from flows.core.arguments import axes, check_finite
from flows.core.dataset import ArrayDataset, DataInfo, Dataset
from flows.core.target import Target
from flows.errors import InputError
from flows.molecules import Molecule, read_trajectory
from flows.targets.particles import ByMonteCarlo

# Neighbouring frames are alike, so a trajectory is held out in this many whole stretches.
STRETCHES = 200


def open_points(target: Target | None, source: str, seed: int) -> Dataset:
    """The points in a .npy file, or for "target:N" that many of the target's own examples.

    A molecule's are the frames of a trajectory.
    """
    if target is None:
        raise InputError(f"The source {source} needs a target. Set `target.name`.")
    if source.startswith("target:"):
        x = _draw(target, source.removeprefix("target:"), seed)
    elif isinstance(target, Molecule):
        return _open_frames(target, source)
    else:
        x = read_floats(Path(source).expanduser())
        if x.shape[1:] != target.shape or not len(x):
            raise InputError(f"{source} must have shape (n, {axes(target.shape)}), not {x.shape}.")
    check_finite(x.reshape(len(x), -1))
    return ArrayDataset({"x": np.asarray(x, np.float32)}, DataInfo("vector", target.shape))


def _open_frames(target: Molecule, source: str) -> Dataset:
    frames = read_trajectory(source, target)
    centred = frames - frames.mean(1, keepdims=True)
    dataset = ArrayDataset({"x": centred}, DataInfo("vector", target.shape))
    dataset.groups = np.arange(len(frames)) * min(STRETCHES, len(frames)) // len(frames)
    return dataset


def _draw(target: Target, count: str, seed: int) -> np.ndarray:
    if not count.isdecimal() or not int(count):
        raise InputError(f"Give a number of samples, as in target:10000, not '{count}'.")
    draw = functools.cache(lambda: target.examples(jax.random.key(seed), int(count)))
    if not isinstance(target, ByMonteCarlo):
        return draw()
    return cached_rows((target.recipe, seed), int(count), lambda indices: draw()[indices])

"""Trajectory files, read and written through MDTraj."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float

from flows.backend import files
from flows.backend.extras import require
from flows.backend.numpy_files import read_floats
from flows.errors import InputError
from flows.molecules.structure import EXTRA, Structure
from flows.molecules.target import Molecule, check_molecule

SUFFIXES = (".dcd", ".xtc", ".trr", ".nc", ".pdb")
# A simulation's folder has its frames in one file, and its settings in the other.
TRAJECTORY, SETTINGS = "trajectory.dcd", "simulation.json"

Frames = Float[np.ndarray, "n atoms 3"]


def read_trajectory(path: files.PathLike, target: Molecule) -> Frames:
    """The frames of a file or of a simulation's folder, in nm and in their order.

    It reads .dcd, .xtc, .trr, .nc, .pdb, and .npy in nm. The atoms must be in the target's order.

    >>> target = flows.targets.molecule("alanine_dipeptide")
    >>> flows.molecules.write_trajectory("one.dcd", [target.structure.positions], target)
    >>> flows.molecules.read_trajectory("one.dcd", target).shape
    (1, 22, 3)
    """
    structure, file = check_molecule(target).structure, Path(path).expanduser()
    file = file / TRAJECTORY if file.is_dir() else file
    if not file.is_file():
        raise InputError(f"There is no trajectory at '{file}'. flows-simulate makes one.")
    if file.name == TRAJECTORY and file.with_name(SETTINGS).exists():
        _check_ensemble(file.with_name(SETTINGS), target)
    _check_suffix(file, (*SUFFIXES, ".npy"))
    frames = read_floats(file) if file.suffix.lower() == ".npy" else _load(file, structure)
    if frames.shape[1:] != target.shape or not len(frames):
        raise InputError(
            f"{file} must hold frames of the molecule's {target.shape[0]} atoms, but has shape "
            f"{frames.shape}."
        )
    check_frames(frames, structure, str(file))
    return np.asarray(frames, np.float32)


def write_trajectory(path: files.PathLike, frames: ArrayLike, target: Molecule) -> None:
    """Writes frames in nm as a .dcd, .xtc, .trr, .nc or .pdb file. A .xtc or .pdb rounds them.

    >>> target = flows.targets.molecule("alanine_dipeptide")
    >>> flows.molecules.write_trajectory("one.pdb", [target.structure.positions], target)
    """
    structure, file = check_molecule(target).structure, Path(path)
    _check_suffix(file, SUFFIXES)
    positions = np.array(frames, np.float32)
    if positions.shape[1:] != target.shape:
        raise InputError(f"Give frames of shape (n, {target.shape[0]}, 3), not {positions.shape}.")
    trajectory = require("mdtraj", EXTRA).Trajectory(positions, _topology(structure))
    with files.explain_full_disk(file), files.replacing(file) as partial:
        getattr(trajectory, _SAVERS[file.suffix.lower()])(str(partial))


_SAVERS = {suffix: f"save_{suffix[1:]}" for suffix in SUFFIXES} | {".nc": "save_netcdf"}
_LOADERS = {suffix: name.replace("save", "load") for suffix, name in _SAVERS.items()}


def check_frames(frames: Frames, structure: Structure, source: str) -> None:
    """Raises an error for frames that cannot be of this molecule."""
    if fault := structure.broken_bond(frames):
        raise InputError(
            f"In {source}, {fault}. The atoms must be in the PDB file's order, arrays in nm, and "
            "the molecule whole, not wrapped into a periodic box."
        )
    if len(inverted := np.argwhere(structure.inverted(frames))):
        frame, atom = inverted[0][0], structure.tetrahedral[inverted[0][1]]
        raise InputError(
            f"In frame {frame} of {source}, {structure.atom_name(atom)} has another handedness "
            "than in the PDB file. Give the `pdb` from which the simulation started."
        )


def _check_ensemble(settings: Path, target: Molecule) -> None:
    simulated, wanted = files.read_json(files.absolute(settings)), json.loads(target.recipe or "{}")
    for key in ("temperature", "force_field"):
        if simulated.get(key) != wanted.get(key):
            raise InputError(
                f"The simulation in {settings.parent} has another {key} than the target. Give both "
                f"the same; {SETTINGS} has the simulation's."
            )


def _check_suffix(file: Path, suffixes: tuple[str, ...]) -> None:
    if file.suffix.lower() not in suffixes:
        raise InputError(f"A trajectory's name must end in {', '.join(suffixes)}, unlike '{file}'.")


def _topology(structure: Structure) -> Any:
    return require("mdtraj", EXTRA).Topology.from_openmm(structure.topology)


def _load(file: Path, structure: Structure) -> Frames:
    load = getattr(require("mdtraj", EXTRA), _LOADERS[file.suffix.lower()])
    # MDTraj's readers raise errors of many kinds for a damaged file.
    try:
        with _without_output():
            return load(str(file), top=_topology(structure)).xyz
    except Exception as error:
        raise InputError(
            f"Cannot read {file} as frames of the molecule's {len(structure.atoms)} atoms: {error}"
        ) from None


@contextlib.contextmanager
def _without_output() -> Iterator[None]:
    """The C reader of DCD files prints to standard output, where a command has only its JSON."""
    sys.stdout.flush()
    kept = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)

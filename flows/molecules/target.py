"""The Boltzmann distribution of one molecule, as a target."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from flows.aliases import Json
from flows.core import spaces
from flows.core.gaussians import normal_log_prob
from flows.core.target import Target, register
from flows.errors import InputError, check_positive
from flows.molecules.force_field import (
    BOLTZMANN,
    Energies,
    for_jax,
    force_field_texts,
    make_system,
)
from flows.molecules.structure import Structure, pdb_text, read_structure


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Molecule(Target):
    """A target over the atoms' positions in nm, of shape (atoms, 3).

    Attributes:
        structure: the atoms and bonds. Its `backbone_angles(x)` gives φ and ψ.
        system: OpenMM's.
        temperature: in kelvin.
        energy: a JAX function from one configuration to kJ/mol.
        centroid_std: the deviation of the normal density that holds the centroid, in nm.
    """

    structure: Structure
    system: Any
    temperature: float
    energy: Callable[[Float[Array, "atoms 3"]], Float[Array, ""]]
    centroid_std: float


def with_file_contents(options: Json) -> Json:
    """A molecule's options with their files' text, so that no stored model or run needs a file."""
    names = options["force_field"]
    names = [names] if isinstance(names, str | os.PathLike) else names
    force_field = tuple(text for name in names for text in force_field_texts(os.fspath(name)))
    return options | {"pdb": pdb_text(os.fspath(options["pdb"])), "force_field": force_field}


def molecule(
    pdb: str = "alanine_dipeptide",
    force_field: tuple[str, ...] = ("amber99sbildn.xml", "amber99_obc.xml"),
    temperature: float = 300.0,
) -> Molecule:
    """One molecule under a force field of OpenMM, without a cut-off or constraints.

    The log-density is -U/kT, plus that of a normal centroid, which leaves log Z as it is. A force
    field cannot tell mirror images apart, so the density is zero wherever an atom with four bonds
    has another handedness than in the file.

    >>> target = flows.targets.molecule("alanine_dipeptide")
    >>> target.shape, list(target.structure.backbone)
    ((22, 3), ['ALA2'])

    Args:
        pdb: a PDB file with all hydrogens, or the bundled "alanine_dipeptide".
        force_field: OpenMM's XML files by name, or your own. The default has implicit water.
        temperature: in kelvin.
    """
    check_positive(temperature=temperature)
    structure = read_structure(pdb)
    system = make_system(structure, force_field)
    energy = for_jax(Energies(system))
    # With this deviation the centroid is as wide as the molecule's other directions.
    spread = math.sqrt(structure.positions.var(0).mean())
    centroid_std = spread / math.sqrt(len(structure.atoms))

    def log_density(x: Float[Array, "atoms 3"]) -> Float[Array, ""]:
        x = jnp.asarray(x)
        centroid = normal_log_prob(x.mean(0), 0.0, math.log(centroid_std)).sum()
        value = centroid - energy(x) / (BOLTZMANN * temperature)
        return jnp.where(structure.inverted(x).any(), -np.inf, value)

    return Molecule(
        log_density,
        structure.positions.shape,
        observables={"energy": energy},
        space=spaces.REAL,
        structure=structure,
        system=system,
        temperature=temperature,
        energy=energy,
        centroid_std=centroid_std,
    )


molecule = register(molecule, complete=with_file_contents)


def check_molecule(target: object, shape: tuple[int, ...] | None = None) -> Molecule:
    """`target` itself, if it is a molecule, and of this `shape` where one is given."""
    if not isinstance(target, Molecule):
        raise InputError("This needs a molecule as its target: flows.targets.molecule(pdb).")
    if shape not in (None, target.shape):
        raise InputError(f"The molecule has shape {target.shape}, but the data {shape}.")
    return target

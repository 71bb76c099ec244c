"""A molecule's atoms and bonds, read from a PDB file."""

import dataclasses
import functools
import io
import itertools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from flows.backend.extras import require
from flows.errors import InputError
from flows.molecules.geometry import dihedral, signed_volume
from flows.molecules.z_matrix import bonded_atoms

EXTRA = "molecules"
BUNDLED = {"alanine_dipeptide": Path(__file__).with_name("alanine_dipeptide.pdb")}
# Every pair of atoms interacts, and a flow's weights collapse long before this size.
MAX_ATOMS = 1000
# No covalent bond of a force field is outside these lengths, in nm.
SHORTEST_BOND, LONGEST_BOND = 0.06, 0.26
# These records of a PDB file describe the molecule. The others may hold names and paths.
_ATOMS, _BONDS = ("ATOM", "HETATM"), ("CONECT",)


def pdb_text(pdb: str) -> str:
    """The first model's records, from a PDB file, a bundled name, or such records themselves."""
    text = pdb
    if "\n" not in pdb:
        path = BUNDLED.get(pdb, Path(pdb).expanduser())
        try:
            text = path.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise InputError(f"Cannot read the PDB file '{pdb}': {error.strerror}.") from None
    lines = [line.rstrip() for line in text.splitlines()]
    from_first_atom = itertools.dropwhile(lambda line: not line.startswith(_ATOMS), lines)
    model = itertools.takewhile(lambda line: not line.startswith("END"), from_first_atom)
    if not (atoms := [line for line in model if line.startswith((*_ATOMS, "TER"))]):
        raise InputError("The PDB file has no line that starts with ATOM. Is it plain UTF-8 text?")
    for line in atoms:
        if not (line.isascii() and line.isprintable()):
            raise InputError(f"The PDB file has a tab or a character beyond ASCII in {line!a}.")
    bonds = dict.fromkeys(line for line in lines if line.startswith(_BONDS))
    return "\n".join([*atoms, *bonds]) + "\n"


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """One connected molecule.

    Attributes:
        topology: OpenMM's.
        positions: those of the file's first model, in nm.
    """

    topology: Any
    positions: Float[np.ndarray, "atoms 3"]

    @functools.cached_property
    def atoms(self) -> list[Any]:
        return list(self.topology.atoms())

    @functools.cached_property
    def bonds(self) -> Int[np.ndarray, "bonds 2"]:
        pairs = [(first.index, second.index) for first, second in self.topology.bonds()]
        return np.array(pairs, int).reshape(-1, 2)

    @functools.cached_property
    def neighbours(self) -> list[list[int]]:
        return bonded_atoms(self.bonds.tolist())

    @functools.cached_property
    def tetrahedral(self) -> list[int]:
        """The atoms with four bonds, each of which has a handedness."""
        return [atom for atom, bonded in enumerate(self.neighbours) if len(bonded) == 4]

    @functools.cached_property
    def is_stereocentre(self) -> Bool[np.ndarray, " tetrahedral"]:
        """Which of those have at most one hydrogen. At the others, inversion only swaps two."""
        is_hydrogen = np.array([atom.element.symbol in "HD" for atom in self.atoms])
        counts = [is_hydrogen[self.neighbours[atom]].sum() for atom in self.tetrahedral]
        return np.array(counts, int) <= 1

    @functools.cached_property
    def backbone(self) -> dict[str, Int[np.ndarray, "2 4"]]:
        """The atoms of φ and ψ, for each residue that has both."""

        def bonded(atom: int | None, name: str) -> int | None:
            others = [] if atom is None else self.neighbours[atom]
            return next((other for other in others if self.atoms[other].name == name), None)

        found = {}
        for alpha in (atom for atom in self.atoms if atom.name == "CA"):
            nitrogen, carbon = bonded(alpha.index, "N"), bonded(alpha.index, "C")
            chain = [bonded(nitrogen, "C"), nitrogen, alpha.index, carbon, bonded(carbon, "N")]
            if None not in chain:
                found[self.residue_name(alpha.index)] = np.array([chain[:4], chain[1:]])
        return found

    def residue_name(self, atom: int) -> str:
        """The kind of the atom's residue and its place, counted from 1, such as ALA2."""
        residue = self.atoms[atom].residue
        return f"{residue.name}{residue.index + 1}"

    def atom_name(self, atom: int) -> str:
        return f"{self.atoms[atom].name} of {self.residue_name(atom)}"

    def backbone_angles(self, x: ArrayLike) -> Float[Array, "... residues 2"]:
        """φ and ψ of each residue in `backbone`, in radians."""
        atoms = np.array(list(self.backbone.values()), int).reshape(-1, 2, 4)
        return dihedral(*(jnp.asarray(x)[..., atoms[..., k], :] for k in range(4)))

    def inverted(self, x: ArrayLike) -> Bool[Array, "... tetrahedral"]:
        """Whether each tetrahedral atom has another handedness than in the file."""
        corners = np.array([self.neighbours[atom] for atom in self.tetrahedral], int).reshape(-1, 4)

        def volumes(x: ArrayLike) -> Float[Array, "... tetrahedral"]:
            return signed_volume(*(jnp.asarray(x)[..., corners[:, k], :] for k in range(4)))

        return volumes(x) * volumes(self.positions) < 0

    def broken_bond(self, frames: Float[np.ndarray, "n atoms 3"]) -> str | None:
        """Words for the first bond whose length is impossible, if there is one."""
        lengths = np.linalg.norm(frames[:, self.bonds[:, 0]] - frames[:, self.bonds[:, 1]], axis=2)
        is_sound = (lengths > SHORTEST_BOND) & (lengths < LONGEST_BOND)
        if is_sound.all():
            return None
        frame, bond = np.argwhere(~is_sound)[0]
        first, second = map(self.atom_name, self.bonds[bond])
        return f"the bond from {first} to {second} is {lengths[frame, bond]:.3g} nm long"


def read_structure(text: str) -> Structure:
    """The molecule in the records that `pdb_text` gives."""
    app, unit = require("openmm.app", EXTRA), require("openmm.unit", EXTRA)
    try:
        file = app.PDBFile(io.StringIO(text))
    except (ValueError, IndexError, KeyError, AssertionError) as error:
        raise InputError(
            f"The PDB file cannot be read: {error}. Its fields must stand in fixed columns."
        ) from None
    positions = np.array(file.getPositions(asNumpy=True).value_in_unit(unit.nanometer))
    structure = Structure(file.topology, positions)
    _check(structure)
    return structure


def _check(structure: Structure) -> None:
    count = len(structure.atoms)
    if not 3 <= count <= MAX_ATOMS:
        raise InputError(
            f"The PDB file has {count:,} atoms, but a molecule may have 3 to {MAX_ATOMS:,}. "
            "Leave out any water and ions."
        )
    for atom in structure.atoms:
        if atom.element is None:
            raise InputError(
                f"The PDB file gives no element for {structure.atom_name(atom.index)}."
            )
    graph = scipy.sparse.coo_array((np.ones(len(structure.bonds)), structure.bonds.T), (count,) * 2)
    parts, part_of = scipy.sparse.csgraph.connected_components(graph, directed=False)
    if parts > 1:
        loose = structure.atom_name(int(np.argmax(part_of != np.bincount(part_of).argmax())))
        raise InputError(
            f"The PDB file must hold one molecule, but {loose} is not bonded to the rest. Leave "
            "out any water and ions. A residue or atom of an unusual name needs CONECT records."
        )
    if fault := structure.broken_bond(structure.positions[None]):
        raise InputError(f"In the PDB file, {fault}. Its coordinates must be in ångströms.")

"""A force field's energy through OpenMM, as a function that JAX can differentiate once."""

import io
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from flows.backend.extras import require
from flows.errors import InputError
from flows.molecules.structure import EXTRA, Structure

# This is the molar gas constant, in kJ/(mol K).
BOLTZMANN = 0.00831446261815324


def force_field_texts(name: str) -> list[str]:
    """The XML of a user's own file, and of those that it includes from its folder.

    The name of one of OpenMM's files, or XML itself, stays as it is.
    """
    if name.lstrip().startswith("<") or not (path := Path(name).expanduser()).is_file():
        return [name]
    texts, paths = [], [path.resolve()]
    for file in paths:
        try:
            root = ElementTree.parse(file).getroot()
        except ElementTree.ParseError as error:
            raise InputError(f"The force field {file} is not XML: {error}.") from None
        for include in root.findall("Include"):
            if (included := (file.parent / include.get("file", "")).resolve()).is_file():
                root.remove(include)
                if included not in paths:
                    paths.append(included)
        texts.append(ElementTree.tostring(root, "unicode"))
    return texts


def make_system(structure: Structure, force_field: Sequence[str]) -> Any:
    """OpenMM's system of the molecule, without a cut-off and without constraints."""
    app = require("openmm.app", EXTRA)
    files = [io.StringIO(one) if one.lstrip().startswith("<") else one for one in force_field]
    # OpenMM raises a plain Exception for some faults of a file.
    try:
        parameters = app.ForceField(*files)
    except Exception as error:
        raise InputError(f"Cannot load the `force_field`: {error}") from None
    try:
        system = parameters.createSystem(
            structure.topology,
            nonbondedMethod=app.NoCutoff,
            constraints=None,
            rigidWater=False,
            removeCMMotion=False,
        )
    except Exception as error:
        reason = str(error).partition("For more information")[0].strip()
        raise InputError(
            f"The force field cannot take this structure. {reason} The PDB file needs all its "
            "hydrogens and capped or charged ends, and `force_field` must know each residue."
        ) from None
    return system


class Energies:
    """Evaluates a system in double precision, for any thread."""

    def __init__(self, system: Any):
        openmm = require("openmm", EXTRA)
        # For a small molecule this platform is the fastest too.
        platform = openmm.Platform.getPlatformByName("Reference")
        self.context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
        self.lock, self.units = threading.Lock(), require("openmm.unit", EXTRA).md_unit_system

    def __call__(self, x: ArrayLike) -> tuple[float, Float[np.ndarray, "atoms 3"]]:
        """The energy in kJ/mol and the forces in kJ/(mol nm), or NaN where `x` is not finite."""
        x = np.asarray(x, np.float64)
        if not np.isfinite(x).all():
            return np.nan, np.full(x.shape, np.nan)
        with self.lock:
            self.context.setPositions(x)
            state = self.context.getState(energy=True, forces=True)
        energy, forces = state.getPotentialEnergy(), state.getForces(asNumpy=True)
        return energy.value_in_unit_system(self.units), forces.value_in_unit_system(self.units)


def for_jax(energies: Energies) -> Callable[[Float[Array, "atoms 3"]], Float[Array, ""]]:
    """The energy of one configuration, whose gradient is minus OpenMM's forces."""

    def both(x: Float[Array, "atoms 3"]) -> tuple[Float[Array, ""], Float[Array, "atoms 3"]]:
        def on_host(x: ArrayLike) -> tuple[np.ndarray, ...]:
            # Overlapping atoms have an energy beyond float32, which is rightly infinite.
            with np.errstate(over="ignore"):
                return tuple(np.asarray(part, shapes[0].dtype) for part in energies(x))

        shapes = jax.ShapeDtypeStruct((), x.dtype), jax.ShapeDtypeStruct(x.shape, x.dtype)
        # JAX copies a large argument on one of its own threads. A whole batch would wait forever
        # where the callbacks hold them all, as on a single core.
        return jax.pure_callback(on_host, shapes, x, vmap_method="sequential")

    @jax.custom_jvp
    def energy(x: Float[Array, "atoms 3"]) -> Float[Array, ""]:
        return both(x)[0]

    @energy.defjvp
    def energy_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, forces = both(*primals)
        return value, -(forces * tangents[0]).sum()

    return energy

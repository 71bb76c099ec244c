"""A molecule's energy, its geometry, and the files that describe it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import mdtraj
import numpy as np
import openmm
import pytest
from openmm import app
from scipy import stats

import flows
from flows.bijectors import InternalCoordinates
from flows.core.target import open_target
from flows.molecules import read_trajectory, write_trajectory
from flows.molecules.structure import BUNDLED
from tests.molecules.samples import WATER, alanine, shaken

PDB = BUNDLED["alanine_dipeptide"]
LINES = PDB.read_text().splitlines(keepends=True)


def test_energies_and_forces_are_openmms_own():
    field = app.ForceField("amber99sbildn.xml", "amber99_obc.xml")
    system = field.createSystem(app.PDBFile(str(PDB)).topology, nonbondedMethod=app.NoCutoff)
    platform = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
    x, target = np.float64(shaken(3, 0.005)) + 0.02, flows.targets.molecule(PDB, temperature=410)
    with jax.enable_x64():
        energies, slopes = jax.jit(jax.vmap(jax.value_and_grad(target.energy)))(x)
        log_densities = np.asarray(jax.vmap(target)(x))
    for index, frame in enumerate(x):
        context.setPositions(frame)
        state = context.getState(energy=True, forces=True)
        energy = state.getPotentialEnergy()
        np.testing.assert_allclose(energies[index], energy / energy.unit, rtol=1e-6)
        forces = state.getForces(asNumpy=True)
        np.testing.assert_allclose(-np.asarray(slopes)[index], forces / forces.unit, atol=1e-7)
        reduced = energy / (openmm.unit.MOLAR_GAS_CONSTANT_R * 410 * openmm.unit.kelvin)
        centroid = stats.norm.logpdf(frame.mean(0), 0, target.centroid_std).sum()
        assert log_densities[index] == pytest.approx(centroid - reduced, abs=1e-8)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can pin a process to a core.")
def test_a_large_batch_of_energies_ends_on_a_single_core():
    program = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax
from tests.molecules.samples import alanine, shaken
print(jax.jit(jax.vmap(alanine().energy))(shaken(2000)).shape)
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=300) == b"(2000,)\n"


def test_a_mirror_image_has_the_energy_but_no_density():
    target, x = alanine(), shaken(1)[0]
    assert target.energy(-x) == pytest.approx(float(target.energy(x)), abs=1e-3)
    assert np.isfinite(target(x)) and target(-x) == -np.inf
    assert np.isnan(target(x * np.nan))
    centres = np.array(target.structure.tetrahedral)[target.structure.is_stereocentre]
    assert list(map(target.structure.atom_name, centres)) == ["CA of ALA2"]


def test_internal_coordinates_are_mdtrajs_and_have_autodiffs_log_det():
    structure, x = alanine().structure, shaken(4, 0.01)
    layer = InternalCoordinates(structure.bonds.tolist())
    row, log_det = jax.jit(layer.inverse_and_log_det)(x)
    frames, rows = mdtraj.Trajectory(x, mdtraj.load(PDB).topology), layer.z_matrix.rows
    wanted = [
        mdtraj.compute_distances(frames, [one[:2] for one in rows[1:]]),
        mdtraj.compute_angles(frames, [one[:3] for one in rows[2:]]),
        mdtraj.compute_dihedrals(frames, rows[3:]),
        x.mean(1),
    ]
    np.testing.assert_allclose(row[:, :-3], np.hstack(wanted), atol=2e-5)
    angles = np.stack([mdtraj.compute_phi(frames)[1], mdtraj.compute_psi(frames)[1]], -1)
    np.testing.assert_allclose(structure.backbone_angles(x), angles, atol=2e-5)
    assert sum(layer.z_matrix.rotatable) == 7

    def flat(x):
        return layer.inverse_and_log_det(x.reshape(1, 22, 3))[0][0]

    jacobians = np.float64(jax.jit(jax.vmap(jax.jacfwd(flat)))(x.reshape(4, -1)))
    np.testing.assert_allclose(log_det, np.linalg.slogdet(jacobians)[1], atol=1e-3)
    np.testing.assert_allclose(jax.jit(layer.forward_and_log_det)(row)[0], x, atol=1e-5)


@pytest.mark.parametrize(
    "content",
    [
        "".join(LINES).replace("\n", "\r\n").encode(),
        "".join(LINES[1:]).encode("utf-8-sig"),
        ("TITLE     d'après Zoé\n\n" + "".join(LINES)).encode("cp1252"),
        (2 * "".join(LINES)).encode(),
        "".join(["TER\nMODEL 1\n", *LINES[1:24], "ENDMDL\nMODEL 2\n", *LINES[1:]]).encode(),
    ],
    ids=["windows", "mark", "accents", "frames", "models"],
)
def test_a_pdb_file_as_people_save_it_gives_the_same_molecule(tmp_path, content):
    (tmp_path / "mine.pdb").write_bytes(content)
    assert flows.targets.molecule(tmp_path / "mine.pdb") == alanine()


def test_a_recipe_holds_its_files_and_not_their_paths(tmp_path):
    (pdb := tmp_path / "water.pdb").write_text(WATER)
    shutil.copy(Path(app.__file__).parent / "data/tip3p.xml", tmp_path / "base.xml")
    (field := tmp_path / "mine.xml").write_text(
        '<ForceField><Include file="base.xml"/></ForceField>'
    )
    target = flows.targets.molecule(pdb, field)
    shutil.rmtree(tmp_path)
    assert str(tmp_path) not in target.recipe
    x = np.float32(1.1 * target.structure.positions)
    assert open_target(json.loads(target.recipe)).energy(x) == target.energy(x) > 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("".join(line for line in LINES if " HB1 " not in line), "cannot take.*ALA.*hydrogens"),
        ("".join(LINES[:23]) + "TER\n" + WATER, "one molecule, but O of HOH4"),
        ("".join(LINES).replace("ALA", "XYZ"), "CONECT records"),
        (WATER.replace("0.957", "9.570"), "0.957 nm long.*ångströms"),
        ("ATOM 1 O HOH 1 0 0 0\n", "fixed columns"),
        (WATER.replace("H1  HOH", "H1\xa0 HOH"), r"beyond ASCII in .*H1\\xa0"),
        ("name,x,y,z\nO,0,0,0\n", "no line that starts with ATOM"),
        ("absent.pdb", "Cannot read the PDB file 'absent.pdb'"),
    ],
    ids=range(8),
)
def test_a_structure_that_cannot_be_used_is_refused_with_its_cause(text, message):
    with pytest.raises(flows.InputError, match=message):
        flows.targets.molecule(text)


def test_an_unknown_force_field_is_named():
    with pytest.raises(flows.InputError, match=r"force_field.*amber98\.xml"):
        flows.targets.molecule(force_field=("amber98.xml",))


@pytest.mark.parametrize("suffix", [".dcd", ".xtc", ".trr", ".nc", ".pdb", ".DCD"])
def test_a_trajectory_comes_back_in_nanometres(tmp_path, capfd, suffix):
    x, path = shaken(5), tmp_path / f"frames{suffix}"
    write_trajectory(path, x, alanine())
    np.testing.assert_allclose(read_trajectory(path, alanine()), x, atol=6e-4)
    assert not capfd.readouterr().out
    if suffix.islower():
        np.testing.assert_allclose(mdtraj.load(path, top=PDB).xyz, x, atol=6e-4)


def test_frames_of_something_else_are_refused(tmp_path):
    x, path = shaken(3), tmp_path / "frames.npy"
    faults = {"arrays in nm": 10 * x, "file's order": x[:, ::-1], "handedness": -x}
    for message, frames in (faults | {"22 atoms": x[:, :20]}).items():
        np.save(path, frames)
        with pytest.raises(flows.InputError, match=message):
            read_trajectory(path, alanine())
    for suffix in (".dcd", ".xtc", ".trr", ".nc", ".pdb"):
        path.with_suffix(suffix).write_text("not a trajectory")
        with pytest.raises(flows.InputError, match="Cannot read"):
            read_trajectory(path.with_suffix(suffix), alanine())

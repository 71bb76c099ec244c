"""Alanine dipeptide's generators: python -m benchmarks.molecules FOLDER [CASE ...].

The folder gets the reference simulation, and a run and a Ramachandran plot for each case. A
repeated command goes on from where it stopped.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import flows
from benchmarks.science import Runs, report
from flows.aliases import Json
from flows.core.target import scores
from flows.data.splits import open_splits
from flows.molecules import Molecule
from flows.molecules.force_field import BOLTZMANN
from flows.molecules.target import check_molecule

CASES = {
    "smooth": ("alanine",),
    "spline": ("alanine", "model.elementwise=spline"),
    "spline_without_forces": ("alanine", "model.elementwise=spline", "model.force_weight=0"),
    "tarflow": ("alanine_tarflow",),
}
# The dynamics run for 5 ps, in steps of this many ps.
TRAJECTORIES, TIME_STEP, BLOCKS, BLOCK_STEPS = 16, 0.0005, 100, 100
Positions = Float[Array, "n atoms 3"]
# The dynamics carry positions, velocities and accelerations.
State = tuple[Positions, Positions, Positions]


def force_error(model: flows.Flow, target: Molecule, x: np.ndarray) -> Json:
    """The root mean square of the forces' error and of the forces, in kJ/(mol nm)."""
    kt, true = BOLTZMANN * target.temperature, scores(target, jnp.asarray(x))
    learned = jax.jit(jax.grad(lambda x: model.log_density(x)[0].sum()))(x)
    error, size = (kt * float(jnp.sqrt(jnp.mean(one**2))) for one in (learned - true, true))
    return {"force_error": error, "force": size}


def dynamics(model: flows.Flow, target: Molecule, start: np.ndarray) -> Json:
    """How well velocity Verlet conserves the learned energy, without a thermostat, in kJ/mol."""
    kt = BOLTZMANN * target.temperature
    masses = [target.system.getParticleMass(atom) for atom in range(target.shape[0])]
    mass = np.array([one / one.unit for one in masses], np.float32)[:, None]

    def potential(x: Positions) -> Float[Array, " n"]:
        return -kt * model.log_density(x - x.mean(1, keepdims=True))[0]

    def acceleration(x: Positions) -> Positions:
        return -jax.grad(lambda x: potential(x).sum())(x) / mass

    def step(state: State, _: None) -> tuple[State, None]:
        x, velocity, pull = state
        velocity = velocity + TIME_STEP / 2 * pull
        x = x + TIME_STEP * velocity
        pull = acceleration(x)
        return (x, velocity + TIME_STEP / 2 * pull, pull), None

    def block(state: State, _: None) -> tuple[State, Array]:
        total = potential(state[0]) + (mass * state[1] ** 2).sum((1, 2)) / 2
        return jax.lax.scan(step, state, length=BLOCK_STEPS)[0], total

    @jax.jit
    def energies(x: Positions) -> Float[Array, "blocks n"]:
        velocity = jax.random.normal(jax.random.key(0), x.shape) * np.sqrt(kt / mass)
        return jax.lax.scan(block, (x, velocity, acceleration(x)), length=BLOCKS)[1]

    totals = np.asarray(energies(start))
    drift = np.abs(totals[-10:].mean(0) - totals[:10].mean(0))
    return {"median_drift": float(np.median(drift)), "largest_drift": float(drift.max())}


def measure(run: Path) -> Json:
    found = report("molecule", run, f"--out={run}.png")
    model, config = flows.load(run), json.loads((run / "config.json").read_text())
    target = check_molecule(model.target)
    held_out = open_splits(config["data"], target).validation
    assert held_out is not None
    x = held_out.take(np.arange(len(held_out)))["x"]
    found |= force_error(model, target, x)
    if config["model"]["name"] == "smooth_molecule":
        found |= dynamics(model, target, x[:: len(x) // TRAJECTORIES][:TRAJECTORIES])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help="by default all")
    parser.add_argument("--pdb", default="alanine_dipeptide")
    flags = parser.parse_args()
    if unknown := set(flags.cases) - set(CASES):
        parser.error(f"{sorted(unknown)} are not among {list(CASES)}")
    flows.setup()
    reference = flags.folder / "reference"
    print(json.dumps(flows.molecules.simulate(flows.targets.molecule(flags.pdb), reference)))
    for name in flags.cases:
        paths = f"data.source={reference}", f"target.pdb={flags.pdb}"
        print(
            json.dumps({name: measure(Runs(flags.folder).train(*CASES[name], *paths))}), flush=True
        )


if __name__ == "__main__":
    main()

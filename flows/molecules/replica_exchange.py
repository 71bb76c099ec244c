"""Langevin dynamics at several temperatures, whose neighbours swap configurations."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from flows.backend.extras import require
from flows.errors import RunError, check_choice
from flows.molecules.force_field import BOLTZMANN
from flows.molecules.structure import EXTRA
from flows.molecules.target import Molecule

# These are in ps and 1/ps. Bonds to hydrogen are not constrained, so the step must be this short.
TIME_STEP, FRICTION = 0.001, 1.0
# After this many steps, a frame is kept and swaps are tried.
STEPS_A_FRAME = 100
# For a harmonic molecule, this spacing of log T, over the root of its heat capacity, has 30% of
# the swaps accepted.
_SPACING = 1.47


class Replicas(NamedTuple):
    """The state at each temperature, from the coldest up, and which replica is there."""

    positions: Float[np.ndarray, "replicas atoms 3"]
    velocities: Float[np.ndarray, "replicas atoms 3"]
    walkers: Int[np.ndarray, " replicas"]


class Segment(NamedTuple):
    """The coldest temperature's frames, and after each the replica at every temperature."""

    frames: Float[np.ndarray, "n atoms 3"]
    visits: Int[np.ndarray, "n replicas"]
    end: Replicas


def usual_replicas(target: Molecule, hottest: float) -> int:
    heat_capacity = (3 * target.shape[0] - 6) / 2
    span = math.log(hottest / target.temperature)
    return 1 + math.ceil(span * math.sqrt(heat_capacity) / _SPACING)


class ReplicaExchange:
    """Runs segments, each of which depends only on its start and its generator."""

    def __init__(self, target: Molecule, temperatures: Sequence[float], platform: str):
        self.openmm, self.unit = require("openmm", EXTRA), require("openmm.unit", EXTRA)
        platforms = self.openmm.Platform
        names = [platforms.getPlatform(i).getName() for i in range(platforms.getNumPlatforms())]
        check_choice("platform", platform, names)
        self.platform = platforms.getPlatformByName(platform)
        self.target, self.temperatures = target, np.array(temperatures)

    def start(self, rng: np.random.Generator) -> Replicas:
        """The file's structure at its nearest minimum, with thermal velocities."""
        context, states = self._context(rng), []
        context.setPositions(self.target.structure.positions)
        self.openmm.LocalEnergyMinimizer.minimize(context)
        for temperature in self.temperatures:
            context.setVelocitiesToTemperature(temperature, _seed(rng))
            states.append(self._read(context)[:2])
        positions, velocities = np.stack(states, 1)
        return Replicas(positions, velocities, np.arange(len(states)))

    def run(self, replicas: Replicas, first: int, count: int, rng: np.random.Generator) -> Segment:
        """`count` frames, of which the first has the number `first`."""
        context, frames, visits = self._context(rng), [], []
        for number in range(first, first + count):
            replicas, energies = self._advance(context, replicas)
            replicas = self._swap(replicas, energies, number % 2, rng)
            frames.append(replicas.positions[0])
            visits.append(replicas.walkers)
        return Segment(np.array(frames, np.float32), np.array(visits, np.int16), replicas)

    def _context(self, rng: np.random.Generator) -> Any:
        integrator = self.openmm.LangevinMiddleIntegrator(self.temperatures[0], FRICTION, TIME_STEP)
        integrator.setRandomNumberSeed(_seed(rng))
        return self.openmm.Context(self.target.system, integrator, self.platform)

    def _read(self, context: Any) -> list[Any]:
        """The positions, the velocities and the potential energy."""
        state = context.getState(positions=True, velocities=True, energy=True)
        parts = state.getPositions(True), state.getVelocities(True), state.getPotentialEnergy()
        return [part.value_in_unit_system(self.unit.md_unit_system) for part in parts]

    def _advance(
        self, context: Any, replicas: Replicas
    ) -> tuple[Replicas, Float[np.ndarray, " replicas"]]:
        integrator, states = context.getIntegrator(), []
        for index, temperature in enumerate(self.temperatures):
            context.setPositions(replicas.positions[index])
            context.setVelocities(replicas.velocities[index])
            integrator.setTemperature(temperature)
            try:
                integrator.step(STEPS_A_FRAME)
                states.append(self._read(context))
            except self.openmm.OpenMMException as error:
                raise RunError(f"The dynamics at {temperature:.0f} K failed: {error}") from None
        positions, velocities, energies = map(np.array, zip(*states, strict=True))
        if not np.isfinite(energies).all():
            raise RunError("The dynamics blew up. Check the structure, or lower `hottest`.")
        return Replicas(positions, velocities, replicas.walkers), energies

    def _swap(
        self,
        replicas: Replicas,
        energies: Float[np.ndarray, " replicas"],
        parity: int,
        rng: np.random.Generator,
    ) -> Replicas:
        """Tries every second pair of neighbours, starting from the pair `parity`."""
        betas, order = 1 / (BOLTZMANN * self.temperatures), np.arange(len(energies))
        for cold in range(parity, len(energies) - 1, 2):
            hot = cold + 1
            log_ratio = (betas[cold] - betas[hot]) * (energies[cold] - energies[hot])
            if log_ratio > -rng.exponential():
                order[cold], order[hot] = hot, cold
        speed_up = np.sqrt(self.temperatures / self.temperatures[order])[:, None, None]
        positions, velocities, walkers = (part[order] for part in replicas)
        return Replicas(positions, speed_up * velocities, walkers)


def acceptance(visits: Int[np.ndarray, "n replicas"]) -> list[float]:
    """The share of accepted swaps for each pair of neighbours. Each is tried every second frame."""
    swapped = visits[1:, :-1] == visits[:-1, 1:]
    return (2 * swapped.sum(0) / max(1, len(swapped))).tolist()


def round_trips(visits: Int[np.ndarray, "n replicas"]) -> int:
    """How often a replica came back to the coldest temperature after reaching the hottest."""
    trips, has_been_hot = 0, set[int]()
    for coldest, hottest in visits[:, [0, -1]].tolist():
        if coldest in has_been_hot and coldest != hottest:
            has_been_hot.remove(coldest)
            trips += 1
        has_been_hot.add(hottest)
    return trips


def _seed(rng: np.random.Generator) -> int:
    # OpenMM takes a seed of 0 as a request for a random one.
    return int(rng.integers(1, 2**31))

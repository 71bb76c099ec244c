"""A reference simulation in a folder, which resumes."""

import json
import math
from pathlib import Path

import filelock
import numpy as np
from tqdm import tqdm

from flows.aliases import Json
from flows.backend import files
from flows.errors import InputError, RunError, check_count, check_not_negative, check_positive
from flows.molecules import replica_exchange
from flows.molecules.replica_exchange import ReplicaExchange, Replicas, Segment
from flows.molecules.target import Molecule, check_molecule
from flows.molecules.trajectories import SETTINGS, TRAJECTORY, write_trajectory

SEGMENTS, TOPOLOGY = "segments", "topology.pdb"
FRAMES_A_NANOSECOND = round(1000 / (replica_exchange.TIME_STEP * replica_exchange.STEPS_A_FRAME))
# A kill loses at most one segment of this many frames.
SEGMENT_FRAMES = 500


def simulate(
    target: Molecule,
    out: files.PathLike,
    *,
    nanoseconds: float = 5.0,
    hottest: float = 800.0,
    replicas: int | None = None,
    equilibration: float = 0.1,
    seed: int = 0,
    platform: str = "Reference",
) -> Json:
    """Runs replica exchange in the folder `out`, or goes on with the simulation that is there.

    The folder gets trajectory.dcd, with a frame at the target's temperature every 0.1 ps, and
    topology.pdb. The result has the share of accepted swaps, and the replicas' round trips.

    >>> target = flows.targets.molecule("alanine_dipeptide")
    >>> flows.molecules.simulate(target, "short", nanoseconds=0.001, equilibration=0)["frames"]
    10

    Args:
        nanoseconds: the length of the trajectory. A later call may extend it.
        hottest: the highest temperature, in kelvin.
        replicas: the number of temperatures; by default enough for 30% of the swaps to be
            accepted. With 1 it is plain dynamics.
        equilibration: the nanoseconds before the first frame that is kept.
        platform: OpenMM's. "CPU" or "CUDA" is faster for a large molecule.
    """
    check_positive(nanoseconds=nanoseconds)
    check_not_negative(equilibration=equilibration, seed=seed)
    if not math.isfinite(nanoseconds + equilibration + hottest) or not files.is_local(out):
        raise InputError("`out` must be a local folder, and the lengths and `hottest` finite.")
    temperatures = _temperatures(check_molecule(target), hottest, replicas)
    exchange, folder = ReplicaExchange(target, temperatures, platform), Path(files.absolute(out))
    skipped = round(equilibration * FRAMES_A_NANOSECOND)
    total = skipped + max(1, round(nanoseconds * FRAMES_A_NANOSECOND))
    settings = json.loads(target.recipe or "{}")
    settings |= {"temperatures": temperatures, "equilibration": equilibration, "seed": seed}
    _check_folder(folder, settings)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with files.explain_full_disk(folder), filelock.FileLock(folder / ".lock", blocking=False):
            _check_folder(folder, settings)
            files.write_json(files.absolute(folder / SETTINGS), settings)
            segments = _extend(exchange, folder / SEGMENTS, total, seed)
            frames = np.concatenate([segment.frames for segment in segments])[skipped:]
            write_trajectory(folder / TOPOLOGY, target.structure.positions[None], target)
            write_trajectory(folder / TRAJECTORY, frames, target)
    except filelock.Timeout:
        raise InputError(f"Another simulation is running in {folder}.") from None
    visits = np.concatenate([segment.visits for segment in segments])[skipped:]
    return {
        "trajectory": str(folder / TRAJECTORY),
        "frames": len(frames),
        "nanoseconds": len(frames) / FRAMES_A_NANOSECOND,
        "temperatures": temperatures,
        "acceptance": replica_exchange.acceptance(visits),
        "round_trips": replica_exchange.round_trips(visits),
    }


def _temperatures(target: Molecule, hottest: float, replicas: int | None) -> list[float]:
    if replicas != 1 and not hottest > target.temperature:
        raise InputError(f"`hottest` must be above the molecule's {target.temperature:g} K.")
    count = replica_exchange.usual_replicas(target, hottest) if replicas is None else replicas
    check_count(replicas=count)
    # Rounding keeps the recorded values the same on every machine.
    above = np.geomspace(target.temperature, hottest, count)[1:].round(3).tolist()
    return [float(target.temperature), *above]


def _check_folder(folder: Path, settings: Json) -> None:
    if not (folder / SETTINGS).exists():
        if any((folder / name).exists() for name in (SEGMENTS, TRAJECTORY, TOPOLOGY)):
            raise InputError(f"{folder} holds files of another program. Choose a new `out`.")
        return
    stored = files.read_json(files.absolute(folder / SETTINGS))
    if changed := [key for key, value in settings.items() if stored.get(key) != value]:
        raise InputError(
            f"The simulation in {folder} has other settings: {', '.join(changed)}. "
            "Restore them to resume, or choose a new `out`."
        )


def _extend(exchange: ReplicaExchange, folder: Path, total: int, seed: int) -> list[Segment]:
    """The stored segments, and as many new ones as make `total` frames."""
    segments, done = [], 0
    while (path := folder / f"{done:010}.npz").exists():
        segments.append(_read_segment(path))
        done += len(segments[-1].frames)
    with tqdm(total=total, initial=done, unit="frame", disable=None) as bar:
        while done < total:
            rng = np.random.default_rng([seed, done])
            start = segments[-1].end if segments else exchange.start(rng)
            segment = exchange.run(start, done, min(SEGMENT_FRAMES, total - done), rng)
            _check_handedness(exchange.target, segment)
            with files.replacing(folder / f"{done:010}.npz") as partial:
                end = segment.end._asdict()
                np.savez(partial, frames=segment.frames, visits=segment.visits, **end)
            segments.append(segment)
            done += len(segment.frames)
            bar.update(len(segment.frames))
    return segments


def _read_segment(path: Path) -> Segment:
    with np.load(path) as arrays:
        end = Replicas(*(arrays[name] for name in Replicas._fields))
        return Segment(arrays["frames"], arrays["visits"], end)


def _check_handedness(target: Molecule, segment: Segment) -> None:
    seen = np.concatenate([segment.frames, segment.end.positions])
    if len(inverted := np.argwhere(target.structure.inverted(seen))):
        atom = target.structure.atom_name(target.structure.tetrahedral[inverted[0][1]])
        raise RunError(
            f"A replica has changed its handedness at {atom}. Check the structure there, or start "
            "anew with a lower `hottest`."
        )

"""Trains the presets of docs/results.md, and prints their results beside the exact values.

    python -m benchmarks.science runs [NAME ...] [--adult TRAIN TEST]

A finished run in the folder is not trained again.
"""

import argparse
import contextlib
import dataclasses
import functools
import io
import json
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

import flows
from eval.main import main as evaluate
from flows.aliases import Json
from flows.core.target import open_target
from flows.data.points import open_points
from flows.training.optimizer import adamw
from flows.training.trainer import Settings, Trainer
from train.main import main as train


@dataclasses.dataclass(frozen=True)
class Runs:
    folder: Path
    adult: list[str] | None = None

    def train(self, preset: str, *changes: str) -> Path:
        """The folder of a finished run of `preset`, with these KEY=VALUE changes."""
        names = [
            change for change in changes if not change.startswith(("data.source", "target.pdb"))
        ]
        run = self.folder / "-".join([preset, *names])
        flags = [f"--config={preset}", f"--workdir={run}", *(f"--config.{c}" for c in changes)]
        if train(flags):
            raise SystemExit(f"Training {run} failed.")
        return run


def report(task: str, run: Path, *flags: str) -> Json:
    """What flows-eval prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = evaluate([task, f"--workdir={run}", *flags])
    return {"status": status} if status else json.loads(output.getvalue())


def many_well(runs: Runs) -> Json:
    return report("reweight", runs.train("boltzmann_many_well"), "--num=100000")


def smooth(runs: Runs) -> Json:
    no_forces = "objective.force_weight=0"
    variants = {"smooth": [], "no_forces": [no_forces]}
    variants["spline"] = [no_forces, "model.elementwise=spline"]
    return {n: on_circle(flows.load(runs.train("smooth_circle", *c))) for n, c in variants.items()}


def on_circle(model: flows.Flow) -> Json:
    """The entropy, the root mean square error of the force, and the drift of a leapfrog run."""
    x = (np.arange(2000, dtype=np.float32)[:, None] + 0.5) / 2000
    force = jax.jit(jax.grad(lambda x: model.log_prob(x).sum()))
    log_prob, wanted = np.asarray(model.log_prob(x)), np.exp(2 * np.cos(2 * np.pi * x[:, 0]))
    errors = np.asarray(force(x) + 4 * np.pi * np.sin(2 * np.pi * x))[:, 0]
    start, speed = x[::100], jax.random.normal(jax.random.key(0), (20, 1))

    def leap(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Float[Array, " n"]]:
        step = 0.002
        halfway = state[1] + step / 2 * force(state[0])
        x = (state[0] + step * halfway) % 1
        speed = halfway + step / 2 * force(x)
        return (x, speed), speed[:, 0] ** 2 / 2 - model.log_prob(x)

    energy = jax.lax.scan(leap, (jnp.asarray(start), speed), length=5000)[1]
    return {
        "entropy": float(-np.mean(np.exp(log_prob) * log_prob)),
        "force_error": float(np.sqrt(np.average(errors**2, weights=wanted))),
        "energy_drift": float(np.abs(energy - energy[0]).max()),
    }


def rigid(runs: Runs) -> Json:
    several = ["target.bodies=4", "target.positions=True", "model.blocks=4", "steps=600"]
    found = {"one": runs.train("rigid_rotation"), "four": runs.train("rigid_rotation", *several)}
    return {name: report("reweight", run, "--num=50000") for name, run in found.items()}


def tetrahedron(runs: Runs) -> Json:
    """log Z, and each mode's share of the flow's samples over its share of exact ones."""
    run, target = runs.train("rigid_tetrahedron"), flows.targets.tetrahedron()
    drawn = flows.load(run).sample(jax.random.key(0), 20_000)
    exact = target.examples(jax.random.key(1), 20_000)
    slope = jax.vmap(jax.grad(target.observables["energy"]))

    def descend(x: Array, _: None) -> tuple[Array, None]:
        x = x - 0.004 * slope(x)
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True), None

    minima = np.asarray(jax.lax.scan(descend, jnp.vstack([drawn, exact]), length=1500)[0][:, 0])
    modes, count = np.full(len(minima), -1), 0
    while (modes < 0).any():
        modes[np.abs(minima @ minima[modes.argmin()]) > 0.99] = count
        count += 1
    ours, theirs = (np.bincount(half, minlength=count) for half in np.split(modes, 2))
    # A point that has stopped on a saddle is no mode.
    ratios = (ours / np.maximum(theirs, 1))[theirs >= 20]
    found = {"modes": len(ratios), "share_ratios": [ratios.min(), ratios.max()]}
    return report("reweight", run, "--num=20000") | found


def cluster(runs: Runs, preset: str, count: int) -> Json:
    """The flow's estimates, and the mean energy of new chains five times as long as its data's."""
    run = runs.train(preset)
    options = json.loads((run / "config.json").read_text())["target"]
    target = open_target(options | {"sweeps": 5 * options["sweeps"]})
    x = jnp.asarray(target.examples(jax.random.key(1), 4096))
    energies = jax.vmap(target.observables["energy"])(x)
    found = report("reweight", run, f"--num={count}", "--no_check")
    return found | {"monte_carlo": [energies.mean(), energies.std() / np.sqrt(len(energies))]}


def liquid(runs: Runs, preset: str, count: int) -> Json:
    """The flow and the identity map on the same hot samples, and Monte Carlo in the cold.

    The hot samples are cached, so only a first run times their Monte Carlo.
    """
    model = flows.load(runs.train(preset))
    target, energy = model.target, model.target.particles.energy
    began = time.perf_counter()
    hot = open_points(target, f"target:{count}", seed=1).take(np.arange(count))["x"]
    sampled = time.perf_counter()
    cooled, log_proposal = map(np.asarray, model.transport(hot))
    result: Json = {"seconds": {"hot": sampled - began, "flow": time.perf_counter() - sampled}}
    at = jax.jit(lambda x: jax.lax.map(energy, x, batch_size=64))
    cold, warm = (jax.jit(jax.vmap(one)) for one in (target, target.hot))
    weights = {
        "flow": (cooled, cold(cooled) - log_proposal),
        "identity": (hot, cold(hot) - warm(hot)),
    }
    for name, (x, log_weights) in weights.items():
        found = flows.Reweighted(x, np.asarray(log_weights, np.float64))
        result[name] = {"effective_fraction": found.effective_fraction}
        with contextlib.suppress(flows.RunError):
            result[name] |= {"log_z": found.log_z, "energy": found.mean(energy)}
            result[name]["energy_variance"] = found.variance(energy)
    for name, x in {"hot": hot, "cold": target.sample(jax.random.key(2), count // 2)}.items():
        values = np.float64(at(x))
        result[f"monte_carlo_{name}"] = [
            values.mean(),
            values.std() / np.sqrt(len(x)),
            values.var(),
        ]
    return result


def diffusion(runs: Runs) -> Json:
    result = {}
    for loss in ("subtrajectory", "trajectory"):
        run = runs.train("dgfs_mixture", f"model.loss={loss}")
        model, found = flows.load(run), report("reweight", run)
        modes = jax.vmap(model.target.observables["mode"])(model.sample(jax.random.key(0), 10_000))
        found.pop("averages", None)
        result[loss] = found | {"unweighted_shares": modes.mean(0).tolist()}
    return result


def ebflow(runs: Runs) -> Json:
    losses = ("sliced", "finite_difference", "denoising", "likelihood")
    return {n: report("likelihood", runs.train("ebflow_toy", f"model.loss={n}")) for n in losses}


def ebflow_steps(runs: Runs) -> Json:
    """Milliseconds for an update of two dense layers on 100 rows."""
    result: Json = {}
    for size in (128, 512, 2048):
        x = np.random.default_rng(0).normal(size=(100, size))
        for loss in ("likelihood", "sliced", "denoising", "finite_difference"):
            model = flows.models.ebflow((size,), loss=loss, rngs=nnx.Rngs(0))
            trainer = Trainer(model, model.make_dataset(x), None, adamw(6), Settings(6, 100))
            trainer.start(model)
            ends = []
            for _ in trainer.run(6):
                trainer.settle()
                ends.append(time.perf_counter())
            result.setdefault(str(size), {})[loss] = 1e3 * np.median(np.diff(ends))
    return result


def dependent(runs: Runs) -> Json:
    """The score of held-out families, by the correlation assumed in training."""
    return {
        str(c): report("likelihood", runs.train("dependent_families", f"data.correlation={c}"))
        for c in (0.0, 0.8)
    }


def fair_gaussians(runs: Runs) -> Json:
    return report("fairness", runs.train("fair_gaussians"))


def fair_adult(runs: Runs) -> Json:
    if runs.adult is None:
        return {"skipped": "Give --adult TRAIN TEST."}
    run, test = runs.train("fair_adult", f"data.source={runs.adult[0]}"), f"--data={runs.adult[1]}"
    levels = ("0", "0.25", "0.5", "0.75", "1")
    return {level: report("fairness", run, test, f"--fairness={level}") for level in levels}


CASES: dict[str, Callable[[Runs], Json]] = {
    "many_well": many_well,
    "smooth": smooth,
    "rigid": rigid,
    "tetrahedron": tetrahedron,
    "double_well": functools.partial(cluster, preset="double_well", count=10_000),
    "lennard_jones_13": functools.partial(cluster, preset="lennard_jones_13", count=5000),
    "liquid_pair": functools.partial(liquid, preset="liquid_pair", count=20_000),
    "liquid_ternary": functools.partial(liquid, preset="liquid_ternary", count=2000),
    "diffusion": diffusion,
    "ebflow": ebflow,
    "ebflow_steps": ebflow_steps,
    "dependent": dependent,
    "fair_gaussians": fair_gaussians,
    "fair_adult": fair_adult,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs go")
    parser.add_argument("names", nargs="*", help=f"by default all of {', '.join(CASES)}")
    parser.add_argument("--adult", nargs=2, metavar=("TRAIN", "TEST"), help="the Adult tables")
    flags = parser.parse_args()
    flows.setup()
    for name in flags.names or CASES:
        began, result = time.perf_counter(), CASES[name](Runs(flags.folder, flags.adult))
        seconds = round(time.perf_counter() - began)
        print(json.dumps({name: result, "seconds": seconds}, default=float), flush=True)


if __name__ == "__main__":
    main()

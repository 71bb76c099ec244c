"""What one effective sample of a cold glass costs: python -m benchmarks.glass FOLDER.

It counts CPU seconds, so pin the process to one core. The flow's training is given apart. The
chains start from equilibrated configurations, which swap Monte Carlo makes and no method pays for.
A sample is effective for the mean energy: their number is its variance over the squared standard
error, which comes from independent chains.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Key

import flows
from benchmarks.samples import print_table
from flows.aliases import Json
from flows.targets.particles import Particles

CHAINS, TEMPERATURES = 64, 4
States = Float[Array, "chains particles dimensions"]
Energies = Float[np.ndarray, "blocks chains"]
Advance = Callable[[Key[Array, ""], States], tuple[States, np.ndarray]]


@functools.partial(jax.jit, static_argnums=(0, 4, 5))
def swept(
    particles: Particles, key: Key[Array, ""], x: States, kt: Array, sweeps: int, swaps: bool
) -> tuple[States, Float[Array, " chains"]]:
    """Each chain after so many sweeps at its own temperature, and its energy."""
    sweep = jax.vmap(functools.partial(particles.sweep, large=swaps))
    keys = jax.random.split(key, (sweeps, len(x)))
    x = jax.lax.scan(lambda x, keys: (sweep(keys, x, kt), None), x, keys)[0]
    return x, jax.vmap(particles.energy)(x)


def monte_carlo(particles: Particles, kt: Array, sweeps: int, swaps: bool) -> Advance:
    def advance(key: Key[Array, ""], x: States) -> tuple[States, np.ndarray]:
        x, energies = swept(particles, key, x, kt, sweeps, swaps)
        return x, np.asarray(energies)

    return advance


def tempering(particles: Particles, ladder: np.ndarray, sweeps: int) -> Advance:
    """Parallel tempering without swaps of particles. The coldest chains come first."""
    plain = monte_carlo(particles, jnp.repeat(ladder, CHAINS // len(ladder)), sweeps, swaps=False)
    rng = np.random.default_rng(0)

    def advance(key: Key[Array, ""], x: States) -> tuple[States, np.ndarray]:
        x, energies = plain(key, x)
        order = np.arange(CHAINS).reshape(len(ladder), -1)
        for cold in [*range(0, len(ladder) - 1, 2), *range(1, len(ladder) - 1, 2)]:
            pair = order[cold : cold + 2]
            log_ratio = np.diff(1 / ladder[cold : cold + 2]) * np.diff(energies[pair], axis=0)[0]
            is_accepted = log_ratio > -rng.exponential(size=pair.shape[1])
            order[cold : cold + 2] = np.where(is_accepted, pair[::-1], pair)
        return x[order.ravel()], energies[order[0]]

    return advance


class Timed(NamedTuple):
    states: States
    records: np.ndarray
    seconds: float


def run_for(seconds: float, advance: Advance, x: States, seed: int) -> Timed:
    """Runs as many blocks as fill these CPU seconds."""
    key, records = jax.random.key(seed), list[np.ndarray]()
    advance(key, x)  # This call compiles.
    began = time.process_time()
    while (spent := time.process_time() - began) < seconds:
        x, record = advance(jax.random.fold_in(key, len(records)), x)
        records.append(record)
    return Timed(x, np.array(records), spent)


def summary(energies: Energies, log_weights: Energies | float = 0.0) -> Json:
    """The mean energy with its error, and how many independent samples would be as precise."""
    log_weights = np.broadcast_to(log_weights, energies.shape).astype(np.float64)
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    mean, chains = (weights * energies).sum(), energies.shape[1]
    of_chains = (weights * (energies - mean)).sum(0)
    error = np.sqrt((of_chains**2).sum() * chains / (chains - 1))
    variance = (weights * (energies - mean) ** 2).sum()
    found = {"energy": mean, "error": error, "variance": variance, "chains": chains}
    return found | {"blocks": len(energies), "kish": 1 / (weights**2).sum()}


def with_flow(flags: argparse.Namespace, hot_states: States) -> Json:
    """Trains on hot configurations, and then cools those of plain Monte Carlo at that heat."""
    target = flows.targets.ternary_liquid(temperature=flags.cold, hot_temperature=flags.hot)
    particles, kt, began = target.particles, jnp.full(CHAINS, flags.hot), time.process_time()
    plain = monte_carlo(particles, kt, flags.thinning, swaps=False)

    def collect(key: Key[Array, ""], x: States) -> tuple[States, np.ndarray]:
        x = plain(key, x)[0]
        return x, np.asarray(x)

    x, seen, _ = run_for(flags.seconds / 10, collect, hot_states, seed=5)
    model = flows.models.liquid(target.shape, target=target, tolerance=1e-4, rngs=nnx.Rngs(0))
    optimizer = flows.adamw(flags.steps, learning_rate=flags.rate)
    data = seen.reshape(-1, *target.shape)
    flows.fit(model, data, steps=flags.steps, batch_size=8, optimizer=optimizer, average=0.9)
    training, energy = time.process_time() - began, jax.jit(jax.vmap(particles.energy))

    def advance(key: Key[Array, ""], x: States) -> tuple[States, np.ndarray]:
        x, hot = plain(key, x)
        y, log_proposal = model.transport(x)
        cold = np.asarray(energy(y))
        return x, np.stack([cold, -cold / flags.cold - np.asarray(log_proposal), hot])

    _, records, seconds = run_for(flags.seconds, advance, x, seed=6)
    cold, log_weights, hot = records.swapaxes(0, 1)
    unmoved = summary(hot, (1 / flags.hot - 1 / flags.cold) * hot)["kish"]
    costs = {"seconds": seconds, "training": training, "kish_without_flow": unmoved}
    return summary(cold, log_weights) | costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps each method's result")
    parser.add_argument("--cold", type=float, default=0.32)
    parser.add_argument("--hot", type=float, default=0.5, help="of the flow and of tempering")
    parser.add_argument("--seconds", type=float, default=60, help="for each method")
    parser.add_argument(
        "--thinning", type=int, default=100, help="sweeps between the flow's inputs"
    )
    parser.add_argument("--steps", type=int, default=200, help="of the flow's training")
    parser.add_argument("--rate", type=float, default=1e-3, help="of the flow's training")
    flags = parser.parse_args()
    folder = flags.folder / f"cold={flags.cold}-hot={flags.hot}-seconds={flags.seconds}"
    folder.mkdir(parents=True, exist_ok=True)
    particles = flows.targets.ternary_liquid().particles
    ladder = np.geomspace(flags.cold, flags.hot, TEMPERATURES)
    cold = jnp.full(CHAINS, flags.cold)

    def start_at(name: str, kt: Array, share: float) -> States:
        if not (path := folder / f"{name}.npy").exists():
            x = particles.monte_carlo(jax.random.key(0), CHAINS, 1.0, 1000)
            swapping = monte_carlo(particles, kt, 50, swaps=True)
            np.save(path, run_for(share * flags.seconds, swapping, x, seed=1)[0])
        return jnp.asarray(np.load(path))

    def measured(advance: Advance, x: States) -> Json:
        _, energies, seconds = run_for(flags.seconds, advance, x, seed=2)
        return summary(energies) | {"seconds": seconds}

    def at_cold(swaps: bool) -> Json:
        return measured(monte_carlo(particles, cold, 20, swaps), start_at("cold", cold, 0.4))

    def tempered() -> Json:
        x = start_at("ladder", jnp.repeat(ladder, CHAINS // TEMPERATURES), 0.4)
        return measured(tempering(particles, ladder, 20), x)

    flow = f"The flow, after {flags.steps} steps at {flags.rate}, every {flags.thinning} sweeps"
    methods = {
        "Swap Monte Carlo": lambda: at_cold(swaps=True),
        "Plain Monte Carlo": lambda: at_cold(swaps=False),
        "Parallel tempering": tempered,
        flow: lambda: with_flow(flags, start_at("hot", jnp.full(CHAINS, flags.hot), 0.1)),
    }
    results = {}
    for name, method in methods.items():
        if not (path := folder / f"{name}.json").exists():
            path.write_text(json.dumps(method(), default=float))
        results[name] = json.loads(path.read_text())
    # Collapsed weights would understate the variance, so the most precise method's serves all.
    variance, rows = results["Swap Monte Carlo"]["variance"], []
    for name, found in results.items():
        # One dominant weight would give a tiny error, so the weights' own count is a limit too.
        effective = min(variance / found["error"] ** 2, found["kish"])
        cells = {"Method": name, "Mean energy": f"{found['energy']:.2f} ± {found['error']:.2f}"}
        cells["Effective samples"] = f"{effective:,.0f}"
        cells["For each chain"] = f"{effective / found['chains']:.1f}"
        rows.append(cells | {"CPU seconds for one": f"{found['seconds'] / effective:.3f}"})
    print_table(rows)
    print(json.dumps(results[flow]))


if __name__ == "__main__":
    main()

"""Presets that learn from a target's energy. docs/results.md has their costs and scores."""

from .shared import Config, merged


def _on_target(model: Config, target: Config, *, steps: int, learning_rate: float) -> Config:
    return {
        "steps": steps,
        "batch_size": 256,
        "log_every": 100,
        "eval_every": steps,
        "sample_every": steps,
        "checkpoint_every": steps,
        "model": model,
        "target": target,
        "optimizer": {"learning_rate": learning_rate},
    }


def boltzmann_many_well() -> Config:
    """A spline flow, trained by reverse KL on one pair of the many-well energy. It needs no data.

    Cost and score: docs/results.md.

        flows-train --config=boltzmann_many_well --workdir=run
        flows-eval reweight --workdir=run
    """
    model = {"name": "nsf", "layers": 2, "hidden": (32, 32), "wiring": "coupling"}
    model |= {"bins": 16, "spline_bound": 4.0}
    config = _on_target(model, {"name": "many_well", "pairs": 1}, steps=1500, learning_rate=5e-3)
    objective = {"name": "reverse_kl", "cooling": 0.3}
    # The wells' shares are learnt from rare samples on the barrier, whose gradients are large.
    return merged(config, objective=objective, batch_size=1024, optimizer={"clip_norm": None})


def fab_mixture() -> Config:
    """FAB alone, on nine normals. It needs no data.

    `flows.fit_sampler` also finds a target's scale.

        flows-train --config=fab_mixture --workdir=run
        flows-eval reweight --workdir=run
    """
    model = {"name": "nsf", "layers": 2, "hidden": (32, 32), "wiring": "coupling"}
    model |= {"bins": 12, "spline_bound": 8.0}
    config = _on_target(model, {"name": "mixture"}, steps=1500, learning_rate=5e-3)
    return merged(config, objective={"name": "fab", "buffer_size": 2048})


def dgfs_mixture() -> Config:
    """A diffusion sampler for the mixture of nine normals. It needs no data.

    See docs/results.md.

        flows-train --config=dgfs_mixture --workdir=run
        flows-eval reweight --workdir=run
    """
    model = {"name": "dgfs", "variance": 16.0, "exploration": 0.3}
    config = _on_target(model, {"name": "mixture"}, steps=3000, learning_rate=6e-3)
    return merged(config, batch_size=128)


def smooth_circle() -> Config:
    """A smooth flow on the circle, trained by likelihood and force matching.

    The target is a von Mises density. Cost and score: docs/results.md.

        flows-train --config=smooth_circle --workdir=run
        flows-eval reweight --workdir=run
    """
    model = {"name": "smooth", "periodic": True, "layers": 1}
    config = _on_target(model, {"name": "circle"}, steps=1500, learning_rate=0.03)
    weights = {"weight": 0.0, "likelihood_weight": 1.0, "force_weight": 0.01}
    objective = {"name": "reverse_kl", **weights}
    return merged(config, data={"source": "target:20000"}, objective=objective)


def rigid_rotation() -> Config:
    """A rigid-body flow, trained by reverse KL on one rotation. It needs no data.

    See docs/results.md.

        flows-train --config=rigid_rotation --workdir=run
        flows-eval reweight --workdir=run
    """
    model = {"name": "rigid", "blocks": 2, "width": 16}
    return _on_target(model, {"name": "rotation"}, steps=500, learning_rate=0.01)


def liquid_pair() -> Config:
    """Cools two Lennard-Jones particles from T = 1 to 0.3. Monte Carlo makes the hot data.

    Cost and score: docs/results.md.

        flows-train --config=liquid_pair --workdir=run
        flows-eval reweight --workdir=run
    """
    model = {"name": "liquid", "bumps": 16}
    config = _on_target(model, {"name": "lennard_jones"}, steps=400, learning_rate=0.03)
    return merged(config, data={"source": "target:20000"})


def liquid_ternary() -> Config:
    """Cools a glass former of 43 particles from T = 1 to 0.8. Monte Carlo makes the hot data.

    Cost and score: docs/results.md.

        flows-train --config=liquid_ternary --workdir=run
        flows-eval reweight --workdir=run --num=2000
    """
    model = {"name": "liquid"}
    config = _on_target(model, {"name": "ternary_liquid"}, steps=300, learning_rate=3e-4)
    return merged(config, batch_size=16, data={"source": "target:2000"})


def _from_samples(config: Config, source: str | None) -> Config:
    every = {"eval_every": 1000, "checkpoint_every": 1000, "sample_every": 0}
    return merged(config, data={"source": source}, optimizer={"name": "muon"}, **every)


def alanine() -> Config:
    """A Boltzmann generator of alanine dipeptide: a smooth flow on internal coordinates.

    Data: a trajectory. For another molecule, set target.pdb. Cost and score:
    docs/results-physics.md.

        flows-simulate --pdb=alanine_dipeptide --out=reference
        flows-train --config=alanine --config.data.source=reference --workdir=run
        flows-eval molecule --workdir=run --out=ramachandran.png
    """
    model, target = {"name": "smooth_molecule"}, {"name": "molecule"}
    config = _on_target(model, target, steps=3000, learning_rate=4e-3)
    return merged(_from_samples(config, None), batch_size=128)


def alanine_tarflow() -> Config:
    """TarFlow on the Cartesian coordinates of alanine dipeptide. It needs long training.

    Data: as for `alanine`. Cost and score: docs/results-physics.md.

        flows-train --config=alanine_tarflow --config.data.source=reference --workdir=run
    """
    model, target = {"name": "tarflow_molecule"}, {"name": "molecule"}
    config = _on_target(model, target, steps=6000, learning_rate=4e-3)
    return merged(_from_samples(config, None), batch_size=64)


def double_well() -> Config:
    """A flow with the symmetries of four particles in double wells. Monte Carlo makes the data.

    Cost and score: docs/results-physics.md.

        flows-train --config=double_well --workdir=run
        flows-eval reweight --workdir=run --no_check
    """
    target = {"name": "double_well_cluster"}
    config = _on_target({"name": "cluster"}, target, steps=6000, learning_rate=5e-3)
    return merged(_from_samples(config, "target:20000"), objective={"name": "flow_matching"})


def lennard_jones_13() -> Config:
    """The same flow for the Lennard-Jones cluster of 13 particles. Monte Carlo makes the data.

    Cost and score: docs/results-physics.md.

        flows-train --config=lennard_jones_13 --workdir=run
        flows-eval reweight --workdir=run --no_check
    """
    target = {"name": "lennard_jones_cluster", "depth": 2.0}
    larger = {"model": {"width": 64, "channels": 16}, "optimizer": {"average": 0.999}}
    return merged(double_well(), target=target, steps=30_000, batch_size=64, **larger)


def rigid_tetrahedron() -> Config:
    """A rigid-body flow for a tetrahedral molecule in a field, trained on its exact samples.

    Cost and score: docs/results-physics.md.

        flows-train --config=rigid_tetrahedron --workdir=run
        flows-eval reweight --workdir=run
    """
    model = {"name": "rigid", "blocks": 1, "width": 8, "twists": 9}
    config = _on_target(model, {"name": "tetrahedron"}, steps=2000, learning_rate=1e-2)
    return merged(_from_samples(config, "target:100000"), objective={"name": "maximum_likelihood"})

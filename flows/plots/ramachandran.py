"""The picture of a molecule's backbone torsions and energies."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BINS, HIGHEST_FREE_ENERGY, MAX_RESIDUES = 60, 7.0, 8


def plot_ramachandran(result: Any) -> "Figure":
    """The free energy over φ and ψ, and the energies, from `flows.evaluation.molecule`.

    It shows the samples, the reweighted samples where their weights are reliable, and the
    reference. Each of the first eight residues gets a row.

    >>> rng = np.random.default_rng(0)
    >>> arrays = {"torsions": rng.normal(size=(99, 1, 2)), "energies": rng.normal(size=99)}
    >>> arrays |= {"log_weights": np.zeros(99), "residues": ["ALA2"]}
    >>> flows.plots.plot_ramachandran(flows.evaluation.Result({}, arrays)).savefig("phi-psi.png")
    """
    from matplotlib.figure import Figure

    arrays = result.per_example
    sets: dict[str, tuple[str, np.ndarray | None]] = {"Samples": ("", None)}
    if "no_estimates" not in result:
        sets["Reweighted"] = "", np.exp(arrays["log_weights"] - arrays["log_weights"].max())
    if "reference_energies" in arrays:
        sets["Reference"] = "reference_", None
    residues = list(arrays["residues"][:MAX_RESIDUES])
    figure = Figure((3.1 * len(sets) + 1, 3 * len(residues) + 2.2), layout="constrained")
    grid = figure.add_gridspec(
        len(residues) + 1, len(sets), height_ratios=[3] * len(residues) + [2]
    )
    for row, residue in enumerate(residues):
        panels = [figure.add_subplot(grid[row, column]) for column in range(len(sets))]
        for axes, (name, (prefix, weights)) in zip(panels, sets.items(), strict=True):
            image = _free_energy(axes, arrays[f"{prefix}torsions"][:, row], weights)
            axes.set_title(f"{name}: {residue}", parse_math=False)
        figure.colorbar(image, ax=panels, label="free energy, kT", shrink=0.8)

    axes = figure.add_subplot(grid[-1, :], xlabel="energy, kJ/mol", ylabel="share", yticks=[])
    known = np.concatenate([arrays[f"{prefix}energies"] for prefix, _ in sets.values()])
    # A few clashes have energies that would squeeze all the others into one bin.
    low, quartile = np.quantile(known, [0, 0.25], method="lower")
    edges = np.linspace(low, low + 4 * (quartile - low) + 1e-6, BINS + 1)
    for name, (prefix, weights) in sets.items():
        energies = arrays[f"{prefix}energies"]
        weights = np.ones(len(energies)) if weights is None else weights
        shares = np.histogram(energies, edges, weights=weights / weights.sum())[0]
        axes.stairs(shares, edges, label=name)
    axes.legend(fontsize="small")
    return figure


def _free_energy(
    axes: "Axes", torsions: Float[np.ndarray, "n 2"], weights: Float[np.ndarray, " n"] | None
) -> Any:
    edges, ticks = np.linspace(-180, 180, BINS + 1), [-180, -90, 0, 90, 180]
    phi, psi = np.degrees(torsions).T
    mass = np.histogram2d(phi, psi, bins=[edges, edges], weights=weights)[0]
    free = -np.ma.log(mass.T / mass.max())
    axes.set(xlabel="φ, degrees", ylabel="ψ, degrees", xticks=ticks, yticks=ticks, aspect=1)
    return axes.pcolormesh(edges, edges, free, vmin=0, vmax=HIGHEST_FREE_ENERGY, rasterized=True)

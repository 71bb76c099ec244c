"""The command `flows-eval molecule`."""

import numpy as np

from flows import evaluation, molecules, plots
from flows.aliases import Json
from flows.backend import hosts
from flows.errors import InputError
from flows.molecules.target import check_molecule
from flows.molecules.trajectories import SUFFIXES

from .loaded_run import Flags, LoadedRun
from .writers import PICTURES, check_output, write


def molecule(run: LoadedRun, flags: Flags, options: Flags) -> Json:
    outputs = [check_output(out, [*PICTURES, ".npz"]) for out in flags["out"] or ()]
    check_molecule(run.model.target)
    if flags["data"] and flags["no_reference"]:
        raise InputError("--data names a reference, so leave out --no_reference.")
    source = None if flags["no_reference"] else flags["data"] or run.data.get("source")
    if source is not None:
        dataset = run.open_data(source, None)[0]
        options["data"] = dataset.take(np.arange(len(dataset)))["x"]
    result = evaluation.molecule(run.model, **options)
    for path in outputs:
        is_picture = path.suffix.lower() in PICTURES
        write(path, plots.plot_ramachandran(result) if is_picture else result.per_example)
    return result | {"data": {"source": source}, "out": list(map(str, outputs))}


def sample_frames(run: LoadedRun, flags: Flags, options: Flags) -> Json:
    """`flows-eval sample` into a trajectory file."""
    out, target = check_output(options.pop("out"), SUFFIXES), check_molecule(run.model.target)
    result = evaluation.sample(run.model, **run.with_own_sampler(options))
    if hosts.is_first():
        molecules.write_trajectory(out, result.per_example["samples"], target)
    return result | {"out": str(out)}

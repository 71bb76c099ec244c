"""The command `flows-eval`."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any

from flows_commands import common

BUILT_IN = (
    *("likelihood", "sample", "quality", "classify", "caption", "reweight", "fairness"),
    *("outliers", "inpaint", "interpolate", "compare", "impute", "statistics", "forecast"),
    "molecule",
)
SPLITS = ("train", "validation", "test")
# These arguments of the library have flags of other names.
_FLAG_NAMES = {"cond": "conditions", "source": "data"}
RULES = ("linear", "gaussian", "scale")


def make_parser(own_task: str | None = None) -> argparse.ArgumentParser:
    """The parser. The built-in tasks' flags are spelled out here, so that --help needs no JAX."""
    purpose = "Evaluates a run or a saved model. Prints one JSON object."
    epilog = "For a task of your own: flows-eval NAME --import=FILE --workdir=DIR"
    parser = argparse.ArgumentParser(prog="flows-eval", description=purpose, epilog=epilog)
    tasks = parser.add_subparsers(dest="task", required=True)

    def task(name: str, purpose: str) -> argparse.ArgumentParser:
        flags = tasks.add_parser(
            name, help=purpose, description=purpose, allow_abbrev=False, conflict_handler="resolve"
        )
        common.add_model_flags(flags)
        if name in BUILT_IN:
            flags.add_argument("--seed", type=int, default=0)
            flags.add_argument("--batch_size", type=int, default=256, help="changes no result")
        flags.add_argument("--fsdp", type=int, default=1, help="devices that share the weights")
        common.add_common_flags(flags)
        flags.set_defaults(own_parser=flags)
        return flags

    likelihood = task("likelihood", "score data: log-likelihood and bits/dim")
    sample = task("sample", "draw samples into a file")
    quality = task("quality", "compare samples with real images or rows")
    classify = task("classify", "classify images by their likelihood under each class")
    caption = task("caption", "write a caption for each image")
    reweight = task("reweight", "weigh samples to a target: log Z and averages, with errors")
    fairness = task("fairness", "a fair encoder's accuracy, bound and trained adversary")
    outliers = task("outliers", "rank examples by how unlike the training data they are")
    inpaint = task("inpaint", "fill masked pixels")
    impute = task("impute", "fill the empty cells of a table")
    interpolate = task("interpolate", "move between examples in the latent space")
    forecast = task("forecast", "continue sequences: samples, quantiles, CRPS and a chart")
    molecule = task("molecule", "a Boltzmann generator's weights, free energies and distances")
    purpose = "show runs side by side, with means over seeds, kept results and costs"
    compare = tasks.add_parser("compare", help=purpose, description=purpose, allow_abbrev=False)
    purpose = "store the statistics of real images, as a --reference for quality"
    statistics = tasks.add_parser(
        "statistics", help=purpose, description=purpose, allow_abbrev=False
    )
    own = [task(own_task, "a task of your own")] if own_task else []
    for flags in (
        likelihood,
        quality,
        classify,
        caption,
        fairness,
        outliers,
        inpaint,
        impute,
        interpolate,
        forecast,
        *own,
    ):
        own_data = {quality: "training images, or held-out rows", impute: "whole table"}
        default = f"by default the run's {own_data.get(flags, 'test split')}"
        flags.add_argument("--data", metavar="SOURCE", help=default)
        flags.add_argument("--split", choices=SPLITS, help="of the run")
        which = "N evenly spaced" if flags in (quality, forecast) else "the first N"
        if flags is not interpolate:
            flags.add_argument("--limit", type=int, metavar="N", help=f"only {which} examples")
        flags.epilog = "Any key of config.data may be set too, such as --size=64 or --decimal=,"
    for flags in (likelihood, classify, caption, fairness):
        flags.add_argument("--per_example", metavar="OUT.csv", help="one row per example")
    for flags in (likelihood, sample, quality):
        flags.add_argument("--unconditional", action="store_true", help="use the null class")

    draws = "noise draws for each example; more tighten a discrete bound"
    likelihood.add_argument("--importance_samples", type=int, default=1, metavar="K", help=draws)
    cost = "one pass for each class, or one gradient in all"
    classify.add_argument("--method", choices=["bayes", "gradient"], default="bayes", help=cost)

    reweight.add_argument("--num", type=int, default=10_000, metavar="N", help="samples to draw")
    reweight.add_argument("--target", help="by default the run's; a name, or JSON with options")
    reweight.add_argument("--out", metavar="FILE.npz", help="the samples and their log-weights")
    skip = "skip the annealed run that looks for missed modes"
    reweight.add_argument("--no_check", dest="check", action="store_false", help=skip)
    fairness.add_argument("--fairness", type=float, help="another one, for a categorical encoder")

    sample.add_argument(
        "--num",
        type=int,
        metavar="N",
        help="100, or one per row of --conditions; for inputs, 16 each",
    )
    sample.add_argument(
        "--conditions",
        metavar="FILE",
        help="a table of the given columns, or a folder or array of inputs",
    )
    complete = "draw a table's rows without empty cells"
    sample.add_argument("--no_gaps", dest="gaps", action="store_false", help=complete)
    sample.add_argument(
        "--data",
        metavar="SOURCE",
        help="pairs, by default the run's test split; or the table that a .png compares with",
    )
    sample.add_argument("--split", choices=SPLITS, help="of the run's pairs")
    sample.add_argument("--limit", type=int, metavar="N", help="only N evenly spaced inputs")
    kinds = "a .png, .npz, .csv, .tsv, .xlsx or .parquet, a folder for one PNG a sample, or a"
    kinds += " molecule's .dcd, .xtc, .trr, .nc or .pdb"
    sample.add_argument("--out", required=True, help=kinds)
    turns = "a class's number or name; several take turns, and by default all do"
    sample.add_argument("--label", action="append", help=turns)
    sample.add_argument("--titles", action="store_true", help="enlarge a .png and name its columns")
    sample.add_argument("--prompt", action="append", help="a caption; several take turns")

    _add_quality_flags(quality, statistics)
    _add_forecast_flags(forecast)
    _add_molecule_flags(molecule)

    outliers.add_argument("--other", metavar="SOURCE", help="known outliers, for the AUROC")
    scores = ["likelihood", "typicality", "complexity", "surprise"]
    outliers.add_argument("--score", choices=scores, help="by default one that suits the model")
    masks = "center, top, bottom, left, right, random, or a file that is white where to fill"
    inpaint.add_argument("--mask", default="center", help=masks)
    inpaint.add_argument("--num", type=int, default=1000, metavar="N", help="samples to learn from")
    inpaint.add_argument("--temperature", type=float, help="of those samples")
    copies = "completed copies, each with drawn values; by default one, with best guesses"
    impute.add_argument("--draws", type=int, default=0, metavar="N", help=copies)
    impute.add_argument("--out", required=True, help="a .csv, .tsv, .xlsx or .parquet")
    for flags in (outliers, inpaint):
        flags.add_argument(
            "--reference", metavar="SOURCE", help="by default the run's training split"
        )
    indices = "indices of examples, two by two, such as 0,5,2,3"
    interpolate.add_argument("--pairs", type=_list(int), action="extend", help=indices)
    interpolate.add_argument("--frames", type=int, default=9, help="points, both ends included")
    interpolate.add_argument("--path", choices=["spherical", "linear"], default="spherical")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="the runs' folders")
    compare.add_argument(
        "--metric",
        type=_list(str),
        action="extend",
        help="names in metrics.jsonl, or of kept results such as likelihood.bits_per_dim",
    )
    table = "a table such as .csv"
    others = {inpaint: f".npz or {table}", interpolate: ".npz"}
    others[compare] = f".pdf or .svg, a .tex table of the groups, or {table} of the runs"
    for flags in (quality, compare, outliers, inpaint, interpolate):
        kinds = f"a .png picture or {others.get(flags, table)}; may be repeated"
        flags.add_argument("--out", action="append", metavar="FILE", help=kinds)

    for flags in (sample, quality):
        option = flags.add_argument_group("sampler", common.OWN_SAMPLER).add_argument
        number: dict[str, Any] = {"type": float}
        switch = common.SWITCH
        lists = "; a list is swept" if flags is quality else ""
        if lists:
            number = {"type": _list(float), "action": "extend"}
            switch = switch | {"type": _list(common.boolean), "action": "extend", "const": [True]}
        option("--temperature", **number, help=f"scales the base's samples; 1 is none{lists}")
        option("--guidance", **number, help=f"the guidance weight; 0 is none{lists}")
        option("--guidance_rule", choices=RULES, help="how guidance extrapolates")
        option("--anneal", **common.SWITCH, help="let guidance grow along the tokens")
        option("--attention_temperature", type=float, help="for guidance without labels")
        option("--solver", type=_solvers, help="sequential, jacobi, gs_jacobi, or a,b,c by block")
        option("--steps", type=int, help="of a continuous flow's solver, or iTARFlow's denoising")
        option("--denoise", **switch, help=f"remove the model's Gaussian noise{lists}")
    if own_task:
        from .tasks import add_own_flags

        add_own_flags(own[0], own_task)
    return parser


def _add_quality_flags(
    quality: argparse.ArgumentParser, statistics: argparse.ArgumentParser
) -> None:
    # This replaces the required flag, because stored samples need no model.
    quality.add_argument("--workdir", metavar="DIR", help=common.MODEL_SOURCES)
    stored = "a folder or .npz of images to score, in place of --workdir"
    quality.add_argument("--samples", metavar="SOURCE", help=stored)
    real = "an .npz of statistics, or real images; by default the run's training data"
    quality.add_argument("--reference", metavar="SOURCE", help=real)
    count = "samples; by default 50,000 for inception, else 10,000, or all of --samples"
    quality.add_argument("--num", type=int, metavar="N", help=count)
    spaces = ["dinov2", "inception", "classifier"]
    default = "by default those of the stored statistics, else dinov2"
    quality.add_argument("--features", choices=spaces, help=default)

    statistics.add_argument("--reference", metavar="SOURCE", required=True, help="the real images")
    statistics.add_argument("--out", metavar="FILE.npz", required=True)
    statistics.add_argument("--split", choices=SPLITS, help="of the source; by default train")
    statistics.add_argument("--limit", type=int, metavar="N", help="only N evenly spaced images")
    statistics.add_argument(
        "--features", choices=spaces[:2], default="inception", help="by default inception"
    )
    statistics.epilog = "Any key of config.data may be set too, such as --size=256 --filter=adm"
    for flags in (quality, statistics):
        flags.add_argument("--feature_weights", help="DINOv2's name or folder, or Inception's file")
        flags.add_argument(
            "--feature_resolution", type=int, help="of DINOv2's input; by default 224"
        )
    common.add_common_flags(statistics)
    statistics.set_defaults(own_parser=statistics)


def _add_forecast_flags(forecast: argparse.ArgumentParser) -> None:
    add = forecast.add_argument
    ahead = "steps ahead; by default an eighth of the window, or half for video"
    add("--horizon", type=int, metavar="N", help=ahead)
    add("--past", type=int, metavar="N", help="steps given; by default the rest of the window")
    add("--future", action="store_true", help="go beyond the end of the data, and score nothing")
    add("--num", type=int, metavar="N", help="draws for each window: 100, or 16 for video")
    add("--quantiles", type=_list(float), help="levels, such as 0.1,0.5,0.9")
    kinds = "a .png chart, an .npz of samples, or a table of quantiles; may be repeated"
    add("--out", action="append", metavar="FILE", help=kinds)
    add("--temperature", type=float, help="scales the base's samples; 1 is none")
    add("--guidance", type=float, help="the guidance weight; 0 is none")
    add("--denoise", **common.SWITCH, help="remove the model's Gaussian noise")


def _add_molecule_flags(molecule: argparse.ArgumentParser) -> None:
    add = molecule.add_argument
    add("--num", type=int, default=20_000, metavar="N", help="samples to draw")
    add("--data", metavar="SOURCE", help="the reference trajectory; by default the run's, whole")
    add("--no_reference", action="store_true", help="compare with no trajectory")
    kinds = "a Ramachandran plot as .png, .pdf or .svg, or an .npz of samples; may be repeated"
    add("--out", action="append", metavar="FILE", help=kinds)


def _list(read: Callable[[str], object]) -> Callable[[str], list[object]]:
    def comma_separated(text: str) -> list[object]:
        return [read(part.strip()) for part in text.split(",")]

    return comma_separated


def _solvers(text: str) -> str | list[str]:
    return text.split(",") if "," in text else text


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    own_task = words[0] if words and words[0] not in BUILT_IN and words[0][:1] != "-" else None
    # The flags of a user's task are known only after --import, so the common ones are read first.
    early = argparse.ArgumentParser(prog="flows-eval", add_help=False, allow_abbrev=False)
    common.add_common_flags(early)
    start_flags = (early if own_task else make_parser()).parse_known_args(words)[0]

    def work() -> None:
        from flows.backend import hosts

        from . import quality, uses
        from .keeping import Keeper
        from .tasks import open_run, run_task
        from .writers import protect_inputs

        if words[0] == "compare":
            return print(common.to_json(uses.compare(vars(make_parser().parse_args(words)))))
        common.start(start_flags)
        flags, data_flags = make_parser(own_task).parse_known_args(words)
        common.warn_of_repeats(words, flags.own_parser)
        keeper = None
        if words[0] == "statistics":
            result = quality.statistics(vars(flags), data_flags)
        elif words[0] == "quality" and (flags.samples is not None or flags.workdir is None):
            result = quality.of_samples(vars(flags), data_flags)
        else:
            run = open_run(vars(flags), data_flags)
            if not own_task:
                run.check_task(words[0])
                protect_inputs(vars(flags), [run.data])
            keeper = Keeper(run)
            result = run_task(words[0], run, vars(flags))
        if hosts.is_first():
            print(common.to_json(result), flush=True)
            if keeper is not None:
                keeper.keep(vars(flags), result)

    def flag_of(name: str) -> str | None:
        from flows.data import splits

        if name == "gaps":
            return "--no_gaps"
        known = common.flags_among([*vars(start_flags), *splits.option_types()])
        return known(_FLAG_NAMES.get(name, name.removeprefix("data.")))

    return common.run(work, flag_of)

"""The command `flows-simulate`."""

import argparse
from collections.abc import Sequence

from flows_commands import common

_OF_MOLECULE = ("pdb", "force_field", "temperature")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="flows-simulate",
        description="Simulates a molecule by replica exchange, into a folder that is then a "
        "data.source. The same command run again continues. Prints one JSON object.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--pdb", required=True, metavar="FILE", help="with all hydrogens; or alanine_dipeptide")
    add("--out", required=True, metavar="DIR", help="a new folder, or one to resume")
    files = "OpenMM's XML files or your own; by default amber99sbildn.xml,amber99_obc.xml"
    add("--force_field", type=_names, metavar="A,B", help=files)
    add("--temperature", type=float, metavar="KELVIN", help="of the trajectory; by default 300")
    add("--nanoseconds", type=float, help="the trajectory's length; by default 5")
    add("--hottest", type=float, metavar="KELVIN", help="the highest temperature; by default 800")
    add("--replicas", type=int, metavar="N", help="by default they follow the molecule's size")
    add("--equilibration", type=float, help="nanoseconds that are discarded; by default 0.1")
    add("--seed", type=int, help="by default 0")
    add("--platform", help="OpenMM's; by default Reference, which suits small molecules")
    return parser


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    flags = vars(parser.parse_args(argv))

    def work() -> None:
        from flows import molecules, targets

        common.warn_of_repeats(argv, parser)
        given = {name: value for name, value in flags.items() if value is not None}
        target = targets.molecule(**{key: given.pop(key) for key in _OF_MOLECULE if key in given})
        print(common.to_json(molecules.simulate(target, **given)))

    return common.run(work, common.flags_among(flags))


if __name__ == "__main__":
    raise SystemExit(main())

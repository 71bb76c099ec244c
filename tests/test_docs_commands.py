"""The manual's shell commands, taken from its pages.

Every command is checked as it is written. Those that `NOT_RUN` does not list are then run in this
process, for a few steps of a tiny model on made-up data. `pytest -s` prints which were which.
"""

import argparse
import configparser
import glob
import importlib
import io
import json
import pickle
import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import flows
from eval.loaded_run import data_changes
from flows.molecules.structure import BUNDLED
from flows_commands.common import import_file
from train.config import load_config

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
# tests/extensions/test_add_a_paper.py runs this page's commands, in a real shell.
del PAGES["add-a-paper.md"]
PROGRAMS = {
    "flows-train": "train.main",
    "flows-eval": "eval.main",
    "flows-export": "train.export",
    "flows-import": "train.import_checkpoint",
    "flows-prepare": "train.prepare",
    "flows-simulate": "train.simulate",
    "flows-doctor": "eval.doctor",
}

# By the reason, the commands that are only checked. A pattern is sought in "PAGE: COMMAND".
NOT_RUN = {
    "installs, or is another project's program": [
        r": (pip|apt-get|source|hf|tfds-env/\S+) ",
        r": python (-m venv|evaluator\.py) ",
    ],
    "builds, tests or measures the whole project": [r": make ", r": python -m benchmarks\."],
    "names another host": [r"--coordinator", r"--detect_cluster", r"\w+://"],
    "needs a GPU's compiler": [r"dry_run\.device="],
    "has a paper's size": [r"^published\.md: .*--workdir", r"^prepare\.md: "],
    "needs a downloaded network": [
        r"^fid\.md: flows-eval (quality|statistics)",
        r"^transformers\.md: .*runs/text",
        r"^importing\.md: .*starflow",
    ],
    "needs a downloaded data set": [r"^vector\.md: .*runs/(bsds300|power)"],
    "costs too much, and has a test of its own": [
        r": flows-doctor",
        r"^molecules\.md: ",
        r"^physics\.md: .*cluster",
    ],
}

# A block of Python that begins so is part of the file mine.py.
REGISTERS = r"(import \w+.*\n|\n)*@flows\."

# These settings are added to a new run. The model's are those that its builder has.
TINY_RUN = {"steps": 2, "batch_size": 8, "eval_every": 1000, "sample_every": 0, "accumulate": 1}
TINY_MODEL = {"width": 8, "head_size": 8, "blocks": 1, "levels": 1, "layers": 1, "hidden": 4}
# These values replace those of the flags that a command has.
TINY_FLAGS = {"--num": 8, "--limit": 8, "--steps": 2, "--config.steps": 3, "--config.data.size": 8}
TINY_FLAGS |= {"--fsdp": -1}
# The runs that a page takes for granted, and the preset that stands in for them.
GIVEN_RUNS = {
    "evaluation.md": {"RUN": "quickstart", "runs/quickstart": "quickstart"},
    "export.md": {"RUN": "quickstart"},
    "fid.md": {"RUN": "quickstart"},
    "fine-tuning.md": {"runs/cifar": "quickstart"},
    "flow-matching.md": {"runs/tarflow": "tarflow_fashion"},
    "scaling.md": {"run": "quickstart"},
    "sweeps.md": dict.fromkeys(["RUN", "runs/a", "runs/b", "runs/c"], "quickstart"),
    "uses.md": {"RUN": "quickstart"},
}


def blocks(page, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


def commands(page):
    """The words of each command on a page. A shell loop counts as its first turn."""
    text = "".join(blocks(page)).replace("\\\n", " ").replace("$i", "0")
    for line in re.split(r"\n|&&", text):
        words = shlex.split(re.sub(r"^\s*[A-Z_]+=\S+| > \S+| &$", "", line), comments=True)
        if words and words[0] not in ("for", "done", "wait"):
            yield words


def why_not_run(page, words):
    line = f"{page}: {' '.join(words)}"
    reasons = (why for why, some in NOT_RUN.items() if any(re.search(p, line) for p in some))
    return next(reasons, None)


def flags_of(words):
    return dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)


def check(words):
    """Checks a command as far as that is possible without starting it."""
    program, *rest = words
    if program in PROGRAMS:
        return check_ours(program, rest)
    if program == "make":
        makefile = (ROOT / "Makefile").read_text()
        assert f"\n{rest[0]}:" in makefile
        assert all(f"$({setting.partition('=')[0]})" in makefile for setting in rest[1:])
    elif program == "pip":
        (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
        extras = re.fullmatch(r"\.\[(.*)\]", rest[1])[1].split(",")
        assert set(extras) <= set(setup["options.extras_require"])
    elif program == "python" and rest[1].startswith("benchmarks."):
        check_benchmark(rest[1], rest[2:])
    return None


def check_ours(program, words):
    """Parses the flags, and returns any config. It avoids `main`, which would contact the hosts."""
    make_parser = importlib.import_module(PROGRAMS[program]).make_parser
    imported = flags_of(words).get("--import")
    if imported:
        import_file(imported)
    own_task = (
        imported and program == "flows-eval" and f"def {words[0]}(" in Path(imported).read_text()
    )
    flags, others = (make_parser(words[0]) if own_task else make_parser()).parse_known_args(words)
    if program in ("flows-train", "flows-prepare"):
        return load_config(flags.config, others, None if flags.config else flags.workdir)
    if program == "flows-eval":
        data_changes(vars(flags), others)
    else:
        assert not others
    return None


def check_benchmark(module, words):
    class Parsed(Exception):
        pass

    def parse_and_stop(parser, *_):
        assert not parser.parse_known_args(words)[1]
        raise Parsed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        importlib.import_module(module).main()


def shrunk(words, config, data):
    """A command with tiny sizes, and with made-up data in place of a preset's."""
    words = [one for word in words for one in (glob.glob(word) if "*" in word else [word])]
    given = flags_of(words)
    changes = {flag: value for flag, value in TINY_FLAGS.items() if flag in given}
    task = words[1] if words[0] == "flows-eval" else None
    if "--dry_run" in words:
        return words
    if config and "--config.init_from" in given:
        changes |= {f"--config.{key}": value for key, value in TINY_RUN.items()}
        changes["--config.data.validation"] = 8
    elif config and not given.get("--config", ".json").endswith(".json"):
        changes |= {f"--config.{key}": value for key, value in tiny_keys(config, data).items()}
    elif task == "quality" and is_of_images(given["--workdir"]):
        # The default features would be downloaded.
        changes |= {"--num": 8, "--features": "classifier"}
    elif task == "inpaint":
        changes["--num"] = 8
    elif task == "reweight":
        words, changes = [*words, "--no_check"], {"--num": 2000}
    elif words[0] == "flows-import":
        words = [*words[:2], str(ROOT / "tests/fixtures/rgb-weights.npz"), *words[3:]]
        changes["--noise_std"] = 0.07
    kept = [word for word in words if word.partition("=")[0] not in changes]
    return [*kept, *(f"{flag}={value}" for flag, value in changes.items())]


def is_of_images(workdir):
    return json.loads(Path(workdir, "config.json").read_text())["data"]["source"].endswith("photos")


def tiny_keys(config, data):
    model, source = config["model"], config["data"]["source"] or ""
    keys = TINY_RUN | {f"model.{k}": v for k, v in TINY_MODEL.items() if model.get(k) is not None}
    if isinstance(model.get("layers"), tuple):
        keys["model.layers"] = "1,"
    if model["name"] == "rigid":
        # After two steps, `reweight` would rightly refuse this flow's weights.
        keys |= {"steps": 100, "batch_size": 64}
    if source.startswith("fashion") or Path(source).name in ("photos", "CIFAR_10"):
        keys["data.source"] = data / "photos"
    if "data.source" in keys or "cifar" in Path(source).name:
        keys |= {"data.validation": 8, "data.size": 8}
    return keys


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A folder of made-up files, under the names that the manual gives to a user's own."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for split, count in [("train", 16), ("test", 4)]:
        for name in ("cat", "dog"):
            (place := folder / "photos" / split / name).mkdir(parents=True)
            for index, image in enumerate(rng.integers(256, size=(count, 8, 8), dtype=np.uint8)):
                Image.fromarray(image).save(place / f"{index}.png")
    for name in ("my_photos", "new_photos", "CIFAR_10"):
        shutil.copytree(folder / "photos", folder / name)
    np.save(folder / "digits.npy", rng.integers(256, size=(8, 8, 8), dtype=np.uint8))
    fields = np.random.default_rng(1).normal(size=(40, 8, 8, 2))
    np.save(folder / "fine.npy", fields)
    np.save(folder / "coarse.npy", fields[:, ::4, ::4] ** 3)
    np.save(folder / "clips.npy", fields.reshape(20, 4, 8, 8))
    hours = pd.date_range("2024-01-01", periods=160, freq="h")
    pd.DataFrame({"hour": hours, "load": fields.ravel()[:160]}).to_csv(
        folder / "load.csv", index=False
    )
    Image.fromarray(np.uint8(255 * np.tri(8))).save(folder / "mask.png")
    with tarfile.open(folder / "cifar-10-python.tar.gz", "w:gz") as archive:
        batch = {"data": rng.integers(256, size=(10, 3072), dtype=np.uint8), "labels": [0, 1] * 5}
        files = dict.fromkeys([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], batch)
        for name, value in (files | {"batches.meta": {"label_names": list("abcdefghij")}}).items():
            content = pickle.dumps(value, protocol=4)
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    frame = pd.DataFrame({"km": rng.gamma(2, size=200), "depot": ["city", "port"] * 100})
    frame.loc[::10, "km"] = np.nan
    frame.to_csv(folder / "mine.csv", index=False)
    frame[:20].to_csv(folder / "new.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Where the first run of each training command is kept, for the pages that repeat it."""
    return tmp_path_factory.mktemp("runs"), {}


def run(words, trained):
    """Runs a command. If the same training has run before, it finds that run finished."""
    given, (store, known) = flags_of(words), trained
    assert not any(flag.startswith("--config.tracker") for flag in given)
    folder = Path(given.get("--workdir", "."))
    is_new = words[0] == "flows-train" and not folder.exists()
    settings = frozenset(word for word in words if not word.startswith("--workdir"))
    if is_new and settings in known:
        shutil.copytree(known[settings], folder)
    status = importlib.import_module(PROGRAMS[words[0]]).main(words[1:])
    if is_new and status == 0 and settings not in known:
        known[settings] = shutil.copytree(folder, store / str(len(known)))
    return status


def prepare(page, data):
    """Gives the working directory the files that a page's commands name."""
    for path in data.iterdir():
        Path(path.name).symlink_to(path)
    shutil.copy(BUNDLED["alanine_dipeptide"], "peptide.pdb")
    parts = [block for block in blocks(page, "python") if re.match(REGISTERS, block)]
    Path("mine.py").write_text("\n".join(["import numpy as np", "import flows", *parts]))


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page)))
def test_the_commands_of_a_page_work_in_order(
    page, data, trained, tmp_path, monkeypatch, capsys, own_registries
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("flows.evaluation.classifier.STEPS", 2)
    subprocess.run(["bash", "-n"], input="".join(blocks(page)), text=True, check=True)
    prepare(page, data)
    for folder, preset in GIVEN_RUNS.get(page, {}).items():
        words = ["flows-train", f"--config={preset}", f"--workdir={folder}"]
        assert run(shrunk(words, check(words), data), trained) == 0
    listing = []
    for words in commands(page):
        config, reason = check(words), why_not_run(page, words)
        listing.append(f"{page}: {shlex.join(words)}: {f'not run, {reason}' if reason else 'run'}")
        if reason:
            continue
        capsys.readouterr()
        status = run(shrunk(words, config, data), trained)
        printed, said = capsys.readouterr()
        assert status == 0, f"{shlex.join(words)}\n{said}"
        if words[0] == "flows-eval":
            assert json.loads(printed)
        for flag, _, path in (word.partition("=") for word in words):
            if flag in ("--out", "--per_example", "--workdir") and path != "bundled:fashion":
                assert Path(path).exists()
    print(*listing, sep="\n")


def test_every_pattern_of_the_commands_that_are_not_run_is_in_use():
    lines = [f"{page}: {' '.join(words)}" for page in PAGES for words in commands(page)]
    for pattern in (pattern for some in NOT_RUN.values() for pattern in some):
        assert any(re.search(pattern, line) for line in lines), pattern


def test_no_command_hides_in_a_block_of_another_language():
    for page, text in PAGES.items():
        others = re.sub(r"```sh\n.*?```", "", text, flags=re.S)
        assert not re.findall(r"^flows-\w+ .*", others, re.M), page


@pytest.mark.parametrize(
    "line",
    [
        "flows-train --config=quickstart --workdir=a --config.model.widht=8",
        "flows-eval likelihood --workdir=a --limt=8",
        "make demos",
        "pip install .[cudaa]",
    ],
)
def test_a_misspelt_command_fails_its_check(line):
    with pytest.raises((AssertionError, flows.InputError)):
        check(line.split())

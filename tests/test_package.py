import json
import os
import re
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from flows.backend.native import library

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip"]
OWN_CONFIG = """
import configs.base, train.base, eval.base
from flows_commands.configs import PRESETS, merged

def get_config():
    seed = 100 * configs.base.NUMBER + 10 * train.base.NUMBER + eval.base.NUMBER
    return merged(PRESETS["nsf_toy"](), seed=seed)
"""


def outside():
    """The environment's variables, without a path that could lead to the checkout."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def output(*line, **options):
    done = subprocess.run([*map(str, line)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_changes_no_setting_and_help_needs_no_jax():
    script = """
import os, sys
import train.main, eval.main
assert "quickstart" in train.main.make_parser().format_help() and "jax" not in sys.modules
import jax
before = dict(jax.config.values), dict(os.environ)
import flows
assert before[0].items() <= jax.config.values.items() and before[1] == dict(os.environ)
jax.config.update("jax_num_cpu_devices", 3)  # Refused if JAX had started.
print(sorted({"torch", "pandas", "distrax", "diffrax", "grain", "matplotlib"} & set(sys.modules)))
"""
    assert output(sys.executable, "-c", script, cwd=ROOT) == "[]\n"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, as a git repository."""
    folder = tmp_path_factory.mktemp("package") / "source"
    made = ["runs", "site", "build", "*.egg-info", "__pycache__", "*.so"]
    local = shutil.ignore_patterns(".*", *made)
    shutil.copytree(ROOT, folder, ignore=local)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for line in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Copy"]):
        output(*git, *line)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    output(*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", source.parent, source)
    return next(source.parent.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_has_only_our_own_names(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0] for name in names if "dist-info" not in name} == {
        "flows",
        "flows_commands",
    }
    assert {"flows_commands/train/main.py", "flows_commands/configs/samples.py"} <= set(names)
    bundled = [path for path in (ROOT / "flows/storage/bundled").rglob("*") if path.is_file()]
    bundled.append(ROOT / "flows/molecules/alanine_dipeptide.pdb")
    assert len(bundled) > 1 and {str(path.relative_to(ROOT)) for path in bundled} <= set(names)
    if library.instruction_set() != "none":
        compiled = {Path(name).name.partition(".")[0] for name in names if name.endswith(".so")}
        assert compiled == {"_avx2", "_avx512", "_processor"}


@pytest.fixture(scope="module", params=["git", "editable"])
def scripts(request, source, tmp_path_factory):
    """The commands of an environment that has only our package, and borrows all others."""
    environment = tmp_path_factory.mktemp(request.param)
    venv.create(environment)
    # Python does not follow the .pth files of a borrowed folder, so the checkout stays unseen.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    wanted = {"git": [f"git+{source.as_uri()}"], "editable": ["--editable", source]}[request.param]
    alone = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    # Without a compiler the install must still succeed.
    no_compiler = outside() | {"CC": "false", "CXX": "false"}
    output(environment / "bin/python", "-m", "pip", "install", *alone, *wanted, env=no_compiler)
    return environment / "bin"


@pytest.mark.slow
@pytest.mark.parametrize("packages", [False, True], ids=["folders", "packages"])
def test_a_project_imports_its_own_configs_train_and_eval(scripts, packages, tmp_path):
    for number, name in enumerate(["configs", "train", "eval"], 1):
        (tmp_path / name).mkdir()
        (tmp_path / name / "base.py").write_text(f"NUMBER = {number}")
        if packages:
            (tmp_path / name / "__init__.py").touch()
    (tmp_path / "configs/mine.py").write_text(OWN_CONFIG)
    there = {"cwd": tmp_path, "env": outside()}
    script = "from configs.mine import get_config; print(get_config()['seed'])"
    assert output(scripts / "python", "-c", script, **there) == "123\n"
    printed = output(scripts / "flows-train", "--config=configs/mine.py", "--print_config", **there)
    assert (json.loads(printed)["seed"], json.loads(printed)["model"]["name"]) == (123, "nsf")


@pytest.mark.slow
@pytest.mark.parametrize("scripts", ["git"], indirect=True)
def test_installed_from_a_git_url_it_trains_scores_and_samples(scripts, tmp_path):
    def run(name, *flags):
        return output(scripts / name, *flags, "--workdir=run", cwd=tmp_path, env=outside())

    tiny = ["steps=2", "sample_every=0", "model.layers=1", "model.hidden=4,"]
    run("flows-train", "--config=maf_toy", *(f"--config.{key}" for key in tiny))
    scored = json.loads(run("flows-eval", "likelihood", "--limit=9"))
    assert scored["count"] == 9 and -20 < scored["log_likelihood"] < 0
    run("flows-eval", "sample", "--num=3", "--out=points.npz")
    assert np.load(tmp_path / "points.npz")["samples"].shape == (3, 2)


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs a command of an empty environment into which the wheel went, without extras."""
    environment, work = tmp_path_factory.mktemp("environment"), tmp_path_factory.mktemp("work")
    venv.create(environment)
    wanted = ["-c", ROOT / "requirements.lock", wheel]
    # Where uv has filled the tests' own environment, it links the same files from its cache.
    if uv := os.environ.get("UV"):
        output(uv, "pip", "install", "--python", environment / "bin/python", *wanted)
    else:
        output(*PIP, "--python", environment / "bin/python", "install", "--no-compile", *wanted)

    (work / "configs").mkdir()
    for name in ("train.py", "eval.py", "configs/__init__.py"):
        (work / name).write_text("raise SystemExit('This is not the module of flows.')")
    # The install made no bytecode, so the first command must be allowed to keep its own.
    variables = {"PYTHONPATH": str(work), "PYTHONDONTWRITEBYTECODE": ""}
    there = {"cwd": work, "env": os.environ | variables, "text": True}

    def run(name, *flags, status=0):
        done = subprocess.run([environment / "bin" / name, *flags], capture_output=True, **there)
        assert done.returncode == status, done.stderr
        return done

    run.work = work
    assert str(environment) in run("python", "-c", "import flows; print(flows.__file__)").stdout
    return run


@pytest.fixture(scope="module")
def trained(installed):
    tiny = ["steps=2", "batch_size=4", "data.validation=4", "model.blocks=1", "model.layers=1"]
    flags = ["--config=quickstart", *(f"--config.{key}" for key in tiny), "--workdir=run"]
    return installed("flows-train", *flags, "--config.sample_every=0")


@pytest.mark.slow
def test_the_installed_commands_work_quietly_beside_a_users_own_modules(installed, trained):
    assert not trained.stdout
    for line in trained.stderr.splitlines():
        assert line.startswith(("tarflow with", "step ", "Finished at step 2")), line
    assert trained.stderr.count("step 2/2") == 1
    scored = installed("flows-eval", "likelihood", "--workdir=run", "--limit=9")
    result = json.loads(scored.stdout)
    assert result["count"] == 9 and 0 < result["bits_per_dim"] < 10
    drawn = installed("flows-eval", "sample", "--workdir=run", "--num=2", "--out=grid.png")
    assert (installed.work / "grid.png").read_bytes().startswith(b"\x89PNG")
    assert scored.stderr == drawn.stderr == ""


@pytest.mark.slow
def test_a_feature_without_its_extra_names_the_install_command(installed, trained):
    with zipfile.ZipFile(installed.work / "model.pth", "w") as archive:
        archive.writestr("model/data.pkl", b"")
    lines = {
        "pretrained": ["flows-eval", "quality", "--workdir=run"],
        "fid": ["flows-eval", "quality", "--workdir=run", "--features=inception"],
        "torch": ["flows-import", "tarflow", "model.pth", "--noise_std=0.05", "--out=imported"],
    }
    for extra, line in lines.items():
        said = installed(*line, status=2).stderr
        assert "pip install" in said and f"[{extra}]" in said and "Traceback" not in said


@pytest.mark.slow
def test_the_notebooks_import_nothing_beyond_a_plain_install(installed):
    cells = [c for p in ROOT.glob("notebooks/*.ipynb") for c in json.loads(p.read_text())["cells"]]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    imports = re.findall(r"^(?:import|from) .*", code, re.M)
    assert "import flows" in imports
    installed("python", "-c", "\n".join(imports))


def test_the_cuda_extra_has_the_version_of_cuda_that_pytorch_brings():
    wanted = [line for line in metadata.requires("flows-jax") if line.endswith('extra == "cuda"')]
    assert len(wanted) == 1 and wanted[0].startswith("jax[cuda13]")


def test_every_test_that_is_listed_as_thorough_exists():
    for line in (ROOT / "tests/thorough.txt").read_text().splitlines()[1:]:
        path, name = line.split("::")
        assert f"def {name}(" in (ROOT / "tests" / path).read_text(), line

"""The lists in pyproject.toml cover the checkout. An editable install would hide a file that a wheel lacks."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
# Users take these from a checkout, and no code reads them.
NOT_INSTALLED = ("deploy/Dockerfile", "deploy/kuberay/*", "deploy/*.json", "deploy/*.yaml")


def source_files():
    folders = [init.parent for init in ROOT.glob("*/__init__.py")]
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return [path for path in paths if path.suffix not in (".pyc", ".so") and not path.name.startswith(".")]


def test_every_folder_with_python_files_is_a_listed_package():
    folders = {path.parent.relative_to(ROOT) for path in source_files() if path.suffix == ".py"}
    assert set(SETTINGS["packages"]) == {"outrider", *(".".join(["outrider", *folder.parts]) for folder in folders)}


def test_every_data_file_is_listed():
    patterns = list(NOT_INSTALLED)
    for package, names in SETTINGS["package-data"].items():
        patterns += [str(Path(*package.split(".")[1:], name)) for name in names]
    covered = {path for pattern in patterns for path in ROOT.glob(pattern)}
    assert [path for path in source_files() if path.suffix != ".py" and path not in covered] == []

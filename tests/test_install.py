import os
import shutil
import subprocess
import sys

from tests.runs import ROOT


def test_the_wheel_holds_all_that_training_and_scoring_need(tmp_path, log):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "dlrm", source / "dlrm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)

    def installed(folder):
        return {path.relative_to(folder) for path in folder.glob("dlrm/**/*.py")}

    assert installed(site) == installed(ROOT)
    environment = os.environ | {"PYTHONPATH": str(site)}
    reference = "--set=kernels=reference"
    for arguments in (
        ["train", "--train", log, "--label=click", "--out=run", "--max-steps=2", reference],
        ["predict", "run", log, "--out=scores.csv", reference],
    ):
        subprocess.run([site / "bin/dlrm", *arguments], cwd=tmp_path, env=environment, check=True)
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 601

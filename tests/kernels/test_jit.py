import os
import shutil
import subprocess
import sys

from tests.runs import ROOT

PREPARE_AND_RUN_A_KERNEL = """
import atexit, sys, torch
from dlrm.cli import main
from dlrm.kernels import cpu
atexit.register(lambda: print(cpu.dropout(torch.ones(1, 1), 0.0, torch.tensor(0), 0)))
main(sys.argv[1:])
"""


def test_a_read_only_install_and_home_work_with_one_warning(tmp_path, log):
    # Permissions do not stop root, but a file in the place of each cache folder does.
    package = tmp_path / "site/dlrm"
    shutil.copytree(ROOT / "dlrm", package, ignore=shutil.ignore_patterns("__pycache__"))
    for marker in package.rglob("__init__.py"):
        marker.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    environment = os.environ | {"PYTHONPATH": str(package.parent), "HOME": str(home)}
    for name in "NUMBA_CACHE_DIR", "XDG_CACHE_HOME":
        environment.pop(name, None)

    arguments = ["prepare", "--train", log, "--label=click", "--out=store"]
    command = [sys.executable, "-c", PREPARE_AND_RUN_A_KERNEL, *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "store/store.json").exists()
    assert "tensor([[1.]])" in done.stdout
    assert done.stderr.count("NUMBA_CACHE_DIR") == 1

import os
import shutil
import subprocess
import sys

from tests.runs import ROOT

TRAIN_AND_PREDICT = """
import sys, dlrm
dlrm.train(train=sys.argv[1], label="click", out="run", max_steps=2, device="cpu")
print(dlrm.__file__, len(dlrm.load("run").predict(sys.argv[1])))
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

    command = [sys.executable, "-c", TRAIN_AND_PREDICT, log]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == f"{package / '__init__.py'} 600"
    assert "numba kernels" in done.stderr
    assert done.stderr.count("NUMBA_CACHE_DIR") == 1

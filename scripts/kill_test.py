"""Sends SIGKILL to training jobs at seeded random moments, and checks that each resumes exactly.

    python scripts/kill_test.py --kills 50

Jobs alternate between one and two CPU processes. They save so often that most of their time goes
into saving. A kill hits the command itself or, with two processes, possibly one of the ranks.
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import typer

from dlrm.data import generate

_SETTINGS = "checkpoint.every_steps=4", "data.hash_rows=4000", "model.dropout=0.1"


def start(log: Path, run: Path, devices: int) -> subprocess.Popen[bytes]:
    """Starts the job, and returns once it has claimed its folder."""
    command = [sys.executable, "-m", "dlrm", "train", f"--train={log}", f"--out={run}"]
    command += [f"--devices={devices}", "--device=cpu", "--epochs=2", "--batch-size=128"]
    command += [f"--set={setting}" for setting in _SETTINGS]
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while not run.exists() and job.poll() is None:
        time.sleep(0.005)
    return job


def finish(job: subprocess.Popen[bytes], run: Path) -> list[bytes]:
    """The last checkpoint's weights and optimizer state."""
    _, errors = job.communicate()
    if job.returncode:
        sys.exit(errors.decode())
    last = max(run.glob("checkpoints/step-*"))
    return [last.name.encode(), *(path.read_bytes() for path in sorted(last.glob("*.safetensors")))]


def kill_after(job: subprocess.Popen[bytes], seconds: float, dice: random.Random) -> bool:
    """Whether the job was still there to be killed."""
    time.sleep(seconds)
    with suppress(FileNotFoundError, ProcessLookupError):
        ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        os.kill(dice.choice([job.pid, *map(int, ranks)]), signal.SIGKILL)
    job.communicate()  # The ranks share its standard error, so this waits for them too.
    return job.returncode != 0


def main(kills: int = 50, seed: int = 0) -> None:
    dice, killed, mid_save, exact = random.Random(seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        log, run = Path(folder, "log.csv"), Path(folder, "run")
        generate(log, 4000)
        unbroken, seconds = {}, {}
        for devices in 1, 1, 2:  # The first run may compile kernels.
            job = start(log, run, devices)
            began = time.monotonic()
            unbroken[devices] = finish(job, run)
            seconds[devices] = time.monotonic() - began
            shutil.rmtree(run)
        while killed < kills:
            devices = 1 + killed % 2
            if kill_after(start(log, run, devices), dice.uniform(0, seconds[devices]), dice):
                killed += 1
                mid_save += any(run.glob("checkpoints/.*.partial"))
                exact += finish(start(log, run, devices), run) == unbroken[devices]
                print(f"{exact} of {killed} exact", file=sys.stderr)
            shutil.rmtree(run)
    print(f"{exact} of {kills} ended with the unbroken run's weights; {mid_save} kills hit a save")
    sys.exit(exact != kills)


if __name__ == "__main__":
    typer.run(main)

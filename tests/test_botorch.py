"""Starts the BoTorch cases in another process."""

import subprocess
import sys
from pathlib import Path


def test_with_botorch():
    cases = [Path(__file__).parent / "with_botorch" / name for name in ("cases.py", "tutorials.py")]
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", *cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout

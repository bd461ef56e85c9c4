"""The comparison's own virtual environment, which keeps the peers out of the one for tests."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VENV = ROOT / ".venv-compare"
REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def enter():
    """Install what is missing, and go on with the same command in that environment."""
    python, installed = VENV / "bin" / "python", VENV / REQUIREMENTS.name
    if not (installed.exists() and installed.read_text() == REQUIREMENTS.read_text()):
        print(f"Installing the peers into {VENV.name}", file=sys.stderr, flush=True)
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", REQUIREMENTS], check=True)
        installed.write_text(REQUIREMENTS.read_text())
    if Path(sys.prefix).resolve() != VENV.resolve():
        os.chdir(ROOT)
        os.execv(python, [python, "-m", "benchmarks.compare", *sys.argv[1:]])

"""The package as a user gets it: installed outside the checkout."""

import os
import subprocess
import sys

import pytest

from tests.support.fleet import ROOT, WorkerProcess
from tests.support.notes import wait_until
from tests.test_docs import examples


@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_the_readmes_example(source, tmp_path, redis_url):
    environment = {**os.environ, "REDIS_URL": redis_url, "XDG_STATE_HOME": str(tmp_path), "PYTHONPATH": ""}
    programs = tmp_path / "venv" / "bin"

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    pip = [sys.executable, "-m", "pip"]
    url = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        [url] = [wheel.as_uri() for wheel in tmp_path.glob("*.whl")]
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git clone")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(*pip, "--python", programs / "python", "install", "--no-compile", f"dramatiq-fence[redis] @ {url}")
    assert list(tmp_path.glob("venv/lib/*/site-packages/dramatiq_fence/py.typed"))
    assert "doctor" in run(programs / "dramatiq-fence", "--help")

    (tmp_path / "tasks.py").write_text(examples(ROOT / "README.md")[0])
    worker = WorkerProcess(
        [programs / "dramatiq", "tasks", "-p", "1"], environment, tmp_path / "log", 1, cwd=tmp_path
    )
    try:
        worker.wait_ready()
        run(programs / "python", "tasks.py")
        wait_until(lambda: "job_already_completed" in worker.log)
        assert worker.log.count("charged order-7") == 1
        assert "completed" in run(programs / "dramatiq-fence", "tasks", "list")
    finally:
        worker.kill()

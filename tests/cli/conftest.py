"""What the tests of the binary share. RIDGE names the binary; the default is build/ridge."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
TOY = DATA / "toy-qwen3.5"
RIDGE = Path(os.environ.get("RIDGE", ROOT / "build" / "ridge")).resolve()


def run_ridge(*args, status=0, stdin="", env=None, timeout=300):
    """Runs the binary, with `env` added to the environment, and checks its exit status."""
    result = subprocess.run(
        [RIDGE, *map(str, args)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        timeout=timeout,
    )
    assert result.returncode == status, result.stderr
    return result


@pytest.fixture(scope="session")
def ridge():
    return run_ridge


@pytest.fixture(scope="session")
def refusal():
    """Runs a call that must fail with one line and no result, and returns the line."""

    def run(*args, status=1, **options):
        result = run_ridge(*args, status=status, **options)
        assert result.stdout == ""
        assert result.stderr.startswith("ridge: ") and result.stderr.count("\n") == 1, result.stderr
        return result.stderr

    return run

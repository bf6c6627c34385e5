import os
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run side by side, and their own matrix products would stall on shared cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
SHIFTER = Path(__file__).parent / "support" / "shifted"


def pytest_addoption(parser):
    parser.addoption(
        "--seed-shift",
        type=int,
        default=0,
        metavar="N",
        help="move every seed that makes a test's data or draws",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    shift = config.getoption("seed_shift")
    settings.register_profile("seeded", derandomize=not shift, deadline=None, database=None)
    settings.load_profile("seeded")
    if shift:
        from tests.support.shifted.sitecustomize import shift_seeds

        config.option.hypothesis_seed = str(shift)
        os.environ["SEED_SHIFT"] = str(shift)
        # Python runs sitecustomize as it starts, so commands and workers are shifted too.
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(SHIFTER)])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        shift_seeds()


@pytest.fixture
def unshifted(monkeypatch):
    """For a test of what one particular seed gave, such as a file written by a release."""
    monkeypatch.delenv("SEED_SHIFT", raising=False)


def pytest_report_header():
    from qrgame.oracle.queries import installed_solvers

    found = [name for name, installed in installed_solvers().items() if installed]
    return f"the oracle's conformance tests run on: {', '.join(found)}"

import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", max_examples=3000, deadline=None, database=None)
settings.load_profile("quick")

# For the workers and subprocesses, which start later: a thread that spins would take another worker's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers share the cores already.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


# Longest first. These run before the rest, so that workers end together.
LONGEST = ("tomography", "test_with_botorch", "test_two_ranks", "leaves_a_fresh_process", "fit_by_conjugate_gradients")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: next((place for place, name in enumerate(LONGEST) if name in item.name), len(LONGEST)))


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Collections, and the package's search for a kernel's holders, pass over all that was imported or kept so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_float64(request):
    """Tests work in float64, except the hosts' own suites, which assume torch's default."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32 if request.cls else torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def small_tiles(monkeypatch, two_threads):
    """Makes a few dozen points span many tiles, chunks and threads."""
    monkeypatch.setattr("gpytorch_affine._support.memory.tile_size", lambda device: 8)


@pytest.fixture
def large_draws(monkeypatch):
    """Makes a grid of a thousand cells be drawn through its structure, as one of over 4,096 is."""
    monkeypatch.setattr("gpytorch_affine._priors.draws._FEW_ROWS", 256)


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def factorised(monkeypatch):
    """The sizes of the matrices that have been factorised."""
    sizes, factorise = [], torch.linalg.cholesky_ex

    def recorded(matrix, **options):
        sizes.append(matrix.shape[-1])
        return factorise(matrix, **options)

    monkeypatch.setattr(torch.linalg, "cholesky_ex", recorded)
    return sizes


@pytest.fixture
def reference_data():
    folder = os.environ.get("GPYTORCH_AFFINE_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GPYTORCH_AFFINE_REFERENCE_DATA does not name a folder")
    return Path(folder)

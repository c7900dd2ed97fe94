import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.register_profile("thorough", max_examples=3000, deadline=None, database=None)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers share the cores already.
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    items.sort(
        key=lambda item: "tomography" not in item.name
    )  # The longest test goes first, so that workers end together.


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
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def factorised(monkeypatch):
    """The sizes of the matrices that have been factorised."""
    sizes, factorise = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda matrix: sizes.append(matrix.shape[-1]) or factorise(matrix))
    return sizes


@pytest.fixture
def reference_data():
    folder = os.environ.get("GPYTORCH_AFFINE_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GPYTORCH_AFFINE_REFERENCE_DATA does not name a folder")
    return Path(folder)

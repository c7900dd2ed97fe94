"""The route and the solver of the development guide work once they are listed."""

import re

import pytest
import torch

import gpytorch_affine as ga
from gpytorch_affine._planning.plan import SOLVERS
from gpytorch_affine._planning.routes import ROUTES

from .oracle import indicator, matern
from .test_manual import ROOT
from .test_routes import check_model


@pytest.fixture
def listed():
    names = {}
    for code in re.findall(r"```py\n(.*?)```", (ROOT / "docs/development.md").read_text(encoding="utf-8"), re.DOTALL):
        exec(code, names)
    ROUTES.append(names["DenseRoute"]())
    SOLVERS.append(names["EigenSolver"])
    yield
    ROUTES.pop()
    SOLVERS.pop()


def test_they_are_exact_when_forced_and_passed_over_otherwise(listed):
    points, groups = torch.rand(45, 2), torch.arange(45) % 7
    with ga.settings.covariance_route("dense"), ga.settings.solver_route("eigen"):
        model = check_model(ga.maps.total(points, groups), indicator(groups), matern())
        assert model.routes() == (("dense",), "eigen")
    assert model.routes() == (("radial",), "cholesky")

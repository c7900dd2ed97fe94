"""The examples in the README and the docs run, and stored parameters load."""

import re
from pathlib import Path

import matplotlib
import pytest
import torch

import gpytorch_affine as ga

from .oracle import assert_posterior, constant, matern

ROOT = Path(__file__).parent.parent


def examples(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


def pages(with_botorch):
    """Those that import BoTorch are run by with_botorch/cases.py, since that changes GPyTorch's settings."""
    code = {path: "".join(examples(path)) for path in sorted(ROOT.glob("docs/*.md"))}
    return [path for path, text in code.items() if text and ("botorch" in text) == with_botorch]


def run(path):
    matplotlib.use("Agg")
    torch.set_default_dtype(torch.float32)
    names = {}
    for example in examples(path):
        exec(example, names)
    return names


def test_the_readme_example_recovers_its_field():
    names = run(ROOT / "README.md")
    errors = names["field"].mean - names["truth"]
    assert errors.abs().mean() < 0.1
    assert (errors.abs() < 2 * names["field"].stddev).double().mean() > 0.9


@pytest.mark.manual
@pytest.mark.parametrize("path", pages(with_botorch=False), ids=lambda path: path.name)
def test_examples_run(path):
    assert "ga" in run(path)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"auto\w+:: (?:gpytorch_affine\.)?(\w+)", (ROOT / "docs/api.rst").read_text(encoding="utf-8"))
    assert {*ga.__all__, *ga.settings.__all__} <= set(listed)


def test_a_stored_state_dict_loads():
    def bounds(name):
        return {
            f"{name}_constraint.lower_bound": torch.tensor(0.0),
            f"{name}_constraint.upper_bound": torch.tensor(torch.inf),
        }

    logs = {
        "likelihood.noise_covar.raw_noise": torch.tensor([0.1]).log(),
        "covar_module.raw_outputscale": torch.tensor(1.3).log(),
        "covar_module.base_kernel.raw_lengthscale": torch.tensor([[0.3]]).log(),
    }
    stored = {**logs, "mean_module.raw_constant": torch.tensor(2.0), "observed.definition.matrix": torch.ones(1, 2)}
    for name in logs:
        stored.update(bounds(name))
    model = ga.ExactAffineGP(ga.AffineMap([0, 1], torch.nn.Parameter(torch.randn(1, 2))), [3])
    model.load_state_dict(stored)
    expected = ga.ExactAffineGP(ga.maps.total([0, 1], [0, 0]), [3], kernel=matern(), mean=constant(2), noise=0.1).eval()
    assert_posterior(model.eval()([0.2]), expected([0.2]).mean, expected([0.2]).covariance_matrix)

"""A new model that has loaded a state predicts as the saved one did, and a loop can still resume."""

import functools
import io

import gpytorch
import pytest
import torch

import gpytorch_affine as ga
from gpytorch_affine._support.modules import predicting

from .oracle import assert_close

POINTS, GROUPS = torch.linspace(0, 1, 12, dtype=torch.float64), torch.arange(12) // 2
TARGETS = torch.tensor([3.0, 9, 4, 1, 2, 6], dtype=torch.float64)


def built(kind):
    return kind(ga.maps.total(POINTS, GROUPS), TARGETS)


@functools.cache
def saved(kind):
    ga.fit(model := built(kind), progress=False)
    torch.save(model.state_dict(), file := io.BytesIO())
    return model, file.getvalue()


def loaded(kind):
    (model := built(kind)).load_state_dict(torch.load(io.BytesIO(saved(kind)[1])))
    return model


@pytest.mark.parametrize("kind", [ga.ExactAffineGP, ga.VariationalAffineGP, ga.PoissonAffineGP])
def test_a_freshly_loaded_model_predicts(kind):
    model, original = loaded(kind), saved(kind)[0]
    with predicting(model):  # As plots do.
        pass
    for query in (POINTS, ga.maps.average(POINTS, GROUPS)):
        assert_close(model(query).mean, original(query).mean, 1e-6)
        assert_close(model(query).stddev, original(query).stddev, 1e-6)
    with torch.no_grad():
        assert_close(model(model.observed).mean, original(model.observed).mean, 1e-6)


def losses(model, inputs):
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        (loss := -objective(model(inputs), TARGETS)).backward()
        optimiser.step()
        yield loss.item()


@pytest.mark.filterwarnings("error")
def test_a_loop_resumes_with_or_without_a_call_to_train():
    model = loaded(ga.ExactAffineGP).train()
    expected = list(losses(model, model.observed))
    assert_close(model(POINTS).mean, model.mean_module.constant.expand(12))
    model = loaded(ga.ExactAffineGP)
    for each, inputs in ((model, model.observed), (loaded(ga.ExactAffineGP), ga.maps.total(POINTS, GROUPS))):
        with pytest.warns(UserWarning, match="freshly loaded"):
            assert list(losses(each, inputs)) == expected

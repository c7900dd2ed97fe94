"""Every model through what users do to it: copies, casts, storage, new data, interruptions and long loops."""

import copy
import gc
import io
import pickle
from pathlib import Path

import gpytorch
import numpy as np
import pytest
import torch
from torch.nn import Parameter

import gpytorch_affine as ga

from .oracle import StockGP, assert_close, assert_posterior, constant, log_likelihood, matern
from .test_variational_drop_in import SVGP, randomised

POINTS = torch.linspace(0, 1, 12, dtype=torch.float64)[:, None]
COUNTS = torch.tensor([3.0, 9, 4, 1], dtype=torch.float64)
STORED = Path(__file__).parent / "stored"


def learned_map():
    return ga.maps.total(POINTS, torch.arange(12) // 3, Parameter(torch.linspace(0.5, 1.5, 12)))


def own(variational, targets):
    block = ga.Block(observed := learned_map())
    prior = ga.AffineMean(constant(0.5), block), ga.AffineKernel(matern(), block)
    if variational:
        return randomised(SVGP(block.inputs(POINTS[::3]), *prior))
    return StockGP(block.inputs(observed), targets, *prior)


def mixture():
    return ga.AffineKernel([matern(), matern(0.5)], ga.Mixing(Parameter(torch.tensor([[1.0, 0.2], [-0.5, 1.0]]))))


MODELS = {
    "exact": lambda y: ga.ExactAffineGP(learned_map(), y),
    "data_sets": lambda y: ga.ExactAffineGP(
        [learned_map(), POINTS[:2]], [y, [1, 2]], noise=[None, 0.1], trend="linear"
    ),
    "outputs": lambda y: ga.ExactAffineGP(learned_map(), torch.stack([y, -y], -1), kernel=mixture()),
    "fantasy": lambda y: ga.ExactAffineGP(learned_map(), y).get_fantasy_model(POINTS[:2], [1, 2]),
    "variational": lambda y: randomised(ga.VariationalAffineGP(learned_map(), y, inducing=4)),
    "poisson": lambda y: randomised(ga.PoissonAffineGP(learned_map(), y, inducing=4)),
    "own_exact": lambda y: own(False, y),
    "own_variational": lambda y: own(True, y),
}
EVERY_MODEL = pytest.mark.parametrize("name", MODELS)


def predict(model):
    query = POINTS[1::4] + 0.02
    if not hasattr(model, "observed"):
        query = model.covar_module.transform.inputs(query).to(model.mean_module.base_mean.constant)
    return model(query)


def assert_predicts_as(model, expected, tolerance=1e-9):
    assert_posterior(predict(model), expected.mean.flatten(), expected.covariance_matrix, tolerance)


def fresh(name, model, targets=COUNTS):
    """A new model with this one's parameters, by way of a file."""
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    other = MODELS[name](targets)
    other.load_state_dict(torch.load(file, weights_only=True))
    return other.eval()


@EVERY_MODEL
def test_copies_and_casts_after_a_prediction(name):
    model = MODELS[name](COUNTS).eval()
    keys, expected = list(model.state_dict()), predict(model)
    assert list(model.state_dict()) == keys
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh(name, model)):
        assert_predicts_as(each, expected)
    assert predict(model.float()).variance.dtype == torch.float32
    assert_predicts_as(model, expected, 1e-4)
    assert predict(model.double()).variance.dtype == torch.float64
    assert_predicts_as(model, predict(fresh(name, model)), 1e-6)


@EVERY_MODEL
def test_a_step_on_every_parameter_in_eval_mode(name):
    model = MODELS[name](COUNTS).eval()
    before, state = predict(model), copy.deepcopy(model.state_dict())
    for key, parameter in model.named_parameters():
        parameter.grad = None if key.endswith("inducing_points") else torch.rand_like(parameter)
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert (predict(model).mean != before.mean).all()
    assert_predicts_as(model, predict(fresh(name, model)))
    model.load_state_dict(state)
    assert_predicts_as(model, before)


@pytest.mark.parametrize("name", ["exact", "variational", "poisson", "own_exact"])
def test_new_training_data(name):
    model = MODELS[name](COUNTS).eval()
    predict(model)
    model.set_train_data(targets=COUNTS.flip(0))
    expected = fresh(name, model, COUNTS.flip(0))
    assert_predicts_as(model, predict(expected))
    if hasattr(model, "elbo"):
        assert_close(model.elbo(), expected.elbo())


@EVERY_MODEL
def test_a_stored_state_dict_loads(name):
    stored, model = torch.load(STORED / f"{name}.pt", weights_only=True), MODELS[name](COUNTS)
    model.load_state_dict(stored["state"])
    assert_posterior(predict(model.eval()), stored["mean"].flatten(), stored["covariance"], 1e-7)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("kind", [ga.ExactAffineGP, ga.VariationalAffineGP, ga.PoissonAffineGP])
@pytest.mark.parametrize("calls", [1, 25, 60])
def test_a_fit_that_stops_leaves_a_usable_model_no_worse_than_before(error, kind, calls):
    class Failing(gpytorch.means.ConstantMean):
        left = torch.inf

        def forward(self, points):
            Failing.left -= 1
            if Failing.left == 0:
                raise error
            return super().forward(points)

    points = torch.linspace(0, 1, 40)
    counts = torch.poisson(10 * (1 + (7 * points[::2]).sin()).exp()).float()
    model = kind(ga.maps.total(points, torch.arange(40) // 2), counts, mean=Failing().float())
    score = getattr(model, "elbo", lambda: log_likelihood(model))
    before, Failing.left = score().item(), calls
    with pytest.raises(error):
        ga.fit(model)
    assert not model.training
    assert model(points).variance.dtype == torch.float32
    assert model(points).variance.min() > 0
    assert score() > before + (calls > 30) - 1e-3


@pytest.mark.parametrize("name", ["exact", "variational", "own_exact"])
def test_many_steps_leave_nothing_behind(name):
    model = MODELS[name](COUNTS)
    adam, counts = torch.optim.Adam(model.parameters(), 1e-3), []
    for steps in (5, 250 if name == "exact" else 40):
        for index in range(steps):
            adam.zero_grad()
            (-(model.train().elbo([index % 4]) if name == "variational" else log_likelihood(model))).backward()
            adam.step()
            if index % 10 == 4:
                predict(model.eval()).rsample()
        gc.collect()
        counts.append(sum(type(each) in (torch.Tensor, Parameter) for each in gc.get_objects()))
    assert counts[1] <= counts[0]


DEGENERATE = {
    "one row": lambda: (ga.maps.total(POINTS, [0] * 12), [5.0], {}),
    "one point": lambda: ([0.5], [5.0], {}),
    "no rows": lambda: (ga.AffineMap(POINTS)[:0], [], {}),
    "no points": lambda: (torch.empty(0, 1), [], {}),
    "an empty row": lambda: (ga.AffineMap([0, 1], [[1, 1], [0, 0], [0, 1]]), [4.0, 0, 2], {}),
    "repeated points": lambda: ([0.2, 0.2, 0.2, 0.7, 0.7], [1.0, 2, 3, 5, 5], {}),
    "constant targets": lambda: (POINTS, [7.0] * 12, {}),
    "only gaps": lambda: (POINTS, [torch.nan] * 12, {}),
    "a short lengthscale": lambda: (learned_map(), COUNTS, {"kernel": matern(2.5, 1e-4).requires_grad_(False)}),
    "a long lengthscale": lambda: (learned_map(), COUNTS, {"kernel": matern(2.5, 1e4).requires_grad_(False)}),
}


@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.parametrize("kind", [ga.ExactAffineGP, ga.VariationalAffineGP, ga.PoissonAffineGP])
def test_degenerate_but_valid_input(case, kind):
    observed, targets, options = DEGENERATE[case]()
    model = kind(observed, targets, **options)
    model.observed.requires_grad_(False)
    assert (model.elbo() if hasattr(model, "elbo") else log_likelihood(model)).isfinite() or not len(targets)
    assert ga.fit(model).converged
    posterior = model(POINTS)
    assert posterior.rsample((2,)).isfinite().all()
    assert posterior.variance.isfinite().all()
    assert model(torch.empty(0, 1)).variance.shape == (0,)
    assert type(model).__name__ in repr(model)
    if case in ("one row", "one point", "constant targets"):
        predicted = model.rate(model.observed) if kind is ga.PoissonAffineGP else model(model.observed)
        assert_close(predicted.mean, targets, 1e-2)


def test_a_model_shows_its_parameters_in_the_users_units():
    text = repr(ga.ExactAffineGP(ga.maps.pool(ga.Grid(range(4)), 2), [1, 2], kernel=matern().requires_grad_(False)))
    assert "observed=AffineMap(2 rows on Grid(4 from 0 to 3))" in text
    assert "covar_module.base_kernel.lengthscale=0.3 (frozen)" in text


class Warped(StockGP):
    def forward(self, inputs):
        return super().forward(self.warp(inputs))


@pytest.mark.parametrize("change", ["mean", "fixed noise", "warp", "kernel", "before a fantasy", "of a fantasy"])
@pytest.mark.parametrize("base", ["batch", "sgpr"])
def test_your_own_model_follows_any_change_in_eval_mode(change, base):
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full((12,), 0.01))
    inner = matern(batch_shape=torch.Size([3] * (base == "batch")))
    kernel = inner if base == "batch" else gpytorch.kernels.InducingPointKernel(inner, POINTS[::2].clone(), likelihood)
    model = Warped(POINTS, (6 * POINTS[:, 0]).sin(), constant(0), ga.AffineKernel(kernel, ga.Pointwise(2.0)))
    model.warp, model.likelihood, query = torch.nn.Linear(1, 1), likelihood, torch.rand(4, 1)

    def fantasy():
        return model.get_fantasy_model(query[:1] + 0.1, torch.ones(1), noise=torch.ones(1))

    with torch.no_grad():
        model.eval()(query)
        model = fantasy() if change == "of a fantasy" else model
        changed = {
            "mean": model.mean_module.raw_constant,
            "fixed noise": likelihood.noise_covar.noise,
            "warp": model.warp.weight,
        }
        changed.get(change, next(model.covar_module.base_kernel.named_parameters(recurse=True))[1]).add_(0.5)
        model = fantasy() if change == "before a fantasy" else model
        posterior = model(query)
        expected = model.train().eval()(query)
        assert_posterior(posterior, expected.mean, expected.covariance_matrix, 1e-7)


@pytest.mark.parametrize("weights", [[1.0], np.ones(1)])
def test_a_kernels_plain_attributes_are_followed(weights):
    class Weighted(gpytorch.kernels.RBFKernel):
        def forward(self, x1, x2, **params):
            return self.weights[0] * super().forward(x1, x2, **params)

    model = ga.ExactAffineGP(learned_map(), COUNTS, kernel=Weighted()).eval()
    model.covar_module.weights = weights
    before = predict(model).mean
    weights[0] = 30.0
    assert not torch.equal(predict(model).mean, before)
    assert_predicts_as(model, predict(copy.deepcopy(model)))

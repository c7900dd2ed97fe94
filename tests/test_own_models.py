"""An AffineKernel inside whatever holds it, and a user's own model through changes, copies and gaps."""

import copy
import gc
import pickle

import gpytorch
import pytest
import torch
from gpytorch import kernels, settings
from gpytorch.distributions import MultivariateNormal
from torch import nn

import gpytorch_affine as ga

from .oracle import (
    StockGP,
    assert_close,
    assert_posterior,
    assert_same_gradients,
    conditional,
    constant,
    gram,
    log_density,
    log_likelihood,
    matern,
    regression,
)


class Pair(kernels.Kernel):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x1, x2, **params):
        return self.first(x1, x2, **params) + self.second(x1, x2, **params)


class Collection(kernels.Kernel):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def forward(self, x1, x2, diag=False, **params):
        return sum(part(x1, x2, diag=diag).to_dense() for part in self.parts.children())


class Adding(StockGP):
    def forward(self, inputs):
        return MultivariateNormal(self.mean_module(inputs), self.covar_module(inputs) + self.other(inputs))


def appended(model, affine):
    model.covar_module.kernels.append(affine)
    return model


def inserted(model, affine):
    model.covar_module.kernels.insert(0, affine)
    return ga.make_exact(model)


def given(model, affine):
    model.__class__, model.other = Adding, affine
    return model


def nested(build, stock, affine):
    model = build(kernels.AdditiveKernel(Collection(nn.ModuleDict({"stock": stock}))))
    model.covar_module.kernels[0].parts["affine"] = affine
    return model


HOLDERS = {
    "own kernel": lambda build, stock, affine: build(Pair(stock, affine)),
    "own list": lambda build, stock, affine: build(Collection(nn.ModuleList([stock, affine]))),
    "own dict in a sum": nested,
    "append": lambda build, stock, affine: appended(build(kernels.AdditiveKernel(stock)), affine),
    "append to a copy": lambda build, stock, affine: appended(
        copy.deepcopy(build(kernels.AdditiveKernel(stock)), {id(stock): stock}), affine
    ),
    "insert": lambda build, stock, affine: inserted(build(kernels.AdditiveKernel(stock)), affine),
    "the model's forward": lambda build, stock, affine: given(build(stock), affine),
}


def posterior_of(covariance, mean, targets, noise):
    """Given the dense prior of the training rows, followed by the query's."""
    n = len(targets)
    marginal = covariance[:n, :n] + noise * torch.eye(n)
    return conditional(mean[n:], covariance[n:, n:], covariance[n:, :n], marginal, targets - mean[:n])


@pytest.mark.parametrize("holder", HOLDERS)
def test_exact_inside_any_holder_above_800_rows(holder):
    points, targets, stock, base = torch.rand(830, 2), torch.randn(820), kernels.RBFKernel(), matern(2.5)
    affine, methods = ga.AffineKernel(base, ga.Pointwise(2.0)), set(dir(gpytorch.models.ExactGP))
    model = HOLDERS[holder](lambda k: StockGP(points[:810], targets[:810], constant(0), k, 1e-3), stock, affine)
    covariance, mean = gram(stock, points) + 4 * gram(base, points), torch.zeros(830)
    expected = posterior_of(covariance, mean, targets[:810], 1e-3)
    assert_posterior(model.eval()(points[810:]), *expected, 1e-6)
    fantasy = model.get_fantasy_model(points[810:820], targets[810:])
    assert_posterior(fantasy(points[820:]), *posterior_of(covariance, mean, targets, 1e-3), 1e-6)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.state_dict().keys() == model.state_dict().keys()
        with settings.fast_computations(False, False, False), settings.fast_pred_var():
            assert_posterior(other(points[810:]), *expected, 1e-6)
    density = log_density(covariance[:810, :810] + 1e-3 * torch.eye(810), targets[:810])
    assert_same_gradients(log_likelihood(model), density, [*stock.parameters(), *base.parameters()], 1e-6)
    assert type(model) in (StockGP, Adding) and type(stock) is kernels.RBFKernel
    assert not [name for name in methods & set(vars(model)) if callable(vars(model)[name])]


def test_a_subclass_of_ours_keeps_its_forward_inside_a_sum():
    class Tripled(ga.AffineKernel):
        def forward(self, *inputs, **options):
            return 3 * super().forward(*inputs, **options)

    points, base, other = torch.rand(5, 1), matern(), matern(0.5)
    kernel = other + Tripled(base, ga.Pointwise(2.0))
    assert_close(kernel(points).to_dense(), gram(other, points) + 12 * gram(base, points))


def test_a_holder_keeps_its_keys_and_its_class_stays_stock_elsewhere():
    affine = ga.AffineKernel(matern(), ga.Pointwise(2.0))
    holder = Pair(kernels.RBFKernel(), affine)
    assert isinstance(holder, Pair) and type(Pair(matern(), matern())) is Pair
    assert list(holder.state_dict()) == list(nn.ModuleDict({"first": holder.first, "second": affine}).state_dict())
    points = torch.rand(5, 1)
    assert_close(holder(points, diag=True), torch.full((5,), 1 + 4 * 1.3))
    with pytest.raises(TypeError, match="expected a kernel"):
        ga.make_exact([holder])


@pytest.mark.parametrize("ready", [False, True])
def test_sgpr_around_ours(ready):
    points, targets, likelihood = torch.rand(820, 1), torch.randn(820), gpytorch.likelihoods.GaussianLikelihood()
    ours, stock = (
        kernels.InducingPointKernel(base, torch.linspace(0, 1, 9), likelihood)
        for base in (ga.AffineKernel(matern(), ga.Pointwise(2.0)), matern(outputscale=4 * 1.3))
    )
    model = StockGP(points, targets, constant(0), ours, 1e-3)
    model = ga.ExactAffineGP(points, targets, kernel=ours, mean=constant(0), noise=1e-3) if ready else model
    weights = torch.linalg.solve(gram(stock.eval(), points) + 1e-3 * torch.eye(820), targets)
    assert_close(
        model.eval()(points if ready else points[:5]).mean[:5], gram(stock, points[:5], points) @ weights, 1e-5
    )


@pytest.mark.parametrize("policy", ["ignore", "mask", "fill"])
@pytest.mark.parametrize("ready", [False, True])
def test_gaps_under_each_policy_above_800_rows(policy, ready):
    points, targets, base = torch.rand(1000, 1), torch.randn(1000), matern()
    targets[::7], kernel = torch.nan, ga.AffineKernel(base, ga.Pointwise(1.0))
    if ready:
        model = ga.ExactAffineGP(points, targets, kernel=base, mean=constant(0), noise=1e-3)
    else:
        model = StockGP(points, targets, constant(0), kernel, 1e-3)
    seen, query = ~targets.isnan(), torch.rand(3, 1)
    covariance, count = gram(base, torch.cat([points[seen], query])), int(seen.sum())
    density = log_density(covariance[:count, :count] + 1e-3 * torch.eye(count), targets[seen])
    with settings.observation_nan_policy(policy), settings.fast_computations(log_prob=policy != "ignore"):
        assert_same_gradients(log_likelihood(model), density, base.parameters(), 1e-6)
        expected = posterior_of(covariance, torch.zeros(count + 3), targets[seen], 1e-3)
        assert_posterior(model.eval()(query), *expected, 1e-6)


def test_the_mask_is_shared_by_a_batch():
    points, targets, base = torch.rand(9, 1), torch.randn(2, 7), matern()
    targets[0, 0] = targets[1, 1] = torch.nan
    model = StockGP(points[:7], targets, constant(0), ga.AffineKernel(base, ga.Pointwise(1.0)))
    covariance = gram(base, points[2:])
    with settings.observation_nan_policy("mask"):
        assert_close(log_likelihood(model) / 2, log_density(covariance[:5, :5] + 0.05 * torch.eye(5), targets[:, 2:]))
        mean = model.eval()(points[7:].expand(2, -1, -1)).mean
        assert_close(mean[1], posterior_of(covariance, torch.zeros(7), targets[1, 2:], 0.05)[0])


class Varied(StockGP):
    """It overrides __call__, needs an argument, and reads plain values that no parameter holds."""

    def __init__(self, inputs, targets, arithmetic):
        self.values = values = {"gain": 1.0, "slope": 0.0, "stretch": 1.0, "factor": 1.0}
        scale = ga.Pointwise(lambda x: 1 + values["gain"] * (x[..., 0] > 0.8))
        super().__init__(inputs, targets, constant(0.3), ga.AffineKernel(matern(), scale))
        self.other, self.arithmetic = matern(0.5), arithmetic

    def __call__(self, inputs):
        return super().__call__(inputs, shift=1.0)

    def forward(self, inputs, shift):
        mean = self.mean_module(inputs) + shift + self.values["slope"] * inputs[..., 0]
        covariance = self.covar_module(self.values["stretch"] * inputs)
        if self.arithmetic:
            covariance = (self.values["factor"] * (self.other(inputs) * covariance)).add_jitter(0.01)
        return MultivariateNormal(mean, covariance)

    def dense(self, query):
        points = torch.cat([self.train_inputs[0], query])
        stretched = self.values["stretch"] * points
        scale = self.covar_module.transform.scale(stretched)
        covariance = scale[:, None] * gram(self.covar_module.base_kernel, stretched) * scale
        if self.arithmetic:
            covariance = self.values["factor"] * gram(self.other, points) * covariance + 0.01 * torch.eye(len(points))
        mean = self.mean_module.constant + 1 + self.values["slope"] * points[:, 0]
        return posterior_of(covariance, mean, self.train_targets, self.likelihood.noise)


CHANGES = {
    **{
        name: lambda model, name=name: model.values.update({name: 1.7})
        for name in ("gain", "slope", "stretch", "factor")
    },
    "mean": lambda model: model.mean_module.raw_constant.data.add_(1),
    "kernel": lambda model: model.covar_module.base_kernel.raw_outputscale.data.add_(1),
    "other kernel": lambda model: setattr(model.other.base_kernel, "nu", 2.5),
    "noise": lambda model: model.likelihood.raw_noise.data.add_(1),
    "new likelihood": lambda model: setattr(model, "likelihood", gpytorch.likelihoods.GaussianLikelihood()),
    "new mean": lambda model: setattr(model, "mean_module", constant(2.0)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("arithmetic", [False, True])
@pytest.mark.parametrize("fantasy", [False, True])
def test_any_change_gives_the_new_posterior(change, arithmetic, fantasy, factorised):
    model, query = Varied(torch.linspace(0, 1, 12), torch.randn(12), arithmetic).eval(), torch.rand(2, 4, 1)
    model(query[0])
    if fantasy:
        values, model = model.values, model.get_fantasy_model(query[0, :2] + 0.1, torch.ones(2), shift=1.0)
        model.values = values
    CHANGES[change](model)
    assert_close(model(query).mean[1], model.dense(query[1])[0])
    factorised.clear()
    assert_posterior(model(query[0]), *model.dense(query[0]))
    assert not factorised


def test_a_kernel_that_reads_a_closure():
    length = torch.tensor(1.0)

    class Stretched(kernels.RBFKernel):
        def forward(self, x1, x2, **params):
            return super().forward(x1 / length, x2 / length, **params)

    points, targets, base = torch.rand(12, 1), torch.randn(9), Stretched()
    model = StockGP(points[:9], targets, constant(0), ga.AffineKernel(base, ga.Pointwise(1.0))).eval()
    for value in (1.0, 0.2):
        length.fill_(value)
        assert_posterior(model(points[9:]), *posterior_of(gram(base, points), torch.zeros(12), targets, 0.05))


def test_a_networks_rounding_is_no_change(factorised):
    class Deep(StockGP):
        def forward(self, inputs):
            return super().forward(self.network(inputs))

    model = Deep(torch.rand(90, 5), torch.randn(90), constant(0), ga.AffineKernel(matern(), ga.Pointwise(2.0)))
    model.network = nn.Sequential(nn.Linear(5, 500), nn.ReLU(), nn.Linear(500, 2))
    model.float().eval()
    for shape in ((1,), (7,), (333,), (3, 4)):
        model(torch.rand(*shape, 5).float())
    assert factorised == [90]


def test_gradients_to_a_learned_query_map():
    points, matrix, weights, base = torch.rand(8, 1), torch.rand(4, 8), nn.Parameter(torch.rand(1, 8)), matern()
    block = ga.Block(observed := ga.AffineMap(points, matrix))
    model = StockGP(block.inputs(observed), torch.randn(4), constant(0), ga.AffineKernel(base, block)).eval()
    posterior = model(block.inputs(ga.AffineMap(points, weights)))
    _, mean, covariance = regression(base, 0, points, matrix, model.train_targets, 0.05, points, weights)
    assert_same_gradients(posterior.mean + posterior.variance, mean + covariance[0], [weights])


def test_arithmetic_on_kernel_matrices_acts_like_that_on_tensors():
    points, base, stock = torch.rand(6, 1), matern(), kernels.RBFKernel()
    lazy = ga.AffineKernel(base, ga.Pointwise(2.0))(points), stock(points)
    for function in (
        lambda a, b: (b - a / 2).clone(),
        lambda a, b: (b * a)[1:, :3][:2, 1:],
        lambda a, b: (a + b).mT.detach(),
        lambda a, b: (a * torch.arange(3.0).view(3, 1, 1) + b)[1],
    ):
        assert_close(function(*lazy).to_dense(), function(4 * gram(base, points), gram(stock, points)))


def test_one_term_of_the_posterior_by_an_overridden_method():
    class FirstTerm(StockGP):
        def _get_test_prior_mean_and_covariances(self, train_inputs, test_inputs):
            term, (query,) = self.covar_module.kernels[0], test_inputs
            return torch.zeros(3), term(query), term(query, *train_inputs), (), (3,), MultivariateNormal

    points, targets, first, second = torch.rand(12, 1), torch.randn(9), matern(), matern(0.5)
    model = FirstTerm(points[:9], targets, constant(0), ga.AffineKernel(first, ga.Pointwise(1.0)) + second).eval()
    for each in (model, copy.deepcopy(model)):
        marginal = gram(first + second, points[:9]) + 0.05 * torch.eye(9)
        assert_close(each(points[9:]).mean, gram(first, points[9:], points[:9]) @ torch.linalg.solve(marginal, targets))


def test_shallow_copies_and_chained_fantasies_outlive_their_origins(factorised):
    points, targets, base = torch.rand(30, 1), torch.randn(26), matern()
    model = StockGP(points[:20], targets[:20], constant(0), ga.AffineKernel(base, ga.Pointwise(1.0))).eval()
    model(points[26:])
    for start in (20, 22, 24):
        model = copy.copy(model)
        gc.collect()
        model = model.get_fantasy_model(points[start : start + 2], targets[start : start + 2])
        gc.collect()
    covariance, mean = gram(base, points), torch.zeros(30)
    for each in (pickle.loads(pickle.dumps(model)), model):
        assert_posterior(each(points[26:]), *posterior_of(covariance, mean, targets, 0.05))
        assert max(factorised[1:]) <= 6
    for each in (pickle.loads(pickle.dumps(model)), model):
        each.likelihood.noise = 0.5
        assert_posterior(each(points[26:]), *posterior_of(covariance, mean, targets, 0.5))


@pytest.mark.parametrize("wrapped_first", [True, False])
@pytest.mark.parametrize("nested", [True, False])
def test_replacing_a_kernel_in_eval_mode_solves_again(wrapped_first, nested):
    points, targets = torch.rand(25, 1), torch.randn(20)
    both = [ga.AffineKernel(matern(), ga.Pointwise(2.0)), kernels.RBFKernel()]
    first, second = both if wrapped_first else both[::-1]
    model = StockGP(points[:20], targets, constant(0), kernels.AdditiveKernel(first) if nested else first).eval()
    model(points[20:])
    if nested:
        model.covar_module.kernels[0] = second
    else:
        model.covar_module = second
    covariance = gram(second, points) if wrapped_first else 4 * gram(matern(), points)
    assert_posterior(model(points[20:]), *posterior_of(covariance, torch.zeros(25), targets, 0.05), 1e-6)


class Computing(StockGP):
    def forward(self, inputs):
        return MultivariateNormal(self.mean_module(inputs), self.operation(self.covar_module(inputs), inputs))


@pytest.mark.parametrize(
    "operation",
    [
        lambda matrix, inputs: matrix * 2,
        lambda matrix, inputs: matrix.add_jitter(1e-6),
        lambda matrix, inputs: matrix.mul(kernels.ConstantKernel().requires_grad_(False)(inputs)),
    ],
)
def test_fit_finds_the_scale_of_a_kernel_that_forward_computes_with(operation):
    points = 1e5 * torch.rand(40, 1)
    targets = (points[:, 0] / 1e4).sin() + 0.1 * torch.randn(40)
    own, plain = (
        kind(points, targets, constant(0), ga.AffineKernel(kernels.ScaleKernel(kernels.RBFKernel()), ga.Pointwise(2.0)))
        for kind in (Computing, StockGP)
    )
    own.operation = operation
    assert ga.fit(own).log_likelihood == pytest.approx(ga.fit(plain).log_likelihood, abs=0.01)

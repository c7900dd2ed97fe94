"""A user's own functions, likelihoods and float32 kernels in the ready models."""

import copy
import gc

import gpytorch
import pytest
import torch
from gpytorch import kernels, likelihoods

import gpytorch_affine as ga

from .oracle import assert_close, assert_posterior, constant, gram, log_likelihood, matern, regression
from .test_variational import grouped, randomised


class OwnKernel(kernels.Kernel):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, first, second, diag=False, **options):
        values = self.function(first).unsqueeze(-1) * self.function(second).unsqueeze(-2)
        return values * torch.exp(-torch.cdist(first, second))


class OwnMean(gpytorch.means.Mean):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, points):
        return self.function(points)


USES = {
    "scale": lambda f: {"kernel": ga.AffineKernel(matern(), ga.Pointwise(f))},
    "scale in a product": lambda f: {"kernel": matern() * ga.AffineKernel(matern(), ga.Pointwise(f))},
    "shift": lambda f: {"mean": ga.AffineMean(constant(0.3), ga.Pointwise(shift=f))},
    "kernel": lambda f: {"kernel": matern() + OwnKernel(f)},
    "mean": lambda f: {"mean": OwnMean(f)},
    "trend": lambda f: {"trend": f},
}
OBSERVED = {
    "averages": lambda: grouped(30, 10)[2],
    "differences": lambda: ga.AffineMap(torch.rand(11, 2), torch.eye(11).diff(dim=0)),
    "boxes": lambda: ga.maps.boxes(lower := torch.rand(10, 2), lower + 0.05),
}


@pytest.mark.parametrize(
    ("use", "rows"), [*((use, "averages") for use in USES), ("scale", "differences"), ("scale", "boxes")]
)
def test_a_change_inside_a_closure_is_solved_again(use, rows, factorised):
    state, observed, targets, query = {"slope": 1.0}, OBSERVED[rows](), torch.randn(10), torch.rand(4, 2)

    def build():
        parts = {"kernel": matern(), "mean": constant(0.3), **USES[use](lambda x: 1 + state["slope"] * x[..., 0])}
        return ga.ExactAffineGP(observed, targets, noise=0.05, **parts).eval()

    model = build()
    before, solves = model(query).mean, len(factorised)
    assert torch.equal(model(query).mean, before) and len(factorised) == solves
    state["slope"] = 3.0
    expected = build()(query)
    assert (expected.mean - before).abs().max() > 1e-3
    assert_posterior(model(query), expected.mean, expected.covariance_matrix)


@pytest.mark.parametrize("changed", ["amplitude", "place"])
def test_a_change_at_one_point_of_a_short_kernel_is_solved_again(changed):
    state, times = {"amplitude": 0.0, "place": 0.0}, torch.arange(1280.0) * 20
    times[150] = times[149] + 1

    class Local(gpytorch.kernels.Kernel):
        def forward(self, first, second, diag=False, **options):
            marks = [each[..., 0] == times[150] for each in (first, second)]
            x, y = (each[..., 0] + state["place"] * mark for each, mark in zip((first, second), marks, strict=True))
            a, b = (1 + state["amplitude"] * mark for mark in marks)
            values = a.unsqueeze(-1) * b.unsqueeze(-2) * torch.exp(-(x.unsqueeze(-1) - y.unsqueeze(-2)).abs())
            return values.diagonal(dim1=-2, dim2=-1) if diag else values

    def build():
        observed = ga.maps.total(times, torch.arange(1280) // 80)
        return ga.ExactAffineGP(observed, torch.ones(16), kernel=Local(), mean=constant(0), noise=0.05).eval()

    model = build()
    before = model(times[149:151]).mean
    state[changed] = 3.0
    expected = build()(times[149:151])
    assert (expected.mean - before).abs().max() > 1e-4
    assert_posterior(model(times[149:151]), expected.mean, expected.covariance_matrix)


@pytest.mark.parametrize("changed", ["targets", "targets in place", "noise", "ready noise", "outputs"])
def test_new_targets_and_closures_of_likelihoods_and_of_multi_output_kernels_are_solved_again(changed, factorised):
    state, points, query = {"noise": 1.0, "outputs": 1.0}, torch.rand(9, 1), torch.rand(4, 1)

    class Noise(gpytorch.likelihoods.MultitaskGaussianLikelihood):
        def _shaped_noise_covar(self, *args, **options):
            return super()._shaped_noise_covar(*args, **options) * state["noise"]

    class Outputs(gpytorch.kernels.MultitaskKernel):
        def forward(self, *args, **options):
            return super().forward(*args, **options) * state["outputs"]

    class Own(gpytorch.models.ExactGP):
        def forward(self, inputs):
            return gpytorch.distributions.MultitaskMultivariateNormal(0 * inputs.expand(-1, 2), self.kernel(inputs))

    model = Own(points, torch.randn(9, 2), Noise(2))
    model.kernel = Outputs(ga.AffineKernel(matern(), ga.Pointwise(2.0)), 2)
    if changed == "ready noise":
        kernel = gpytorch.kernels.MultitaskKernel(matern(), 2)
        model = ga.ExactAffineGP(points, model.train_targets, kernel=kernel, likelihood=Noise(2))
    before, solves = model.eval()(query).mean, len(factorised)
    assert torch.equal(model(query).mean, before) and len(factorised) == solves
    state[changed.removeprefix("ready ")] = 3.0
    if changed.startswith("targets"):
        model.train_targets = model.train_targets.neg_() if "in place" in changed else -model.train_targets
    posterior, expected = model(query), model.train().eval()(query)
    assert (expected.mean - before).abs().max() > 1e-3
    assert_posterior(posterior, expected.mean.flatten(), expected.covariance_matrix)


def test_a_variational_model_follows_a_closure():
    (_, _, observed, targets), query, gain = grouped(), torch.rand(4, 2), torch.tensor(1.0)
    kernel = ga.AffineKernel(matern(), ga.Pointwise(lambda x: gain * (1 + x[..., 0])))
    model = randomised(ga.VariationalAffineGP(observed, targets, kernel=kernel, mean=constant(0), inducing=8)).eval()
    before = model(query)
    mean, covariance = before.mean, before.covariance_matrix
    gain.mul_(2)
    assert_posterior(model(query), 2 * mean, 4 * covariance)


def tempered(kind):
    """The likelihood's class with half its expected log density. Up to a constant, that doubles the noise."""

    class Tempered(kind):
        def expected_log_prob(self, *args, **kwargs):
            return super().expected_log_prob(*args, **kwargs) / 2

    return Tempered


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (likelihoods.GaussianLikelihood, ()),
        (likelihoods.FixedNoiseGaussianLikelihood, (torch.linspace(0.1, 0.5, 15),)),
        (likelihoods.MultitaskGaussianLikelihood, (2,)),
    ],
)
@pytest.mark.parametrize("rows", [None, [7, 2, 3]])
def test_a_gaussian_subclass_has_its_own_expectation_called(kind, arguments, rows):
    (_, _, observed, targets), kernel = grouped(), matern()
    if kind is likelihoods.MultitaskGaussianLikelihood:
        targets, kernel = torch.randn(15, 2), kernels.MultitaskKernel(kernel, 2)
    targets[3] = torch.nan
    plain, own = (
        ga.VariationalAffineGP(observed, targets, kernel=kernel, likelihood=each(*arguments), inducing=8)
        for each in (kind, tempered(kind))
    )
    assert_close(own.elbo(rows), plain.elbo(rows) / 2)  # The divergence is 0 at the start.


def test_fit_maximises_a_gaussian_subclasss_own_expectation():
    (_, _, observed, targets), query, means = grouped(), torch.rand(4, 2), []
    for kind, noise in ((likelihoods.GaussianLikelihood, 0.2), (tempered(likelihoods.GaussianLikelihood), 0.1)):
        options = {"kernel": matern(), "mean": constant(0), "likelihood": kind()}
        options["likelihood"].noise = noise
        options = {name: part.requires_grad_(False) for name, part in options.items()}
        model = ga.VariationalAffineGP(observed, targets, inducing=8, learn_inducing_locations=False, **options)
        ga.fit(model)
        means.append(model(query).mean)
    assert_close(*means, 1e-6)


def test_an_own_expectation_for_several_outputs_needs_whole_rows():
    targets = torch.randn(15, 2)
    targets[3, 0], likelihood = torch.nan, tempered(likelihoods.MultitaskGaussianLikelihood)(2)
    model = ga.VariationalAffineGP(
        grouped()[2], targets, kernel=kernels.MultitaskKernel(matern(), 2), likelihood=likelihood, inducing=8
    )
    with pytest.raises(ValueError, match="expected whole rows"):
        model.elbo()


def test_copies_and_fantasies_outlive_their_models():
    points, targets, query = torch.rand(9, 2), torch.randn(9), torch.rand(4, 2)
    model = ga.ExactAffineGP(points[:6], targets[:6], kernel=matern(), mean=constant(0.3), noise=0.05).eval()
    copy.copy(model).set_train_data(points, targets, strict=False)
    model = copy.copy(model)
    for row in (6, 7, 8):
        gc.collect()
        model = model.get_fantasy_model(points[row : row + 1], targets[row : row + 1])
    assert_posterior(model(query), *regression(matern(), 0.3, points, torch.eye(9), targets, 0.05, query)[1:])


def test_a_copy_of_a_variational_model_trains():
    _, _, observed, targets = grouped()
    model = copy.copy(ga.VariationalAffineGP(observed, targets, inducing=8).eval()).train()
    objective = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(targets))
    gradients = [
        torch.autograd.grad(bound, list(model.variational_parameters()))[0]
        for bound in (len(targets) * objective(model(observed), targets), model.elbo())
    ]
    assert_close(*gradients)


STATEFUL = {
    "SGPR": lambda likelihood: kernels.InducingPointKernel(matern(), torch.rand(8, 2), likelihood),
    "SGPR in a product": lambda likelihood: matern() * STATEFUL["SGPR"](likelihood),
    "KISS-GP": lambda _: kernels.GridInterpolationKernel(kernels.RBFKernel(), 12, 2),
    "RFF": lambda _: kernels.RFFKernel(10, 2),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_a_float32_kernel_is_computed_in_float64(name):
    points = torch.rand(60, 2).float().double()  # KISS-GP lays its grid between corners in the kernel's own dtype.
    observed, targets = ga.maps.average(points, torch.arange(60) % 15), torch.randn(15)
    query, likelihood = 1.2 * torch.rand(4, 2), likelihoods.GaussianLikelihood()
    kernel, results = STATEFUL[name](likelihood).float(), []
    for dtype in (torch.float32, torch.float64):
        model = ga.ExactAffineGP(observed, targets, kernel=kernel.to(dtype), likelihood=likelihood.double()).train()
        results.append(torch.cat([log_likelihood(model).view(1), model.eval()(query).mean, model(query).variance]))
        assert next(kernel.parameters()).dtype == dtype
    assert_close(*results, 1e-11)


@pytest.mark.parametrize("training", [False, True])
def test_random_features_are_drawn_once_on_the_users_kernel(training):
    (points, matrix, observed, targets), query, kernel = grouped(), torch.rand(4, 2), kernels.RFFKernel(10)
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0.3), noise=0.05).train(training)
    if training:
        assert_close(model(query).covariance_matrix, gram(kernel, query))
    assert_posterior(model.eval()(query), *regression(kernel, 0.3, points, matrix, targets, 0.05, query)[1:])


class Tripled(ga.AffineKernel):
    def forward(self, *inputs, **options):
        return 3 * super().forward(*inputs, **options)


def test_a_subclass_of_affine_kernel_keeps_its_own_forward():
    (points, matrix, observed, targets), query = grouped(), torch.rand(4, 2)
    kernel = matern() + Tripled(matern(), ga.Pointwise(2.0))
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0.3), noise=0.05).eval()
    expected = regression(matern(outputscale=13 * 1.3), 0.3, points, matrix, targets, 0.05, query)
    assert_posterior(model(query), *expected[1:])


def test_a_mixture_of_rows_of_a_mixture():
    points, weight, outer = torch.rand(5, 2), torch.randn(2, 2), torch.randn(3, 1)
    block = ga.Block(rows := ga.AffineMap(points, output=1))
    inner = ga.AffineKernel(ga.AffineKernel(matern(), ga.Mixing(weight)), block)
    covariance = ga.AffineKernel(inner, ga.Mixing(outer))(block.inputs(rows)).to_dense()
    assert_close(covariance, torch.kron(weight[1].square().sum() * gram(matern(), points), outer @ outer.mT))

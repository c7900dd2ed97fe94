"""Run by test_botorch.py in a process of their own, since importing BoTorch changes GPyTorch's settings."""

import copy
import doctest

import gpytorch
import numpy as np
import pytest
import torch
from botorch import acquisition, fit_gpytorch_mll
from botorch.acquisition.multi_objective import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import KroneckerMultiTaskGP, MultiTaskGP, SingleTaskGP, SingleTaskVariationalGP
from botorch.models.transforms import Log, Normalize, Standardize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.mlls import ExactMarginalLogLikelihood

import gpytorch_affine as ga
from gpytorch_affine.botorch import BoTorchAffineGP

from ..oracle import assert_close, assert_posterior, assert_same_gradients, constant, matern, regression
from ..test_manual import pages, run

BOUNDS = torch.tensor([[0.0], [1.0]], dtype=torch.float64)


def hill(x):
    return (-30 * (x[..., 0] - 0.62).square()).exp()


def window(x):
    return ga.maps.boxes(x - 0.1, x + 0.1, 3)


def averaged(**options):
    observed = window(torch.linspace(0, 1, 9)[:, None])
    options = {"kernel": matern(2.5, 0.2), "mean": constant(0.3), "noise": 1e-3, **options}
    return BoTorchAffineGP(observed, observed.apply(hill(observed.points)), **options)


def with_pointwise(**options):
    x, transform = torch.linspace(0, 1, 9)[:, None], ga.Pointwise(lambda x: 1 + x[..., 0], 0.1)
    modules = {
        "mean_module": ga.AffineMean(constant(0), transform),
        "covar_module": ga.AffineKernel(matern(2.5), transform),
    }
    return SingleTaskGP(x, hill(x)[:, None], **modules, **options)


def fitted(model):
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def dense(model, query, maps=(), values=()):
    maps = [model.observed, *maps]
    matrix, targets = (
        torch.block_diag(*(each.matrix.to_dense() for each in maps)),
        torch.cat([model.train_targets, *values]),
    )
    points = torch.cat([each.points for each in maps])
    return regression(model.covar_module, 0.3, points, matrix, targets, 1e-3, query.points, query.matrix.to_dense())[1:]


@pytest.mark.parametrize("objective", [ga.AffineMap, window])
def test_the_posterior_and_its_gradient(objective):
    model, x = averaged(objective=objective), torch.rand(4, 3, 1, requires_grad=True)
    posterior, (mean, covariance) = model.posterior(x), dense(model, objective(x[2]))
    assert posterior.mean.shape == posterior.variance.shape == (4, 3, 1)
    assert (model.num_outputs, model.batch_shape) == (1, ())
    assert_same_gradients(
        posterior.mean[2] + posterior.distribution.covariance_matrix[2], mean[:, None] + covariance, [x]
    )
    assert_close(model.posterior(x, observation_noise=True).variance, posterior.variance + 1e-3)
    assert_close(model.posterior(x, observation_noise=x).variance, posterior.variance + x)


def test_several_outputs_with_every_argument():
    points, x, weights = torch.rand(8, 1), torch.rand(2, 3, 1), torch.tensor([2.0, 0.0, -1.0])
    data, kernel = (window(points), torch.randn(8, 3)), ga.AffineKernel(matern(), ga.Mixing(torch.randn(3, 2)))
    model, expected = BoTorchAffineGP(*data, kernel=kernel), ga.ExactAffineGP(*data, kernel=kernel).eval()(x)
    assert model.num_outputs == 3
    assert_close(model.posterior(x).variance, expected.variance)
    assert_close(model.posterior(x, [1]).mean, expected.mean[..., [1]])
    noisy = model.posterior(x, [2, 0], observation_noise=True)
    assert_close(noisy.variance, (expected.variance + model.likelihood.task_noises)[..., [2, 0]])
    assert noisy.rsample(torch.Size([5])).shape == (5, 2, 3, 2)

    total = ga.transform(expected, torch.kron(torch.eye(3), weights[None]))
    summed = BoTorchAffineGP(
        *data,
        kernel=kernel,
        objective=lambda x: 2 * ga.AffineMap(x, output=0) - ga.AffineMap(x, output=2),
        measurement=window,
    )
    assert summed.num_outputs == 1
    for posterior in (
        summed.posterior(x),
        model.posterior(x, posterior_transform=ScalarizedPosteriorTransform(weights)),
    ):
        assert_posterior(posterior.distribution, total.mean, total.covariance_matrix)
    for each in (model, summed):
        assert each.fantasize(x, SobolQMCNormalSampler(torch.Size([4]))).posterior(x).mean.shape == (
            4,
            2,
            3,
            each.num_outputs,
        )
    noisy_improvement = acquisition.qLogNoisyExpectedImprovement(
        model, points, posterior_transform=ScalarizedPosteriorTransform(weights)
    )
    assert noisy_improvement(x).isfinite().all()


def test_fantasies_of_measurements_and_their_gradient():
    model, x, query = averaged(measurement=window), torch.rand(2, 3, 1, requires_grad=True), torch.rand(4, 1)
    fantasy = model.fantasize(x, SobolQMCNormalSampler(torch.Size([5])))
    assert fantasy.batch_shape == (5, 2)
    mean, covariance = dense(model, ga.AffineMap(query), [window(x[1])], [fantasy.train_targets[3, 1, -3:]])
    posterior = fantasy.posterior(query)
    assert_same_gradients(
        posterior.mean[3, 1, :, 0] + posterior.variance[3, 1, :, 0], mean + covariance.diagonal(), [x], 1e-7
    )
    assert fantasy.fantasize(x, SobolQMCNormalSampler(torch.Size([6])), torch.ones(3, 1)).batch_shape == (6, 5, 2)
    with pytest.raises(ValueError, match=r"end in \(3, 1\)"):
        model.condition_on_observations(x, torch.zeros(3))


def test_fantasies_of_a_single_task_gp_and_their_gradient():
    model, x, query = with_pointwise(outcome_transform=None), torch.rand(2, 3, 1, requires_grad=True), torch.rand(4, 1)
    fantasy = model.fantasize(x, SobolQMCNormalSampler(torch.Size([5])))
    points = torch.cat([model.train_inputs[0], x[1]])
    targets, scales = fantasy.train_targets[3, 1] - 0.1, [(1 + each[:, 0]).diag() for each in (points, query)]
    _, mean, covariance = regression(
        matern(2.5), 0, points, scales[0], targets, model.likelihood.noise, query, scales[1]
    )
    posterior = fantasy.posterior(query)
    assert_same_gradients(
        posterior.mean[3, 1, :, 0] + posterior.variance[3, 1, :, 0], 0.1 + mean + covariance.diagonal(), [x], 1e-7
    )


ACQUISITIONS = {
    "LogEI": lambda model: acquisition.LogExpectedImprovement(model, 0.8),
    "qLogNEI": lambda model: acquisition.qLogNoisyExpectedImprovement(
        model, torch.linspace(0, 1, 9)[:, None], SobolQMCNormalSampler(torch.Size([32]))
    ),
    "qKG": lambda model: acquisition.qKnowledgeGradient(model, num_fantasies=4),
}


@pytest.mark.filterwarnings("ignore:Optimization failed")
@pytest.mark.parametrize("name", ACQUISITIONS)
@pytest.mark.parametrize("build", [averaged, lambda: averaged(objective=window, noise=None), with_pointwise])
def test_optimising_an_acquisition_finds_the_hill(name, build):
    function, q = ACQUISITIONS[name](fitted(build())), 1 if name == "LogEI" else 2
    options = {"maxiter": 12, "num_inner_restarts": 2, "raw_inner_samples": 16}
    options = options if name == "qKG" else {"maxiter": 12}
    best, value = optimize_acqf(function, BOUNDS, q, 2, 32, options, retry_on_optimization_warning=False)
    assert value.isfinite()
    assert (best - 0.62).abs().min() < 0.15


def test_the_default_kernel_allows_for_detail_within_a_window():
    line, lower = torch.linspace(0, 1, 120)[:, None], torch.arange(12.0)[:, None] / 12
    truth, query = hill(line) + 0.6 * torch.randn(120), torch.rand(3, 1, 1).requires_grad_()
    model = fitted(BoTorchAffineGP(ga.maps.boxes(lower, lower + 1 / 12), truth.view(12, 10).mean(-1), noise=0))
    posterior = model(line)
    assert ((posterior.mean - truth).abs() < 1.96 * posterior.stddev).double().mean() > 0.85
    assert (draw_matheron_paths(model, torch.Size([200]))(line).std(0) / posterior.stddev).mean() == pytest.approx(
        1, 0.2
    )
    improvement = acquisition.LogExpectedImprovement(model, 1.0)
    (slopes,) = torch.autograd.grad(improvement(query).sum(), query)
    assert_close(slopes.flatten(), (improvement(query + 1e-7) - improvement(query - 1e-7)) / 2e-7, 1e-4)


def test_fitting_by_botorchs_own_optimiser_and_storing():
    ours, theirs = (averaged(noise=0.01) for _ in range(2))
    fit_gpytorch_mll(
        ExactMarginalLogLikelihood(theirs.likelihood, theirs), optimizer_kwargs={"options": {"maxiter": 200}}
    )
    x = torch.rand(5, 1)
    ga.fit(ours, uncertainty=False)
    assert_close(theirs.posterior(x).mean, ours.posterior(x).mean, 1e-3)
    theirs.load_state_dict(fitted(ours).state_dict())
    assert torch.equal(copy.deepcopy(theirs).posterior(x).mean, ours.posterior(x).mean)


@pytest.mark.parametrize("wrap_mean", [True, False])
@pytest.mark.parametrize("outputs", [1, 2])
def test_standardising_totals_of_unequal_groups(wrap_mean, outputs):
    points, batch = torch.linspace(0, 1, 36)[:, None], torch.Size([2] * (outputs - 1))
    observed = ga.maps.total(points, torch.arange(8).repeat_interleave(torch.arange(1, 9))) + 50 * wrap_mean
    truth, block = torch.stack([100 + (4 * points[:, 0]).sin(), -5 + points[:, 0]])[:outputs], ga.Block(observed)
    mean = ga.AffineMean(gpytorch.means.ConstantMean(batch_shape=batch), block) if wrap_mean else None
    targets, kernel = observed.apply(truth).mT, ga.AffineKernel(matern(2.5, batch_shape=batch), block)
    model = SingleTaskGP(
        block.inputs(observed), targets, torch.full_like(targets, 0.1), covar_module=kernel, mean_module=mean
    )

    model.posterior(block.inputs(points))
    matrix, spread, level = (
        observed.matrix.to_dense(),
        model.outcome_transform.stdvs[0, 0],
        model.mean_module.level.flatten()[0],
    )
    noise = model.likelihood.noise.flatten()[0] * spread**2
    expected = regression(
        matern(2.5, 0.3, 1.3 * spread**2), level, points, matrix, targets[:, 0] - 50 * wrap_mean, noise, points
    )
    posterior = model.posterior(block.inputs(points))
    assert_close(posterior.mean[:, 0], expected[1], 1e-6)
    assert_close(posterior.variance[:, 0], expected[2].diagonal(), 1e-6)
    for each in (model, copy.deepcopy(model)):
        assert (each.posterior(block.inputs(points)).mean - truth.mT).abs().max() < 0.3


def test_a_zero_scale_keeps_its_shift_when_standardised():
    x, transform = torch.linspace(0, 1, 12)[:, None], ga.Pointwise(lambda x: (x[..., 0] - 0.3).relu(), 7.0)
    modules = {
        "mean_module": ga.AffineMean(constant(0), transform),
        "covar_module": ga.AffineKernel(matern(), transform),
    }
    model = fitted(SingleTaskGP(x, 7 + 50 * (x - 0.3).relu() * x.sin(), **modules))
    assert_close(model.posterior(torch.tensor([[0.1]])).mean, [[7.0]])


@pytest.mark.parametrize("option", [{"outcome_transform": Log()}, {"input_transform": Normalize(2, indices=[0])}])
def test_transforms_that_cannot_reach_a_map_are_refused(option):
    block = ga.Block(observed := window(torch.rand(4, 1)))
    with pytest.raises(ValueError, match="would not reach"):
        SingleTaskGP(block.inputs(observed), torch.rand(4, 1), covar_module=ga.AffineKernel(matern(), block), **option)


@pytest.mark.filterwarnings("ignore:Using an outcome transform")
@pytest.mark.parametrize("standardise", [False, True])
def test_a_variational_gp_on_totals(standardise):
    points = torch.linspace(0, 1, 40)[:, None]
    block = ga.Block(observed := ga.maps.total(points, (14 * points[:, 0].square()).long()))
    model = SingleTaskVariationalGP(
        block.inputs(observed),
        observed.apply(2 + hill(points))[:, None],
        mean_module=ga.AffineMean(constant(0), block),
        covar_module=ga.AffineKernel(matern(2.5), block),
        inducing_points=block.inputs(points[::5]),
        outcome_transform=Standardize(1) if standardise else None,
    )
    elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model.model, len(observed))
    fit_gpytorch_mll(elbo, optimizer_kwargs={"options": {"maxiter": 150}})
    assert (model.posterior(block.inputs(points)).mean[:, 0] - 2 - hill(points)).abs().max() < 0.45
    assert acquisition.LogExpectedImprovement(model, 2.5)(block.inputs(points[:, None])).isfinite().all()


def test_the_integral_of_a_single_task_gp():
    x = torch.rand(12, 1)
    model = fitted(SingleTaskGP(x, (3 * x).sin()))
    nodes, weights = (torch.from_numpy(each) for each in np.polynomial.legendre.leggauss(32))
    posterior, row = model.posterior((nodes[:, None] + 1) / 2).distribution, weights[None] / 2
    assert_posterior(ga.transform(posterior, row), row @ posterior.mean, row @ posterior.covariance_matrix @ row.mT)


def test_a_large_model_is_exact_under_botorchs_settings():
    points, targets, query = torch.rand(900, 2), torch.randn(900), torch.rand(3, 2)
    model = BoTorchAffineGP(points, targets, kernel=matern(), mean=constant(0), noise=1e-3)
    expected = regression(matern(), 0, points, torch.eye(900), targets, 1e-3, query)[1:]
    assert_posterior(model.posterior(query).distribution, *expected, 1e-6)


@pytest.mark.parametrize("how", ["assigned", "reused", "subclass"])
def test_standardising_however_the_prior_arrives(how):
    points = torch.linspace(0, 1, 36)[:, None]
    block = ga.Block(observed := ga.maps.total(points, torch.arange(8).repeat_interleave(torch.arange(1, 9))))
    data = block.inputs(observed), observed.apply(100 + points[:, 0])[:, None], torch.ones(8, 1)
    kernel, own = ga.AffineKernel(matern(), block), type("Own", (ga.AffineMean,), {})
    if how == "assigned":
        model = SingleTaskGP(*data)
        model.covar_module, model.mean_module = kernel, ga.AffineMean(constant(0), block)
    else:
        first = SingleTaskGP(*(each[:5] for each in data), covar_module=kernel)
        mean = first.mean_module if how == "reused" else own(constant(0), block)
        model = SingleTaskGP(*data, covar_module=kernel, mean_module=mean)
    assert (model.posterior(block.inputs(points)).mean - 100 - points).abs().max() < 1


def test_choosing_measurements_in_the_units_of_the_data():
    x, candidates = torch.rand(5, 1), torch.linspace(0, 1, 30)[:, None]
    picks = [
        ga.design.select(
            SingleTaskGP(x, unit * (6 * x).sin()), candidates, 5, target=candidates + 0.01, noise=0.01 * unit**2
        )
        for unit in (1, 1000)
    ]
    assert torch.equal(*picks)


def test_several_objectives(monkeypatch):
    # Otherwise BoTorch first compiles a C++ version of its own formula, for half a minute.
    monkeypatch.setattr(acquisition.multi_objective.logei, "_load_attempted", True, raising=False)
    x = torch.rand(6, 1)
    model = BoTorchAffineGP(window(x), torch.randn(6, 2), kernel=gpytorch.kernels.MultitaskKernel(matern(), 2))
    assert qLogNoisyExpectedHypervolumeImprovement(model, [-3.0, -3.0], x)(torch.rand(3, 1, 1)).isfinite().all()


@pytest.mark.parametrize("path", pages(with_botorch=True), ids=lambda path: path.name)
def test_the_manuals_examples_run(path):
    assert "ga" in run(path)


def test_the_docstrings_examples_run():
    failed, attempted = doctest.testmod(ga.botorch)
    assert attempted and not failed


def test_a_state_stored_with_a_plain_constant_mean_loads():
    block = ga.Block(observed := window(torch.rand(4, 1)))
    model = SingleTaskGP(block.inputs(observed), torch.rand(4, 1), covar_module=ga.AffineKernel(matern(), block))
    stored = {key.replace("base_mean.", ""): value for key, value in model.state_dict().items()}
    model.load_state_dict({**stored, "mean_module.raw_constant": torch.tensor(0.25)})
    assert model.mean_module.base_mean.constant == 0.25


def test_the_knowledge_gradient_has_the_right_slope_behind_an_input_transform():
    points = torch.rand(8, 1, dtype=torch.float64)
    kernel = ga.AffineKernel(matern(), ga.Pointwise(2.0))
    model = SingleTaskGP(
        points, hill(points)[:, None], covar_module=kernel, input_transform=Normalize(1, bounds=BOUNDS)
    )
    value = acquisition.qKnowledgeGradient(model.eval(), 4, SobolQMCNormalSampler(torch.Size([4]), seed=0))
    assert torch.autograd.gradcheck(value, torch.rand(1, 5, 1, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.filterwarnings("ignore::botorch.exceptions.InputDataWarning")
def test_fit_keeps_an_input_transform(dtype):
    inputs = torch.linspace(100, 300, 25, dtype=dtype)[:, None]
    model = SingleTaskGP(inputs, hill(inputs / 300)[:, None], input_transform=Normalize(1))
    for _ in range(2):
        assert ga.fit(model).converged
        assert_close(model.posterior(inputs + 2).mean[:-1, 0], hill((inputs[:-1] + 2) / 300), 0.02)
    assert model.train().train_inputs[0].equal(inputs)


@pytest.mark.parametrize("kind", ["outputs", "tasks"])
def test_fit_is_as_good_as_botorchs_on_several_outputs(kind):
    inputs = torch.rand(24, 1)
    values = torch.stack([hill(inputs), (5 * inputs[:, 0]).sin()], -1) + 0.05 * torch.randn(24, 2)
    if kind == "outputs":
        model = SingleTaskGP(inputs, values)
    else:
        tasks = torch.arange(24)[:, None] % 2
        model = MultiTaskGP(torch.cat([inputs, tasks], -1), values.gather(1, tasks), task_feature=1)

    def total(model):
        objective = ExactMarginalLogLikelihood(model.train().likelihood, model)
        return 24 * objective(model(*model.train_inputs), model.train_targets, *model.train_inputs).sum()

    theirs = copy.deepcopy(model)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(theirs.likelihood, theirs))
    result = ga.fit(model)
    assert_close(result.log_likelihood, total(model))
    assert result.log_likelihood > total(theirs) - 0.01


def test_a_kronecker_multitask_model_takes_an_affine_kernel():
    inputs, posteriors = torch.rand(12, 1), []
    scaled = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(0.5))
    scaled.outputscale = 4.0
    for kernel in (ga.AffineKernel(gpytorch.kernels.MaternKernel(0.5), ga.Pointwise(2.0)), scaled):
        torch.manual_seed(0)
        model = KroneckerMultiTaskGP(inputs, torch.cat([inputs, inputs.sin()], -1), data_covar_module=kernel)
        posteriors.append(model.posterior(inputs[:3] + 0.01))
    assert_close(posteriors[0].mean, posteriors[1].mean, 1e-6)
    assert_close(posteriors[0].variance, posteriors[1].variance, 1e-6)

"""BoTorch's tutorials with wrapped kernels and with ``BoTorchAffineGP``. Run by test_botorch.py, as ``cases.py`` is."""

from functools import partial

import gpytorch
import pytest
import torch
from botorch import acquisition
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.multi_objective.predictive_entropy_search import qMultiObjectivePredictiveEntropySearch
from botorch.acquisition.predictive_entropy_search import qPredictiveEntropySearch
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import get_optimal_samples
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelListGP, MultiTaskGP, PairwiseGP, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths, get_matheron_path_model
from gpytorch import kernels

import gpytorch_affine as ga
from gpytorch_affine.botorch import BoTorchAffineGP

from ..oracle import assert_close, constant, matern
from ..test_tutorials import Stock, WithBlock, WithPointwise
from .cases import BOUNDS, averaged, hill, window

X = torch.linspace(0, 1, 7, dtype=torch.float64)[:, None]


def single_task(kernel, inputs=X, values=None, mean=None):
    values = hill(X)[:, None] if values is None else values
    mean = mean or constant(0.3)
    return SingleTaskGP(inputs, values, torch.full_like(values, 1e-3), None, kernel, mean, outcome_transform=None)


def on_points(kind):
    """Models that equal `single_task(matern(2.5))`."""
    if kind == "ready":
        return BoTorchAffineGP(X, hill(X), kernel=matern(2.5), mean=constant(0.3), noise=1e-3)
    return single_task(ga.AffineKernel(matern(2.5, outputscale=1.3 / 4), ga.Pointwise(2.0)))


def seeded(count):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


OPTIMA = torch.tensor([[0.6], [0.7]], dtype=torch.float64)
ACQUISITIONS = {
    "lookahead": (lambda model: acquisition.qMultiStepLookahead(model, [1, 1], samplers=[seeded(2), seeded(2)]), 7),
    "predictive entropy": (lambda model: qPredictiveEntropySearch(model, OPTIMA, max_ep_iterations=2), 1),
    "joint entropy": (lambda model: qJointEntropySearch(model, OPTIMA, hill(OPTIMA)[:, None] + 0.2), 1),
    "max-value entropy": (lambda model: acquisition.qLowerBoundMaxValueEntropy(model, X + 0.05), 1),
    "integrated variance": (lambda model: acquisition.qNegIntegratedPosteriorVariance(model, X + 0.05), 2),
}


@pytest.mark.parametrize("name", ACQUISITIONS)
@pytest.mark.parametrize("kind", ["ready", "pointwise"])
def test_an_acquisition_is_that_of_the_stock_model(name, kind):
    (build, count), values = ACQUISITIONS[name], []
    centre, step = torch.rand(count, 1), 1e-6 * torch.randn(count, 1)
    designs = torch.stack([centre - step, centre, centre + step]).requires_grad_()
    for model in (on_points(kind), single_task(matern(2.5))):
        torch.manual_seed(1)
        values.append(build(model.eval())(designs))
    assert_close(*values, 1e-6)
    # The stock model's own gradient leaves out a fantasy's designs, unless `propagate_grads` is on.
    assert_close(2 * (torch.autograd.grad(values[0][1], designs)[0] * step).sum(), values[1][2] - values[1][0], 1e-4)


def on_rows(use, values=None):
    values = hill(X)[:, None] if values is None else values
    return SingleTaskGP(use.rows(X), values, covar_module=use.kernel(matern(2.5))).eval()


def optimised(use):
    bounds = torch.nn.functional.pad(BOUNDS, (0, use.extra))
    return optimize_acqf(acquisition.LogExpectedImprovement(on_rows(use), 0.8), bounds, 1, 2, 16)[1]


def constrained(use):
    model, first = (
        ModelListGP(on_rows(use), on_rows(use, X - 0.5)),
        acquisition.GenericMCObjective(lambda y, X: y[..., 0]),
    )
    improvement = acquisition.qLogNoisyExpectedImprovement(
        model, use.points(X), seeded(8), first, constraints=[lambda y: y[..., 1]]
    )
    return improvement(use.points(OPTIMA[:, None]))


def with_tasks(use):
    inputs, kernel = torch.cat([use.rows(X), torch.arange(7)[:, None] % 2], -1), use.kernel(matern(2.5))
    model = MultiTaskGP(inputs, hill(X)[:, None], -1, covar_module=kernel, outcome_transform=None)
    return model.posterior(use.points(OPTIMA)).mean


def preferences(use):
    kernel = kernels.ScaleKernel(use.kernel(kernels.RBFKernel()))
    model = PairwiseGP(use.rows(X), torch.tensor([[0, 1], [2, 3], [4, 1]]), covar_module=kernel)
    return model.posterior(use.points(OPTIMA)).mean


@pytest.mark.parametrize("tutorial", [optimised, constrained, with_tasks, preferences])
def test_botorchs_own_models_give_what_they_gave(tutorial):
    results = []
    for kind in (Stock, WithPointwise, WithBlock):
        torch.manual_seed(1)
        results.append(tutorial(kind()))
        assert_close(results[-1], results[0], 1e-4)


def assert_draws_of(draws, posterior):
    """The draws' means and variances are the posterior's, to within the errors of sampling and of the features."""
    assert ((draws.mean(0) - posterior.mean) / posterior.variance.sqrt()).abs().max() < 0.15
    assert (draws.var(0) / posterior.variance - 1).abs().max() < 0.25


def with_two_outputs(**options):
    kernel = ga.AffineKernel([matern(2.5), matern(1.5)], ga.Mixing([[1.0, 0.3], [-0.5, 1.0]]))
    return BoTorchAffineGP(window(X), torch.cat([X.sin(), X.cos()], -1), kernel=kernel, noise=1e-3, **options)


def fitted_to_boxes():
    model = BoTorchAffineGP(window(X), hill(X), objective=lambda x: ga.maps.boxes(x, x + 0.05))
    ga.fit(model)
    return model


PATHS = {
    "little noise": lambda: averaged(noise=1e-8, kernel=matern(2.5, 2.0), trend="linear", mean=None),
    "ensemble on boxes": fitted_to_boxes,
    "two outputs": with_two_outputs,
    "pointwise": lambda: SingleTaskGP(
        X, hill(X)[:, None], covar_module=kernels.ScaleKernel(ga.AffineKernel(matern(), ga.Pointwise(lambda x: 1 + x)))
    ),
    "sum": lambda: single_task(kernels.RBFKernel() + ga.AffineKernel(matern(0.5), ga.Pointwise(lambda x: x))),
}


@pytest.mark.parametrize("name", PATHS)
def test_paths_are_posterior_draws_with_gradients(name):
    model, designs = PATHS[name](), torch.linspace(-0.1, 1.1, 6)[:, None]
    assert_draws_of(get_matheron_path_model(model, torch.Size([1000]))(designs), model.posterior(designs))
    paths = draw_matheron_paths(model, torch.Size([2]))
    assert_close(paths(designs)[..., :2], paths(designs[:2]), 1e-3)
    assert name in ("sum", "ensemble on boxes") or torch.autograd.gradcheck(paths, designs[:2].requires_grad_())


def test_paths_of_a_single_task_gp_with_a_block():
    block = ga.Block(observed := ga.maps.total(torch.linspace(0, 1, 21), torch.arange(21) // 3))
    kernel, values = ga.AffineKernel(matern(2.5), block), 3 * hill(X)[:, None]
    model = SingleTaskGP(block.inputs(observed), values, torch.full_like(values, 1e-3), covar_module=kernel)
    paths = get_matheron_path_model(model, torch.Size([1000]))
    for query in (block.inputs(X + 0.03), block.inputs(window(X))):
        assert_draws_of(paths(query), model.posterior(query))


@pytest.mark.filterwarnings("ignore:Optimization failed")
@pytest.mark.parametrize("build", [averaged, lambda: on_points("pointwise")])
def test_thompson_sampling_finds_the_hill(build):
    model = build()
    best = optimize_acqf(PathwiseThompsonSampling(model), BOUNDS, 2, 2, 32, {"maxiter": 10})[0]
    optima = get_optimal_samples(model, BOUNDS, 3, raw_samples=32, num_restarts=2)[0]
    candidates = MaxPosteriorSampling(model)(torch.rand(40, 1), 2)
    assert (torch.cat([best, optima, candidates]) - 0.62).abs().max() < 0.12


def test_paths_need_a_spectrum():
    with pytest.raises(TypeError, match=r"PeriodicKernel.*MaxPosteriorSampling"):
        draw_matheron_paths(averaged(kernel=kernels.PeriodicKernel()), torch.Size([2]))


def test_a_subset_of_the_outputs():
    model, designs, values = with_two_outputs(measurement=window), torch.rand(2, 1), torch.randn(2, 1)
    second, whole = model.subset_output([1, 0]).subset_output([0]), model.posterior(designs)
    assert (second.num_outputs, model.num_outputs, averaged().subset_output([0]).num_outputs) == (1, 2, 1)
    assert_close(second.posterior(designs).variance, whole.variance[:, 1:])
    assert_close(model.subset_output([1, 0]).posterior(designs).mean, whole.mean.flip(-1))
    expected = model.condition_on_observations(designs, torch.cat([torch.nan * values, values], -1))
    assert_close(second.condition_on_observations(designs, values).posterior(X).mean, expected.posterior(X, [1]).mean)
    assert second.fantasize(designs, seeded(3), torch.ones(2, 1)).posterior(X).mean.shape == (3, 7, 1)
    with pytest.raises(ValueError, match="some of the 2 outputs"):
        model.subset_output([2])


def test_entropy_search_for_several_objectives_reads_each_outputs_own_covariance():
    model, designs = with_two_outputs(), torch.rand(3, 1, 1)
    apart = ModelListGP(model.subset_output([0]), model.subset_output([1]))
    search = partial(qMultiObjectivePredictiveEntropySearch, pareto_sets=OPTIMA[None], max_ep_iterations=2)
    assert_close(search(model)(designs), search(apart)(designs))


def test_train_inputs_are_the_centres_and_stand_for_the_rows():
    model = averaged()
    assert_close(model.train_inputs[0], torch.linspace(0, 1, 9)[:, None], 1e-4)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    assert_close(*(objective(model(each), model.train_targets) for each in (*model.train_inputs, model.observed)))

"""GPyTorch's tutorials, each with a stock kernel and with a wrapped one that should equal it.

``Pointwise`` has a scale function that is 1, and ``Block`` a map that puts reversed points back in order.
"""

import copy
from functools import cache

import gpytorch
import pytest
import torch
from gpytorch import distributions, kernels, likelihoods, means, mlls, models, variational
from gpytorch.models import deep_gps
from gpytorch.models.deep_gps import dspp
from torch import Size, nn

import gpytorch_affine as ga

from .oracle import assert_close

_random = torch.Generator().manual_seed(0)
X, QUERY, INDUCING = (torch.rand(count, 2, generator=_random, dtype=torch.float64) for count in (14, 5, 4))
Y, TWO = (3 * X).sin().sum(-1), Size([2])


class Stock:
    """The three places where a tutorial changes: its kernel, its mean and its inputs."""

    extra = 0  # Columns of the inputs.

    def kernel(self, base):
        return base

    mean = rows = points = kernel


class WithPointwise(Stock):
    def __init__(self):
        self.transform = ga.Pointwise(lambda x: 1 + 0 * x[..., 0])

    def kernel(self, base):
        return ga.AffineKernel(base, self.transform)

    def mean(self, base):
        return ga.AffineMean(base, self.transform)


class WithBlock(WithPointwise):
    extra = 1

    def __init__(self):
        self.transform = ga.Block()

    def points(self, x):
        return self.transform.inputs(x)

    def rows(self, x):
        return self.transform.inputs(ga.AffineMap(x.flip(-2), torch.eye(x.shape[-2]).flip(0)))


class Exact(models.ExactGP):
    def __init__(self, use, kernel, likelihood=None, mean=None, x=X, y=Y, output=distributions.MultivariateNormal):
        super().__init__(use.rows(x), y, likelihood or likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = use.mean(mean or means.ConstantMean()), use.kernel(kernel)
        self.output = output

    def forward(self, x):
        return self.output(self.mean_module(x), self.covar_module(x))


def train(model, objective):
    """Two steps of gradient ascent."""
    for _ in range(2):
        model.train().zero_grad()
        objective().sum().backward()
        for parameter in model.parameters():
            parameter.data += 0 if parameter.grad is None else 0.1 * parameter.grad
    return model.eval()


def trained(model, kind=mlls.ExactMarginalLogLikelihood):
    objective = kind(model.likelihood, model)
    return train(model, lambda: objective(model(*model.train_inputs), model.train_targets))


def exact(use, kernel, query=QUERY, **options):
    return trained(Exact(use, kernel, **options))(use.points(query))


def rbf(batch_shape=()):
    return kernels.ScaleKernel(kernels.RBFKernel(batch_shape=Size(batch_shape)), batch_shape=Size(batch_shape))


TUTORIALS = {}


def tutorial(function):
    TUTORIALS[function.__name__] = function


@tutorial
def regression_with_priors_saved_and_loaded(use):
    kernel = kernels.MaternKernel(lengthscale_prior=gpytorch.priors.GammaPrior(3, 6))
    model, fresh = trained(Exact(use, kernel)), Exact(use, copy.deepcopy(kernel).initialize(lengthscale=1.0))
    fresh.load_state_dict(model.state_dict())
    with gpytorch.settings.fast_pred_var():
        return fresh.eval().likelihood(fresh(use.points(QUERY)))


@tutorial
def metrics(use):
    model = trained(Exact(use, rbf()))
    predicted, truth = model.likelihood(model(use.points(QUERY))), QUERY[:, 0]
    scores = ("negative_log_predictive_density", "mean_standardized_log_loss", "quantile_coverage_error")
    return torch.stack([getattr(gpytorch.metrics, name)(predicted, truth) for name in scores])


@tutorial
def leave_one_out_objective(use):
    return trained(Exact(use, rbf()), mlls.LeaveOneOutPseudoLikelihood)(use.points(QUERY))


@tutorial
def spectral_mixture(use):
    kernel = kernels.SpectralMixtureKernel(2, ard_num_dims=2)
    kernel.initialize_from_data(X, Y)
    return exact(use, kernel)


@tutorial
def spectral_delta(use):
    return exact(use, kernels.SpectralDeltaKernel(2, 8))


@tutorial
def uncertain_inputs_by_a_distributional_kernel(use):
    x = torch.stack([X[:, 0], torch.full((14,), -3.0)], -1)
    return exact(use, kernels.GaussianSymmetrizedKLKernel(), x=x, query=x[:4] + torch.tensor([0.01, 0]))


@tutorial
def dirichlet_classification(use):
    likelihood = likelihoods.DirichletClassificationLikelihood((Y > 1.4).long(), learn_additional_noise=True).double()
    targets, mean = likelihood.transformed_targets.double(), means.ConstantMean(batch_shape=TWO)
    return exact(use, rbf(TWO), likelihood=likelihood, y=targets, mean=mean)


@tutorial
def batches(use):
    likelihood, mean = likelihoods.GaussianLikelihood(batch_shape=TWO), means.ConstantMean(batch_shape=TWO)
    return exact(use, rbf(TWO), likelihood=likelihood, mean=mean, x=torch.stack([X, X.square()]), y=Y.expand(2, -1))


@tutorial
def sgpr(use):
    likelihood = likelihoods.GaussianLikelihood()
    kernel = kernels.InducingPointKernel(rbf(), INDUCING.clone(), likelihood)
    with gpytorch.settings.sgpr_diagonal_correction(False):
        return exact(use, kernel, likelihood=likelihood).mean


@tutorial
def kiss_gp(use):
    return exact(use, kernels.ScaleKernel(kernels.GridInterpolationKernel(kernels.RBFKernel(), 8, 2, [(0, 1)] * 2)))


@tutorial
def grid_regression(use):
    grid = [torch.linspace(0, 1, 4)] * 2
    x = gpytorch.utils.grid.create_data_from_grid(grid)
    return exact(use, kernels.GridKernel(kernels.RBFKernel(), grid), x=x, y=x.sum(-1))


@tutorial
def additive_structure(use):
    class Additive(kernels.Kernel):
        def __init__(self):
            super().__init__()
            self.base = kernels.RBFKernel(batch_shape=TWO)

        batch_shape = Size()

        def forward(self, x1, x2, diag=False, **options):
            each = self.base(x1.mT.unsqueeze(-1), x2.mT.unsqueeze(-1)).to_dense()
            values = gpytorch.utils.sum_interaction_terms(each, max_degree=2, dim=-3)
            return values.diagonal(dim1=-2, dim2=-1) if diag else values

    return exact(use, Additive())


@tutorial
def additive_structure_in_forward(use):
    class Additive(Exact):
        def forward(self, x):
            each = self.covar_module(x.mT.unsqueeze(-1))
            return self.output(self.mean_module(x), each.sum(dim=-3))

    return trained(Additive(use, rbf(TWO)))(QUERY)


@tutorial
def deep_kernel_learning(use):
    class Deep(kernels.Kernel):
        def __init__(self):
            super().__init__()
            self.features = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))
            self.features.append(gpytorch.utils.grid.ScaleToBounds(-1.0, 1.0))
            self.base = kernels.GridInterpolationKernel(rbf(), 8, 2, [(-1, 1)] * 2)

        def forward(self, x1, x2, **options):
            return self.base(self.features(x1), self.features(x2), **options)

    return exact(use, Deep())


@tutorial
def multitask(use):
    return exact(
        use,
        kernels.MultitaskKernel(kernels.RBFKernel(), 2),
        mean=means.MultitaskMean(means.ConstantMean(), 2),
        likelihood=likelihoods.MultitaskGaussianLikelihood(2),
        y=X.sin(),
        output=distributions.MultitaskMultivariateNormal,
    )


@tutorial
def batch_independent_outputs(use):
    def output(*moments):
        return distributions.MultitaskMultivariateNormal.from_batch_mvn(distributions.MultivariateNormal(*moments))

    mean, likelihood = means.ConstantMean(batch_shape=TWO), likelihoods.MultitaskGaussianLikelihood(2)
    return exact(use, rbf(TWO), mean=mean, likelihood=likelihood, y=X.sin(), output=output)


@tutorial
def hadamard_multitask(use):
    class Hadamard(Exact):
        def forward(self, x, tasks):
            return self.output(self.mean_module(x), self.covar_module(x).mul(self.task_module(tasks)))

    model = Hadamard(use, kernels.RBFKernel())
    model.task_module = kernels.IndexKernel(2)
    model.train_inputs += (torch.arange(14)[:, None] % 2,)
    return trained(model)(use.points(QUERY), torch.ones(5, 1, dtype=torch.long))


@tutorial
def model_list(use):
    model = models.IndependentModelList(Exact(use, rbf()), Exact(use, rbf(), x=X[:6], y=Y[:6]))
    objective = mlls.SumMarginalLogLikelihood(model.likelihood, model)
    train(model, lambda: objective(model(*model.train_inputs), model.train_targets))
    return model(use.points(QUERY), use.points(QUERY))[1]


@tutorial
def torchscript(use):
    class Moments(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = trained(Exact(use, rbf()))

        def forward(self, x):
            return (posterior := self.model(x)).mean + posterior.variance

    module = Moments().requires_grad_(False)
    with torch.no_grad(), gpytorch.settings.trace_mode(), gpytorch.settings.fast_pred_var():
        module(use.points(QUERY))
        return torch.jit.trace(module, use.points(QUERY))(use.points(QUERY + 0.1))


class Sparse(models.ApproximateGP):
    def __init__(self, use, strategy=variational.VariationalStrategy, belief=None, batch=(), outer=None):
        belief = (belief or variational.CholeskyVariationalDistribution)(4, Size(batch), mean_init_std=0.0)
        inner = strategy(self, use.points(INDUCING), belief)
        super().__init__(outer(inner) if outer else inner)
        self.mean_module, self.covar_module = (
            use.mean(means.ConstantMean(batch_shape=Size(batch))),
            use.kernel(rbf(batch)),
        )

    def forward(self, x):
        return distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def sparse(use, likelihood=None, y=Y, kind=mlls.VariationalELBO, **options):
    model, inputs, batch = Sparse(use, **options), use.rows(X), [9, 2, 3, 12]
    objective = kind(likelihood or likelihoods.GaussianLikelihood(), model, len(y))
    train(objective, lambda: objective(model(inputs[batch]), y[batch]))
    return model(use.points(QUERY))


SPARSE = {
    "svgp": {},
    "predictive_log_likelihood": {"kind": mlls.PredictiveLogLikelihood},
    "natural_gradients": {"belief": variational.NaturalVariationalDistribution},
    "mean_field": {"belief": variational.MeanFieldVariationalDistribution},
    "classification": {"likelihood": likelihoods.BernoulliLikelihood(), "y": (Y > 1.4).double()},
}
TUTORIALS |= {name: lambda use, options=options: sparse(use, **options) for name, options in SPARSE.items()}


@tutorial
def linear_model_of_coregionalisation(use):
    likelihood = likelihoods.MultitaskGaussianLikelihood(2)
    return sparse(use, likelihood, X, batch=[3], outer=lambda inner: variational.LMCVariationalStrategy(inner, 2, 3))


@tutorial
def orthogonally_decoupled(use):
    def outer(inner):
        belief = variational.DeltaVariationalDistribution(5, mean_init_std=0.0)
        return variational.OrthogonallyDecoupledVariationalStrategy(inner, use.points(QUERY / 2), belief)

    return sparse(use, outer=outer)


@tutorial
def nearest_neighbours(use):
    class Model(Sparse):
        def __init__(self):
            belief = variational.MeanFieldVariationalDistribution(14)
            strategy = variational.NNVariationalStrategy(self, use.rows(X), belief, k=3, training_batch_size=14)
            models.ApproximateGP.__init__(self, strategy)
            self.mean_module, self.covar_module = use.mean(means.ZeroMean()), use.kernel(kernels.MaternKernel())

    model = Model()
    objective, strategy = mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, 14), model.variational_strategy
    train(objective, lambda: objective(strategy(None), Y[strategy.current_training_indices]))
    return model(use.points(QUERY))


@tutorial
def latent_variables(use):
    model = Sparse(use, batch=[2])
    model.latents = nn.Parameter(X.clone())
    objective = mlls.VariationalELBO(likelihoods.GaussianLikelihood(batch_shape=TWO), model, 14)
    return train(objective, lambda: objective(model(use.rows(model.latents)), X.mT.sin())).model.latents


def layer(use, outputs, kind=deep_gps.DeepGPLayer, **options):
    class Layer(kind):
        def __init__(self):
            batch = Size([outputs] if outputs else [])
            belief = variational.CholeskyVariationalDistribution(4, batch, mean_init_std=0.5)
            strategy = variational.VariationalStrategy(self, use.points(INDUCING), belief)
            mean = means.LinearMean(2, batch)
            super().__init__(strategy, 2 + use.extra, outputs, **options)
            self.mean_module, self.covar_module = use.mean(mean), use.kernel(rbf(batch))

        forward = Sparse.forward

    return Layer()


@tutorial
def deep_gp(use):
    class Deep(deep_gps.DeepGP):
        def __init__(self):
            super().__init__()
            self.hidden, self.last = layer(Stock(), 2), layer(use, None)

        def forward(self, x, inputs):
            hidden = self.hidden(x)
            return self.last(inputs(torch.distributions.Normal(hidden.mean, hidden.stddev).rsample()), are_samples=True)

    model = Deep()
    objective = mlls.DeepApproximateMLL(mlls.VariationalELBO(likelihoods.GaussianLikelihood(), model, 14))
    train(objective, lambda: objective(model(X, use.rows), Y))
    return model(QUERY, use.points)


@tutorial
def deep_sigma_point_process(use):
    class Deep(dspp.DSPP):
        def __init__(self):
            super().__init__(3)
            self.hidden = layer(Stock(), 2, dspp.DSPPLayer, num_quad_sites=3)
            self.last = layer(use, None, dspp.DSPPLayer, num_quad_sites=3)
            self.last.quad_sites.data[:, :2] = INDUCING[:3] - 0.5

        def forward(self, x, inputs):
            hidden = self.hidden(x)
            if not use.extra:
                return self.last(hidden)
            sites = hidden.mean + hidden.stddev * self.last.quad_sites[:, None, :-1]
            return self.last.variational_strategy(inputs(sites))

    model = Deep()
    torch.manual_seed(0)
    objective = mlls.DeepPredictiveLogLikelihood(likelihoods.GaussianLikelihood(), model, 14)
    train(objective, lambda: objective(model(X, use.rows), Y))
    return model(QUERY, use.points)


@tutorial
def derivatives(use):
    return exact(
        use,
        kernels.ScaleKernel(kernels.RBFKernelGrad()),
        mean=means.ConstantMeanGrad(),
        likelihood=likelihoods.MultitaskGaussianLikelihood(3),
        y=torch.randn(14, 3),
        output=distributions.MultitaskMultivariateNormal,
    )


@cache
def result_of(name, kind):
    torch.manual_seed(0)
    result = TUTORIALS[name](kind())
    return [result] if isinstance(result, torch.Tensor) else [result.mean, result.variance]


# What cannot work, and what its error says to use.
REFUSED = {
    ("additive_structure_in_forward", WithBlock): "inside the base kernel",
    ("nearest_neighbours", WithBlock): "expected a VariationalStrategy",
    ("torchscript", WithBlock): "state_dict",
    ("derivatives", WithPointwise): "maps.derivative",
    ("derivatives", WithBlock): "maps.derivative",
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*(faiss|deprecated|Pyro)")
@pytest.mark.parametrize("kind", [WithPointwise, WithBlock])
@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorial_gives_what_it_gave(name, kind):
    if (name, kind) in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name, kind]):
            result_of(name, kind)
        return
    for expected, actual in zip(result_of(name, Stock), result_of(name, kind), strict=True):
        assert_close(actual, expected, 1e-4)

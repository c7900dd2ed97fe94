"""Likelihoods that hold data for each row, through gaps and minibatches."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels, likelihoods, mlls
from torch.distributions import Binomial, Categorical, Normal

import gpytorch_affine as ga

from .oracle import assert_close, assert_same_gradients, constant, gram, indicator, matern

POINTS, GROUPS = torch.linspace(0, 6, 40, dtype=torch.float64), torch.arange(40) // 2  # As many rows as Hermite nodes.
OBSERVED, RNG = ga.maps.average(POINTS, GROUPS), np.random.default_rng(0)
TRIALS = RNG.integers(200, 900, 20)
POSITIVES = RNG.binomial(TRIALS, OBSERVED.apply(POINTS.sin()).sigmoid().numpy()).astype(float)


class Trials(likelihoods._OneDimensionalLikelihood):
    def __init__(self, trials, as_buffer=True):
        super().__init__()
        if as_buffer:
            self.register_buffer("trials", torch.tensor(trials))
        else:
            self.trials = trials

    def forward(self, latent):
        return Binomial(torch.as_tensor(self.trials), logits=latent)


class Censored(likelihoods.GaussianLikelihood):
    """Known detection limits, and a learned bias, for each row. The expectation is taken at the mean, to be short."""

    def __init__(self, limits):
        super().__init__()
        self.limits, self.bias = limits, torch.nn.Parameter(torch.linspace(0, 1, len(limits)))

    def expected_log_prob(self, target, latent):
        normal = Normal(latent.mean + self.bias, self.noise.sqrt())
        return torch.where(target > self.limits, normal.log_prob(target), normal.cdf(self.limits).log())


class Ordinal(likelihoods._OneDimensionalLikelihood):
    """Its classes happen to be as many as the rows."""

    def __init__(self):
        super().__init__()
        self.centres, self.sharpness = torch.linspace(-2, 2, 20), torch.linspace(1, 3, 20)

    def forward(self, latent):
        return Categorical(logits=-self.sharpness[:, None] * (latent.unsqueeze(-1) - self.centres) ** 2)


def model_of(likelihood, targets=POSITIVES, observed=OBSERVED, **options):
    options = {"kernel": matern(lengthscale=1.5), "mean": constant(0.2), "inducing": POINTS[::4]} | options
    return ga.VariationalAffineGP(observed, targets, likelihood=likelihood, **options)


@pytest.mark.parametrize(
    ("likelihood", "targets"),
    [
        (Trials(TRIALS), POSITIVES),
        (Trials(TRIALS, as_buffer=False), POSITIVES),
        (Censored(torch.linspace(-1, 1, 20)).double(), RNG.normal(size=20)),
        (Ordinal(), RNG.integers(20, size=20).astype(float)),
    ],
)
def test_a_minibatch_with_a_gap_takes_its_own_rows_data(likelihood, targets):
    model = model_of(likelihood.double(), np.where(np.arange(20) == 3, np.nan, targets))
    terms = likelihood.expected_log_prob(torch.tensor(targets), model(OBSERVED))  # q(u) is still the prior.
    assert_same_gradients(model.elbo([17, 3, 5, 17]), 5 * terms[[17, 5, 17]].sum(), model.parameters(), 1e-6)


def test_a_fit_reaches_the_mode_and_never_reads_a_gap():
    seen = torch.arange(20) != 11
    trials, positives = (np.where(seen, each, np.nan) for each in (TRIALS, POSITIVES))
    frozen = {"kernel": matern(lengthscale=1.5).requires_grad_(False), "mean": constant(0).requires_grad_(False)}
    model = model_of(Trials(trials), positives, inducing=None, **frozen)
    assert ga.fit(model, progress=False).converged
    matrix = indicator(GROUPS, average=True)
    precision = (matrix @ gram(model.covar_module, POINTS[:, None]) @ matrix.T).inverse()
    mode, counts, sizes = torch.zeros(20).double(), torch.tensor(POSITIVES) * seen, torch.tensor(TRIALS) * seen
    for _ in range(20):
        shares = mode.sigmoid()
        curvature = precision + (sizes * shares * (1 - shares)).diag()
        mode = mode + torch.linalg.solve(curvature, counts - sizes * shares - precision @ mode)
    assert_close(model(OBSERVED).mean, mode, 0.01)


def test_several_data_sets_and_outputs():
    whole = model_of(Trials(TRIALS))
    split = model_of([Trials(TRIALS[:8]), Trials(TRIALS[8:])], np.split(POSITIVES, [8]), [OBSERVED[:8], OBSERVED[8:]])
    rows = [12, 2, 9]
    objective = mlls.VariationalELBO(split.likelihood, split, num_data=20)
    assert_close(20 * objective(split(split.observed[rows]), split.train_targets[rows]), whole.elbo(rows), 1e-7)
    kernel, targets = kernels.MultitaskKernel(matern(), 2).double(), np.column_stack([POSITIVES, POSITIVES // 2])
    for trials in (TRIALS[:, None], np.column_stack([TRIALS, TRIALS + 5])):
        model = model_of(Trials(trials), targets, kernel=kernel)
        terms = model.likelihood.double().expected_log_prob(torch.tensor(targets), model(OBSERVED))
        assert_close(model.elbo(rows), terms[rows].sum() * 20 / 3, 1e-7)


class Closure(likelihoods._OneDimensionalLikelihood):
    def forward(self, latent):
        return Binomial(torch.tensor(TRIALS), logits=latent)


@pytest.mark.parametrize(
    ("likelihood", "targets", "message"),
    [
        (Trials(TRIALS[1:]), POSITIVES, "of length 20"),
        (Closure(), POSITIVES, "as a buffer"),
        (Trials(TRIALS), np.where(np.arange(20) == 6, 901, POSITIVES), "impossible at index 6"),
        (Trials(TRIALS[::-1].copy()), pd.Series(POSITIVES)[::-1], "reordered"),
    ],
)
def test_data_that_cannot_be_matched_are_refused(likelihood, targets, message):
    with pytest.raises(ValueError, match=message):
        model_of(likelihood, targets)


def test_a_series_of_trials_is_matched_by_label():
    positives, order = np.where(np.arange(20) == 3, np.nan, POSITIVES), np.random.default_rng(1).permutation(20)
    trials = pd.Series(TRIALS).iloc[order]
    given = Trials(trials, as_buffer=False)
    labelled = ga.VariationalAffineGP(OBSERVED, pd.Series(positives)[::-1], likelihood=given, inducing=POINTS[::8])
    plain = ga.VariationalAffineGP(OBSERVED, positives, likelihood=Trials(TRIALS), inducing=POINTS[::8])
    assert_close(labelled.elbo([7, 3, 12]), plain.elbo([7, 3, 12]))
    assert given.trials is trials

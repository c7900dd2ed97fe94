"""Detail within the rows of a variational model: rows as inducing values, and a term that inducing points omit."""

import functools

import gpytorch
import pytest
import torch

import gpytorch_affine as ga
from gpytorch_affine._inference.variational import Whitened

from .oracle import assert_close, assert_posterior, gram, indicator
from .test_inducing import coverage
from .test_lifecycle import STORED

DAYS = torch.arange(360.0).double()
MONTHS = ga.maps.average(DAYS, DAYS // 20)
_GENERATOR = torch.Generator().manual_seed(0)
_DETAIL = torch.randn(362, generator=_GENERATOR, dtype=torch.float64).unfold(0, 3, 1).sum(-1) / 2
TRUTH = (DAYS / 50).sin() + 0.5 * _DETAIL


def assert_same(posterior, expected, tolerance):
    assert_posterior(posterior, expected.mean, expected.covariance_matrix, tolerance)


@functools.cache
def fitted_state():
    model = monthly()
    result = ga.fit(model)
    assert result.converged
    assert_close(model.elbo(), result.log_likelihood, 1e-9)
    return model.state_dict()


def monthly(state=None, kind=ga.VariationalAffineGP, **options):
    targets = MONTHS.apply(TRUTH).index_fill(0, torch.tensor(3), torch.nan)
    model = kind(MONTHS, targets, noise=1e-4, **options)
    if state is not None:
        model.load_state_dict(state)
    return model.eval()


def test_a_few_wide_rows_get_the_exact_models_error_bars():
    model, exact = monthly(fitted_state()), monthly(kind=ga.ExactAffineGP)
    ga.fit(exact)
    assert_same(model(DAYS[::9]), exact(DAYS[::9]), 1e-3)
    assert coverage(model(DAYS), TRUTH) > 0.92
    objective = gpytorch.mlls.VariationalELBO(model.likelihood, model.train(), 18)
    assert_close(18 * objective(model(model.observed[[9, 2]]), model.train_targets[[9, 2]]), model.elbo([9, 2]), 1e-6)


def test_new_rows_return_the_posterior_to_the_inducing_points():
    model = monthly(fitted_state()).train()
    points = model.variational_strategy.inducing_points.detach()
    before, halves = model(points), ga.maps.average(DAYS, DAYS // 10)
    model.set_train_data(halves, halves.apply(TRUTH), strict=False)
    assert_same(model(points), before, 1e-3)
    model.load_state_dict(ga.VariationalAffineGP(MONTHS, MONTHS.apply(TRUTH), noise=1.0).state_dict())
    assert model.elbo().isfinite()


@pytest.mark.parametrize("groups", [DAYS // 40, (DAYS + 7) % 360 // 20])
def test_the_state_of_other_rows_is_refused(groups):
    other = ga.maps.average(DAYS, groups)
    model = ga.VariationalAffineGP(other, other.apply(TRUTH), noise=1e-4)
    before = model.elbo()
    with pytest.raises(ValueError, match="18 other rows"):
        model.load_state_dict(fitted_state())
    assert model.elbo() == before


def test_a_stored_state_of_rows_loads():
    stored = torch.load(STORED / "inducing_rows.pt", weights_only=True)
    assert_posterior(monthly(stored["state"])(DAYS[::40]), stored["mean"], stored["covariance"], 1e-7)


def test_a_binomial_likelihood_allows_for_detail():
    class Binomial(gpytorch.likelihoods._OneDimensionalLikelihood):
        def forward(self, latent):
            return torch.distributions.Binomial(4000, logits=latent)

    positives = torch.distributions.Binomial(4000, logits=MONTHS.apply(TRUTH)).sample()
    model = ga.VariationalAffineGP(MONTHS, positives, likelihood=Binomial())
    assert ga.fit(model, uncertainty=False).converged
    assert coverage(model(DAYS), TRUTH) > 0.9


def test_inducing_boxes_are_refined_as_an_exact_models_are():
    starts = torch.arange(6.0).double()
    boxes, options = ga.maps.boxes(starts, starts + 1), {"noise": 1e-4}
    model, exact = (kind(boxes, starts.sin(), **options) for kind in (ga.VariationalAffineGP, ga.ExactAffineGP))
    for each in (model, exact):
        each.covar_module.requires_grad_(False)
        each.mean_module.requires_grad_(False)
    assert ga.fit(model).converged
    for query in (starts + 0.3, ga.maps.boxes(starts / 2, starts / 2 + 1)):
        assert_same(model(query), exact.eval()(query), 1e-3)


def test_evidence_is_carried_to_another_prior():
    def posterior(factor, level):
        covariance = (torch.eye(4) + factor.mT * precisions @ factor).inverse()
        return covariance @ factor.mT @ (precisions * (targets - level)), torch.linalg.cholesky(covariance)

    precisions, (targets, shift) = 9 * torch.rand(4), torch.randn(2, 4)
    first, second = torch.randn(2, 4, 4).tril(-1) + torch.eye(4)
    carried = Whitened(first, *posterior(first, 0)).under(second, shift)
    for found, expected in zip(carried[1:], posterior(second, shift), strict=True):
        assert_close(found, expected, 1e-9)


def test_inducing_points_leave_the_detail_at_its_prior(large_draws):
    def fitted():
        return ga.VariationalAffineGP(MONTHS, MONTHS.apply(TRUTH), inducing=20, learn_inducing_locations=False)

    model, loaded = fitted(), fitted()
    assert ga.fit(model).converged
    posterior = model(DAYS)
    assert coverage(posterior, TRUTH) > 0.85
    assert abs(((posterior.rsample((50,)) - posterior.mean) / posterior.stddev).var() - 1) < 0.1
    loaded.load_state_dict(model.state_dict())
    assert_same(loaded(DAYS[:9]), model(DAYS[:9]), 1e-9)
    _, member = model.ensemble.of(model)[0]
    with_detail = member._conditioned(detached=True).at(MONTHS.rows())
    detail = member.covar_module.fine_variance * gram(member.covar_module.fine_kernel, DAYS[:, None])
    member.covar_module.raw_fine_variance = torch.tensor(-torch.inf)
    mean, covariance = member._conditioned(detached=True).at(MONTHS.rows())
    matrix = indicator((DAYS // 20).long(), True)
    assert_close(with_detail[0], mean, 1e-9)
    assert_close(with_detail[1].to_dense(), covariance.to_dense() + matrix @ detail @ matrix.mT, 1e-6)

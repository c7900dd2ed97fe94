"""Leaving groups of rows out, and recovering merged rows."""

import copy

import pandas as pd
import pytest
import torch

import gpytorch_affine as ga

from .oracle import assert_close, conditional, constant, gram, indicator, matern


@pytest.mark.parametrize(
    ("outputs", "trend", "solver"), [(None, None, "auto"), (2, "linear", "auto"), (None, None, "cg")]
)
def test_leaving_groups_out_is_conditioning_without_them(outputs, trend, solver):
    points, targets = torch.rand(12, 1), torch.randn(12, outputs or 1).squeeze(-1)
    targets.view(-1)[3], groups = torch.nan, torch.tensor([-1, 5, 5, 2, 2, 2, -1, 0, 7, 7, 2, 9])
    kernel = matern() if outputs is None else ga.AffineKernel(matern(), ga.Mixing(torch.randn(2, 2)))
    options = {"kernel": kernel, "noise": 0.1, "trend": trend, "mean": constant(0.3)}
    with ga.settings.solver_route(solver):
        left_out = ga.ExactAffineGP(points, targets, **options).leave_one_out(groups)
    assert torch.equal(left_out.mean.isnan(), targets.isnan())
    for group in groups.unique():
        others = targets.index_fill(0, (groups == group).nonzero()[:, 0], torch.nan)
        posterior, scored = (
            ga.ExactAffineGP(points, others, **options).eval()(points),
            others.isnan() & ~targets.isnan(),
        )
        assert_close(left_out.mean[scored], posterior.mean[scored], 1e-4 if solver == "cg" else 1e-7)
        assert_close(left_out.variance[scored], posterior.variance[scored] + 0.1, 1e-4 if solver == "cg" else 1e-7)


def test_groups_of_rows_that_determine_each_other():
    options = {"kernel": matern(1.5, 1.0), "mean": constant(0), "noise": 0}
    left_out = ga.ExactAffineGP([0, 1, 0, 2, 1], [1, 2, 1, 5, 2], **options).leave_one_out(list("abacd"))
    expected = ga.ExactAffineGP([1, 2], [2, 5], **options).eval()([0, 0])
    assert_close(left_out.mean[[0, 2]], expected.mean, 1e-5)
    assert_close(left_out.variance[[0, 2]], expected.variance, 1e-5)
    assert left_out.variance[[1, 4]].max() < 1e-8


def test_a_group_without_which_the_trend_is_unknown_has_no_prediction():
    left_out = ga.ExactAffineGP([0, 1, 2, 3], [1, 2, 1, 5], trend="linear").leave_one_out([0, 0, 0, 1])
    assert left_out.mean.isnan().tolist() == left_out.variance.isinf().tolist() == [True, True, True, False]


def test_groups_are_matched_by_label_and_checked():
    model = ga.ExactAffineGP(ga.maps.average(torch.rand(8), list("aabbccdd")), [1.0, 2, 4, 3])
    shuffled = pd.Series(["x", "y", "y", "x"], index=list("cbda"))
    assert_close(model.leave_one_out(shuffled).mean, model.leave_one_out([0, 1, 0, 1]).mean)
    with pytest.raises(ValueError, match="one label for each of 4 rows"):
        model.leave_one_out([0, 1])
    with pytest.raises(ValueError, match="no label for row 2"):
        model.leave_one_out([0, 1, None, 1])


def test_merged_rows_are_recovered_by_conditioning_on_their_means():
    points, targets, noise = torch.rand(12, 1), torch.randn(12), 0.1 + torch.rand(12)
    kernel, mean, groups = matern().requires_grad_(False), constant(0.3).requires_grad_(False), torch.arange(12) % 4
    targets[11], groups[10] = torch.nan, 9
    recovered = ga.recover_merged(ga.ExactAffineGP(points, targets, kernel=kernel, mean=mean, noise=noise), groups)
    merging, marginal = indicator(groups[:11], average=True), (gram(kernel, points) + noise.diag())[:11, :11]
    given = marginal @ merging.mT, merging @ marginal @ merging.mT, merging @ (targets[:11] - 0.3)
    mean, covariance = conditional(0.3, marginal, *given)
    assert_close(recovered.mean[:10], mean[:10])
    assert_close(recovered.variance[:10], covariance.diagonal()[:10])
    assert recovered.mean[10:].isnan().all()


def test_merging_shows_a_kernel_that_is_too_smooth_and_changes_nothing():
    days = torch.arange(512.0)
    rows = ga.maps.average(days, days // 4)
    targets = rows.apply(20 * (days / 40).sin() + torch.randn(512))
    smooth = ga.ExactAffineGP(rows, targets, kernel=matern(2.5), noise=0)
    before = copy.deepcopy(smooth.state_dict())
    assert ga.recover_merged(smooth).standardised.std() > 2
    assert all(torch.equal(value, before[name]) for name, value in smooth.state_dict().items())
    assert 0.6 < ga.recover_merged(ga.ExactAffineGP(rows, targets, noise=0)).standardised.std() < 1.6


def test_merging_takes_outputs_and_data_sets():
    points, kernel = torch.rand(16, 2), ga.AffineKernel(matern(), ga.Mixing(torch.eye(2))).requires_grad_(False)
    both = ga.recover_merged(ga.ExactAffineGP(points, torch.randn(16, 2), kernel=kernel))
    assert_close(both.residuals.sum(0) + 1, torch.ones(2))
    sets = [points[:8], points[8:]], [torch.randn(8), 100 + torch.randn(8)]
    apart = ga.recover_merged(ga.ExactAffineGP(*sets, kernel=matern(), noise=[None, 1.0]))
    assert_close(apart.residuals.view(2, 8).sum(1) + 1, torch.ones(2))
    with pytest.raises(ValueError, match="3 complete rows merge into 1"):
        ga.recover_merged(ga.ExactAffineGP([0, 1, 2], [1, 2, 3]))

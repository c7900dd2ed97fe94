"""``design.select`` against brute force."""

import gpytorch
import pandas as pd
import pytest
import torch

import gpytorch_affine as ga

from .oracle import StockGP, constant, gram, matern


def brute_force(covariance, targets, noise, count):
    """Greedy picks from a dense covariance of the target's values and then the candidates', (rows, outputs)."""
    places, picks = targets + torch.arange(noise.numel()).view(noise.shape), []

    def left_after(rows):
        chosen = places[rows].flatten()
        cross, marginal = covariance[:targets, chosen], covariance[chosen][:, chosen] + noise[rows].flatten().diag()
        return -(cross @ torch.linalg.pinv(marginal, rtol=1e-12, hermitian=True) @ cross.mT).trace()

    for _ in range(count):
        picks.append(min((row for row in range(len(noise)) if row not in picks), key=lambda r: left_after([*picks, r])))
    return picks


GRID = ga.Grid(torch.linspace(0, 1, 7), torch.linspace(1, 0, 8))
CANDIDATES = {
    "points": lambda: ga.AffineMap(torch.rand(25, 2)),
    "averages": lambda: ga.maps.boxes(corner := torch.rand(25, 2), corner + 0.3 * torch.rand(25, 2), 2),
    "rays": lambda: ga.maps.rays(GRID, torch.rand(25, 2), torch.rand(25, 2)),
}


@pytest.mark.parametrize("kind", CANDIDATES)
@pytest.mark.parametrize("target", [ga.AffineMap(GRID), ga.maps.pool(GRID, (7, 4))])
@pytest.mark.parametrize("memory", [2**30, 30_000])
def test_picks_match_brute_force(kind, target, memory):
    observed, candidates, noise = ga.maps.rays(GRID, *torch.rand(2, 5, 2)), CANDIDATES[kind](), 0.05 * torch.rand(25)
    model, everything = (
        ga.ExactAffineGP(observed, torch.randn(5), kernel=matern(), noise=0.1),
        ga.stack([observed, target, candidates]),
    )
    matrix = everything.matrix.to_dense()
    prior = (matrix @ gram(matern(), everything.points) @ matrix.mT).detach()
    posterior = prior[5:, 5:] - prior[5:, :5] @ torch.linalg.solve(prior[:5, :5] + 0.1 * torch.eye(5), prior[:5, 5:])
    with ga.settings.memory_limit(memory):
        picks = ga.design.select(model, candidates, 8, target=target, noise=noise)
    assert picks.tolist() == brute_force(posterior, len(target), noise[:, None], 8)
    assert model.training


@pytest.mark.parametrize("kind", ["trend", "variational", "outputs", "own", "fantasy", "no data", "tiny"])
def test_every_kind_of_model(kind):
    points, targets, target, candidates = torch.rand(6, 1), torch.randn(6), torch.rand(9, 1), torch.rand(14, 1)
    model = {
        "trend": lambda: ga.ExactAffineGP(points, targets, trend="linear"),
        "variational": lambda: ga.VariationalAffineGP(points, targets),
        "outputs": lambda: ga.ExactAffineGP(
            points, torch.randn(6, 2), kernel=gpytorch.kernels.MultitaskKernel(matern(), 2)
        ),
        "own": lambda: StockGP(
            points, targets, constant(0), ga.AffineKernel(matern(), ga.Pointwise(lambda x: x[..., 0]))
        ),
        "fantasy": lambda: ga.ExactAffineGP(points[:4], targets[:4]).get_fantasy_model(points[4:], targets[4:]),
        "no data": lambda: ga.ExactAffineGP(points, targets * torch.nan),
        "tiny": lambda: ga.ExactAffineGP(points, 1e-6 * targets),
    }[kind]().eval()
    covariance = model(torch.cat([target, candidates])).covariance_matrix.detach()
    outputs = len(covariance) // 23
    noise = covariance.diagonal().mean() * torch.rand(14, outputs)
    picks = ga.design.select(model, candidates, 6, target=target, noise=noise.squeeze(-1))
    assert picks.tolist() == brute_force(covariance, 9 * outputs, noise, 6)


def test_noise_free_candidates_that_add_nothing_come_last():
    model = ga.ExactAffineGP([0.0, 1.0], [1, 2], kernel=matern(), noise=0)
    candidates = torch.tensor([0.0, 0.5, 0.5, 1.0, 0.2, 0.2, 3.0])
    picks = ga.design.select(model, candidates, 7, target=torch.linspace(0, 1, 30), noise=0)
    assert candidates[picks[:3]].tolist() == [0.5, 0.2, 3.0]
    assert sorted(picks.tolist()) == list(range(7))


def test_picks_stay_right_when_little_variance_is_left():
    kernel, target, candidates = gpytorch.kernels.RBFKernel(), torch.rand(10, 1), torch.rand(30, 1)
    model = ga.ExactAffineGP([9.0], [0], kernel=kernel, noise=1).eval()
    covariance = model(torch.cat([target, candidates])).covariance_matrix
    picks = ga.design.select(model, candidates, 5, target=target, noise=1e-9)
    assert picks.tolist() == brute_force(covariance, 10, torch.full((30, 1), 1e-9), 5)


@pytest.mark.parametrize(
    ("count", "noise", "message"),
    [(4, 0.1, "from 0 to 3"), (1.5, 0.1, "whole number"), (1, -1, "negative"), (1, torch.eye(3) + 1, "independent")],
)
def test_bad_input_is_named(count, noise, message):
    with pytest.raises(ValueError, match=message):
        ga.design.select(ga.ExactAffineGP([0, 1], [1, 2]), [0.1, 0.2, 0.3], count, target=[0.5], noise=noise)


def test_noise_is_matched_by_label():
    model, candidates = ga.ExactAffineGP([0, 1], [1, 2]), ga.maps.average([0.4, 0.5], ["a", "b"])
    assert ga.design.select(model, candidates, 1, target=[0.5], noise=pd.Series({"b": 9, "a": 0})).tolist() == [0]

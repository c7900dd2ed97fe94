"""Run by torchrun for test_ranks.py: each rank saves what it computes alone and with the other."""

import os
import sys
from unittest import mock

import gpytorch
import torch

import gpytorch_affine as ga
from gpytorch_affine._routes.tiles.loop import TileLoop
from gpytorch_affine._support import memory

memory.tile_size = lambda device: 8
evaluate_panel, panels = TileLoop._panels, []
TileLoop._panels = lambda *arguments: panels.append(1) or evaluate_panel(*arguments)


def with_gradients(value, model):
    return [value.detach(), *torch.autograd.grad(value, list(model.parameters()))]


def results():
    torch.manual_seed(0)
    points, groups, targets = torch.rand(60, 2), torch.arange(60) % 13, torch.randn(13)
    found = {}
    for name, kernel, weights in [
        ("radial", None, None),
        ("any kernel", gpytorch.kernels.RQKernel(), None),
        ("learned map", None, torch.nn.Parameter(torch.rand(60))),
    ]:
        observed = ga.maps.average(points, groups, weights)
        model = ga.ExactAffineGP(observed, targets, kernel=kernel)
        objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        panels.clear()
        found[name] = with_gradients(objective(model(observed), targets), model)
        found[f"{name} panels"] = len(panels)
    found["posterior"] = [model.eval()(points).mean.detach(), model(points).variance.detach()]
    with ga.settings.solver_route("cg"):
        found["cg"] = [model(points).mean.detach()]

    with ga.settings.covariance_route("summation"), mock.patch.object(memory, "tile_size", lambda device: 512):
        line, weights = torch.rand(300, 1), torch.nn.Parameter(torch.rand(300))
        model = ga.ExactAffineGP(observed := ga.maps.total(line, torch.arange(300) % 13, weights), targets)
        objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        found["summation"] = [*with_gradients(objective(model(observed), targets), model), model.eval()(line).mean]

    observed = ga.maps.total(points, groups)
    counts = torch.poisson(observed.apply((3 * points[:, 0]).exp()))
    for model in (
        ga.VariationalAffineGP(observed, targets, inducing=30),
        ga.PoissonAffineGP(observed, counts, inducing=5),
    ):
        for parameter in model.variational_parameters():
            parameter.data.add_(0.1 * torch.randn_like(parameter))
        for rows in (None, [4, 1, 9], [2]):
            found[f"{type(model).__name__} {rows}"] = with_gradients(model.elbo(rows), model)
    model = ga.VariationalAffineGP(points, points.sum(-1).sin() + 0.1 * torch.randn(60), inducing=4)
    found["fit"] = [torch.tensor(ga.fit(model, batch_size=3, max_steps=8).log_likelihood), model(points).mean]
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel())
    model = ga.VariationalAffineGP(points, (6 * points).sin().sum(-1), kernel=kernel, noise=0.01, inducing=16)
    model.variational_strategy.is_automatic = True
    result = ga.fit(model, uncertainty=False, max_steps=2)
    found["grown fit"] = [torch.tensor(result.log_likelihood), model(points).mean]
    found["exact fit"] = fit_with_other_rounding()
    return found


def fit_with_other_rounding():
    """As on ranks with different numbers of threads, but on any machine."""

    class Rounded(gpytorch.means.ConstantMean):
        def forward(self, points):
            return super().forward(points) + 1e-11 * rank * points[:, 0].cos()

    torch.manual_seed(0)
    points = torch.rand(32, 2)
    targets = (4 * points).sin().sum(-1) + 0.001 * torch.randn(32)
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=2))
    result = ga.fit(ga.ExactAffineGP(points, targets, kernel=kernel, mean=Rounded()), max_steps=8)
    return [torch.tensor(result.log_likelihood), kernel.base_kernel.lengthscale.detach()]


def fit_other_points():
    torch.manual_seed(0)
    model = ga.ExactAffineGP(points := torch.rand(60, 2), torch.randn(60))
    model.set_train_data(points + rank)
    ga.fit(model)


def error_of(work):
    try:
        work()
    except (ValueError, RuntimeError) as error:
        return str(error)


def step(seed):
    torch.manual_seed(seed)
    return ga.ExactAffineGP(torch.rand(60, 2), torch.zeros(60)).eval()([[0.0, 0.0]]).mean


torch.set_default_dtype(torch.float64)
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
saved = {"alone": results()} if rank == 0 else {}
with ga.share_work():
    saved["shared"] = results()
    saved["different data"] = error_of(lambda: step(rank))
    saved["different points"] = error_of(fit_other_points)
    torch.save(saved, f"{sys.argv[1]}/{rank}.pt")
    if rank == 1:
        os._exit(0)  # Without a word to the other, and with a status that lets torchrun leave it running.
    torch.save(error_of(lambda: step(0)), f"{sys.argv[1]}/after_death.pt")

"""What a model keeps between predictions never outlives a change."""

import pickle
from functools import partial

import gpytorch
import pytest
import torch
from torch.nn import Parameter

import gpytorch_affine as ga

from .oracle import (
    StockGP,
    assert_close,
    assert_posterior,
    assert_same_gradients,
    conditional,
    constant,
    gram,
    matern,
    regression,
)
from .test_fantasies import random_map

EITHER_MODEL = pytest.mark.parametrize("drop_in", [False, True])


def build(drop_in, observed, targets, kernel):
    """A model in eval mode, and what turns a query into its inputs."""
    if not drop_in:
        model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0.3), noise=0.05)
        return model.eval(), lambda query: query
    block = ga.Block(observed)
    prior = ga.AffineMean(constant(0.3), block), ga.AffineKernel(kernel, block)
    return StockGP(block.inputs(observed), targets, *prior).eval(), block.inputs


def dense(kernel, observed, targets, query):
    return regression(kernel, 0.3, observed.points, observed.matrix.to_dense(), targets, 0.05, query)[1:]


CHANGES = {
    "in place, unseen by autograd": lambda base: base.raw_lengthscale.data.add_(0.5),
    "new storage": lambda base: setattr(base.raw_lengthscale, "data", torch.zeros(1, 1)),
    "new parameter": lambda base: setattr(base, "raw_lengthscale", Parameter(torch.ones(1, 1))),
    "new constraint": lambda base: base.register_constraint("raw_lengthscale", gpytorch.constraints.Interval(1, 2)),
    "plain attribute": lambda base: setattr(base, "nu", 0.5),
}


@EITHER_MODEL
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reaches_the_next_prediction_and_no_earlier_one(drop_in, gradients, change):
    observed, targets, query, kernel = random_map(6), torch.randn(6), torch.rand(5, 2), matern()
    model, encode = build(drop_in, observed, targets, kernel)
    with torch.set_grad_enabled(gradients):
        earlier, expected = model(encode(query)), dense(kernel, observed, targets, query)
        CHANGES[change](kernel.base_kernel)
        assert_posterior(model(encode(query)), *dense(kernel, observed, targets, query))
        assert_posterior(earlier, *expected)


@EITHER_MODEL
def test_nothing_is_solved_again_without_a_change(drop_in, factorised):
    targets = torch.randn(6).index_fill(0, torch.tensor(2), torch.nan)
    model, encode = build(drop_in, random_map(6), targets, matern())
    for gradients in (False, True, False):
        with torch.set_grad_enabled(gradients):
            assert model.eval()(encode(random_map(3))).variance.shape == (3,)
    assert factorised == [5]


@EITHER_MODEL
@pytest.mark.parametrize("first", [torch.no_grad, torch.inference_mode])
def test_gradients_to_a_query_after_a_prediction_without_them(drop_in, first):
    observed, targets, query, base = random_map(6), torch.randn(6), torch.rand(5, 2), matern()
    model, encode = build(drop_in, observed, targets, ga.AffineKernel(base, ga.Pointwise(lambda x: 1 + x[..., 0])))
    with first():
        model(encode(query))
    query.requires_grad_()
    matrix = observed.matrix.to_dense() * (1 + observed.points[:, 0])
    cross = (1 + query[:, :1]) * gram(base, query, observed.points) @ matrix.mT
    marginal = matrix @ gram(base, observed.points) @ matrix.mT + 0.05 * torch.eye(6)
    expected = 0.3 + cross @ torch.linalg.solve(marginal, targets - 0.3 * observed.matrix.to_dense().sum(-1))
    assert_same_gradients(model(encode(query)).mean, expected, [query])


@EITHER_MODEL
def test_a_fantasy_shares_nothing_that_can_change(drop_in):
    shared = matern(lengthscale_prior=gpytorch.priors.GammaPrior(2.0, 3.0))
    shared.base_kernel.raw_lengthscale.requires_grad_(False)
    model, encode = build(drop_in, random_map(6), torch.randn(6), shared + shared)
    shared.notes = {"tried": [1.0]}
    model(encode(torch.rand(2, 2)))
    fantasy = model.get_fantasy_model(encode(torch.rand(2, 2)), torch.randn(2))

    first, second = (fantasy.covar_module.base_kernel if drop_in else fantasy.covar_module).kernels
    assert first is second
    assert first.notes == shared.notes and first.notes["tried"] is not shared.notes["tried"]
    assert first.base_kernel._constraints["raw_lengthscale_constraint"] is first.base_kernel.raw_lengthscale_constraint
    assert [hook.hook.__self__ for hook in first._load_state_dict_pre_hooks.values()] == [first]
    assert not first._forward_hooks and first._forward_hooks is not shared._forward_hooks
    assert [each.requires_grad for each in fantasy.parameters()] == [each.requires_grad for each in model.parameters()]
    assert [name for name, *_ in fantasy.named_priors()] == [name for name, *_ in model.named_priors()]
    before = {name: value.clone() for name, value in model.state_dict().items()}
    fantasy.load_state_dict({name: value + 1 for name, value in fantasy.state_dict().items()})
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


class Restless(torch.nn.Module):
    """A scale that replaces its buffer and keeps its result at each call, as BoTorch's transforms and hooks do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.tensor([1.0, 2.0]))

    def forward(self, points):
        self.weights, self.latest = self.weights.clone(), 1 + points @ self.weights
        return self.latest


@EITHER_MODEL
def test_a_part_that_keeps_its_results_is_no_change(drop_in, factorised):
    model, encode = build(drop_in, random_map(6), torch.randn(6), ga.AffineKernel(matern(), ga.Pointwise(Restless())))
    for rows in (1, 2, 3):
        model(encode(torch.rand(rows, 2)))
    assert factorised == [6]


class Tripled(ga.AffineKernel):
    def forward(self, *inputs, **options):
        return 3 * super().forward(*inputs, **options)


def learned_block():
    block = ga.Block(observed := ga.AffineMap(torch.rand(12, 2), Parameter(torch.randn(6, 12))))
    return ga.AffineKernel(matern(), block), block.inputs(observed), block.inputs


OWN_KERNELS = {
    "stock": lambda: (ga.AffineKernel(matern(), ga.Pointwise(2.0)), torch.rand(6, 2), torch.clone),
    "subclass": lambda: (Tripled(matern(), ga.Pointwise(2.0)), torch.rand(6, 2), torch.clone),
    "weights drawn on first use": lambda: (
        ga.AffineKernel(gpytorch.kernels.RFFKernel(20), ga.Pointwise(2.0)),
        torch.rand(6, 2),
        torch.clone,
    ),
    "lazy network": lambda: (
        ga.AffineKernel(matern(), ga.Pointwise(torch.nn.LazyLinear(1))),
        torch.rand(6, 2),
        torch.clone,
    ),
    "learned map": learned_block,
}


@pytest.mark.parametrize("name", OWN_KERNELS)
@pytest.mark.parametrize("first", [torch.no_grad, torch.enable_grad])
def test_your_own_model_predicts_alike_with_and_without_gradients(name, first, factorised):
    kernel, inputs, encode = OWN_KERNELS[name]()
    model, query = StockGP(inputs, torch.randn(6), constant(0), kernel).eval(), encode(torch.rand(4, 2))
    with first():
        posteriors = [model(query)]
    with torch.no_grad():
        posteriors += [model(query), pickle.loads(pickle.dumps(model))(query)]
        joint = kernel(torch.cat([inputs, query])).to_dense()
    posteriors.append(model(query))
    assert factorised == [6]
    marginal = joint[:6, :6] + 0.05 * torch.eye(6)
    for posterior in posteriors:
        assert_posterior(posterior, *conditional(0, joint[6:, 6:], joint[6:, :6], marginal, model.train_targets))


def test_a_change_after_a_refused_query():
    observed, targets, query, kernel = random_map(6), torch.randn(6), torch.rand(5, 2), matern()
    model, encode = build(True, observed, targets, kernel)
    with pytest.raises(ValueError, match="whole numbers"):
        model(encode(query).index_fill(0, torch.tensor(0), torch.nan))
    kernel.base_kernel.lengthscale = 2.0
    assert_posterior(model(encode(query)), *dense(kernel, observed, targets, query))


@EITHER_MODEL
def test_a_replaced_function_is_a_change(drop_in):
    observed, targets, query = random_map(6), torch.randn(6), torch.rand(5, 2)
    first, second = (ga.AffineKernel(matern(), ga.Pointwise(partial(each, dim=-1))) for each in (torch.sum, torch.prod))
    (model, encode), (fresh, _) = (build(drop_in, observed, targets, kernel) for kernel in (first, second))
    model(encode(query))
    first.transform.scale = second.transform.scale
    assert_close(model(encode(query)).mean, fresh(encode(query)).mean)


def test_a_models_own_attributes_are_followed():
    observed, targets, query, base = random_map(6), torch.randn(6), torch.rand(5, 2), matern()
    kernel = ga.AffineKernel(base, ga.Pointwise(lambda x: model.size * torch.ones(len(x))))
    model = ga.ExactAffineGP(observed, targets, kernel=kernel, mean=constant(0.3), noise=0.05).eval()
    for model.size in (1.0, 2.0):
        assert_posterior(model(query), *dense(matern(outputscale=1.3 * model.size**2), observed, targets, query))


def test_a_fantasy_keeps_other_uses_of_the_first_targets():
    model, encode = build(True, random_map(6), targets := torch.randn(6), matern())
    model.first_targets = targets
    model(encode(torch.rand(2, 2)))
    assert torch.equal(model.get_fantasy_model(encode(torch.rand(2, 2)), torch.ones(2)).first_targets, targets)


def test_a_gap_in_one_stacked_map_stays_out_of_the_others():
    values = ga.stack([ga.AffineMap([0, 1], [[1, 1]]), [2, 3]]).apply([1, 1, torch.nan, 7])
    assert values.nan_to_num(-1).tolist() == [2, -1, 7]

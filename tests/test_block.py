"""How long a ``Block`` remembers maps, maps with a batch, and the usual slips."""

import copy
import pickle
import weakref
from functools import partial

import gpytorch
import pytest
import torch
from gpytorch import variational
from gpytorch.models.deep_gps import DeepGPLayer

import gpytorch_affine as ga

from .oracle import StockGP, assert_close, assert_posterior, assert_same_gradients, constant, gram, matern, regression

POINTS, MATRIX, TARGETS = (
    torch.linspace(0, 1, 6)[:, None].double(),
    torch.eye(6)[:4].cumsum(1).double(),
    torch.arange(4.0),
)


def model_of(block, inputs):
    return StockGP(
        inputs, TARGETS.double(), ga.AffineMean(constant(0.3), block), ga.AffineKernel(matern(), block)
    ).eval()


def ask(model, block, count=12):
    """Predicts for new maps, and returns weak references to their functionals."""
    asked = []
    for _ in range(count):
        asked.append(weakref.ref((query := ga.AffineMap(POINTS, torch.rand(2, 6))).rows()))
        assert model(block.inputs(query)).mean.isfinite().all()
    return asked


def test_maps_that_were_asked_are_forgotten_but_none_that_is_in_use():
    block, weights = ga.Block(), torch.rand(3, 6)
    model = model_of(block, torch.cat([block.inputs(ga.AffineMap(POINTS, row[None])) for row in MATRIX]))
    own = block.inputs(ga.AffineMap(POINTS, weights))
    unread = block.inputs(ga.AffineMap(POINTS, weights)).clone()
    copied = block.inputs(ga.AffineMap(POINTS, weights)).clone()
    of_kept_map = block.inputs(kept := ga.AffineMap(POINTS, weights))
    for inputs in (own, copied, of_kept_map):
        model(inputs)
    of_kept_map = of_kept_map.clone()
    del inputs
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = regression(matern(), 0.3, POINTS, MATRIX, TARGETS, 0.05, POINTS, weights)[1:]
    assert_posterior(copies[1](own), *expected)
    del copies

    assert sum(each() is not None for each in ask(model, block, 24)) <= 10
    for inputs in (own, unread, copied, of_kept_map, block.inputs(kept)):
        assert_posterior(model(inputs), *expected)


def test_forgotten_inputs_raise_and_a_fantasy_keeps_its_rows():
    block = ga.Block(observed := ga.AffineMap(POINTS, MATRIX))
    model, inputs = model_of(block, block.inputs(observed)), block.inputs(ga.AffineMap(POINTS, MATRIX[:1]))
    model(inputs)
    inputs = inputs.clone()
    ask(model, block)
    with pytest.raises(ValueError, match="has forgotten"):
        model(inputs)
    fantasy = model.get_fantasy_model(block.inputs(ga.AffineMap(POINTS, torch.ones(1, 6))), torch.ones(1))
    ask(model, block)
    data = torch.cat([MATRIX, torch.ones(1, 6)]), torch.cat([TARGETS, torch.ones(1)])
    assert_posterior(fantasy(block.inputs(POINTS)), *regression(matern(), 0.3, POINTS, *data, 0.05, POINTS)[1:])


def test_numbers_are_used_again_once_they_run_out():
    block = ga.Block()
    mean = ga.AffineMean(constant(1), block)
    block._numbering.stop = 2**24 - 30
    for scale in range(1, 30):
        assert_close(mean(block.inputs(scale * ga.AffineMap(POINTS.float()[:2]))), [scale] * 2)


class Layer(DeepGPLayer):
    def __init__(self, block, outputs):
        batch_shape, inducing = torch.Size([outputs] if outputs else []), block.inputs(torch.rand(4, 2))
        belief = variational.CholeskyVariationalDistribution(4, batch_shape, mean_init_std=1.0)
        super().__init__(variational.VariationalStrategy(self, inducing, belief, jitter_val=0.0), 3, outputs)
        self.mean, self.kernel = ga.AffineMean(constant(0.3), block), ga.AffineKernel(matern(), block)

    def forward(self, inputs):
        return gpytorch.distributions.MultivariateNormal(self.mean(inputs), self.kernel(inputs))


@pytest.mark.parametrize("outputs", [None, 3])
@pytest.mark.parametrize("rows", [slice(None), [2, 0]])
def test_the_last_layer_of_a_deep_gp(outputs, rows):
    block, hidden = ga.Block(), torch.rand(3, 6, 2, requires_grad=True)
    layer = Layer(block, outputs)
    actual = layer(block.inputs(ga.AffineMap(2 * hidden, MATRIX))[:, rows], are_samples=True).mean
    inducing, mean = layer.variational_strategy.inducing_points[:, :2], next(layer.variational_parameters())
    weights = torch.linalg.solve(torch.linalg.cholesky(gram(matern(), inducing)).mT, mean.view(-1, 4).mT)
    expected = MATRIX[rows] @ (0.3 + gram(matern(), 2 * hidden, inducing) @ weights)
    assert_same_gradients(actual, expected if outputs else expected[..., 0], [hidden, mean])
    assert copy.deepcopy(layer).state_dict().keys() == layer.state_dict().keys()


@pytest.mark.parametrize("slip", [POINTS, POINTS[:, 0], POINTS.expand(2, -1, -1), ga.AffineMap(POINTS)], ids=range(4))
def test_forgetting_block_inputs(slip):
    block = ga.Block(observed := ga.AffineMap(POINTS, MATRIX))
    model = model_of(block, inputs := block.inputs(observed))
    variational_model = partial(gpytorch.models.ApproximateGP.__call__, Layer(ga.Block(), None))
    for each in (model, model, lambda x: copy.deepcopy(model)(x), model.mean_module, variational_model):
        with pytest.raises((TypeError, ValueError), match=r"block\.inputs"):
            each(slip)
    assert type(model) is StockGP and model.train_inputs[0] is inputs
    expected = regression(matern(), 0.3, POINTS, MATRIX, TARGETS, 0.05, POINTS)[1:]
    for each in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model.double())):
        assert_posterior(each(block.inputs(POINTS)), *expected)


def test_a_fantasy_takes_known_noise_beside_the_learned():
    """BoTorch's joint entropy search conditions on the optima in this way."""
    block = ga.Block(observed := ga.AffineMap(POINTS, MATRIX))
    (model := model_of(block, block.inputs(observed)))(block.inputs(POINTS))
    model = model.get_fantasy_model(block.inputs(POINTS[:2]), torch.ones(2), noise=torch.tensor([1e-4, 0.3]))
    model = model.get_fantasy_model(block.inputs(POINTS[5:]), torch.ones(1))
    data = torch.cat([MATRIX, torch.eye(6)[[0, 1, 5]]]), torch.cat([TARGETS, torch.ones(3)])
    noise = [*[0.05] * 4, 1e-4, 0.3, 0.05]
    assert_posterior(model(block.inputs(POINTS)), *regression(matern(), 0.3, POINTS, *data, noise, POINTS)[1:])

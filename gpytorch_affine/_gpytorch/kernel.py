"""``AffineKernel``, and what keeps it exact inside other kernels."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, LCMKernel, MultitaskKernel, ProductKernel, ScaleKernel
from torch import Tensor

from .._matrices.base import BatchChange, batch_change, broadcast_batches
from .._priors.amplitudes import Factor, Product, as_factor, taken_apart
from .._priors.mixing import Mixing, as_base, each_base
from .._priors.sphere import StoresSphere, check_active_dims, on_sphere
from .._priors.terms import (
    KernelTerm,
    as_leaf,
    behind,
    flatten_kernel,
    kernel_outputs,
    kernel_terms,
    mixture,
    prior_covariance,
)
from .._priors.transform import Pointwise, Transform
from .._routes.tiles.derivatives import by_autograd, kernel_derivative
from .._support.derivatives import Order
from .._support.modules import hyperparameter, rebatch_
from ..maps._functionals import Functionals
from ..maps._sphere import Sphere
from .lazy import LazyKernel, covariance_at
from .operator import with_output_dtype
from .private import own_batch_shape
from .strategy import ExactPredictionStrategy
from .subclasses import mix_in


class ExactKernel(Kernel):
    """A kernel whose matrices have exact solves at every size, whatever operator its ``forward`` returns."""

    prediction_strategy = ExactPredictionStrategy

    def __call__(self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, **params: Any) -> Any:
        if diag and self.is_flattened:  # Kernel.__call__ would take a batch of n diagonals of length n for a matrix.
            return self(x1, x2, **params).diagonal()
        if diag:
            return super().__call__(x1, x2, diag=True, **params)
        if torch.jit.is_tracing():  # A trace holds the plan for this many inputs, so it must fail for any other number.
            x1 = x1.reshape([int(size) for size in x1.shape])
        # Always lazy: ExactGP would solve an evaluated kernel by its own loose iterations.
        first = self._selected(x1)
        return LazyKernel(first, first if x2 is None or x2 is x1 else self._selected(x2), kernel=self, **params)

    @property
    def is_flattened(self) -> bool:
        """Whether its terms alone define it, with no ``forward`` of the user's."""
        return type(self).forward in _FLATTENED and "forward" not in vars(self)

    def _selected(self, inputs: Tensor) -> Tensor:
        inputs = inputs if self.active_dims is None else inputs.index_select(-1, self.active_dims)
        return inputs.unsqueeze(-1) if inputs.dim() == 1 else inputs

    @Kernel.batch_shape.getter
    def batch_shape(self) -> torch.Size:
        # Kernel's own walks the parts again for each of them, and is read dozens of times in a prediction.
        shapes, parts = [own_batch_shape(self)], list(self.children())
        for part in parts:
            if isinstance(part, Kernel):
                if type(part).batch_shape not in (Kernel.batch_shape, ExactKernel.batch_shape):
                    shapes.append(part.batch_shape)  # It says for itself, as one that adds up a batch of kernels must.
                    continue
                shapes.append(own_batch_shape(part))
            parts += part.children()
        return broadcast_batches(*shapes)

    def __getitem__(self, index: Any) -> Kernel:
        parts = index if isinstance(index, tuple) else (index,)
        change = batch_change(self.batch_shape, lambda tensor, _: tensor[parts])
        return self._rebatched(change) if self.batch_shape else self

    def expand_batch(self, *sizes: Any) -> Kernel:
        batch_shape = torch.Size(sizes if isinstance(sizes[0], int) else sizes[0])
        if batch_shape == self.batch_shape:
            return self
        return self._rebatched(batch_change(batch_shape, lambda tensor, _: tensor))

    def _rebatched(self, change: BatchChange) -> Kernel:
        return rebatch_(copy.deepcopy(self), change, change(torch.empty(self.batch_shape), 0).shape)


class AffineKernel(StoresSphere, ExactKernel):
    """The covariance A K Aᵀ of a transformed prior. It nests, scales, adds and multiplies like any kernel.

    Args:
        base: The kernel of f. For a ``Mixing``, a list with one for each latent, or one shared by all.
        transform: A ``Pointwise``, ``Block`` or ``Mixing``: the same object as in the ``AffineMean``.
        kwargs: ``active_dims`` and ``batch_shape``, as for any ``Kernel``.

    >>> import gpytorch
    >>> from gpytorch_affine import Pointwise
    >>> AffineKernel(gpytorch.kernels.RBFKernel(), Pointwise(scale=3.0))(torch.zeros(1, 1)).to_dense().item()
    9.0
    """

    def __init__(self, base: Kernel | Sequence[Kernel], transform: Transform, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.base_kernel = as_base("AffineKernel", base, Kernel, transform)
        self.transform = transform
        transform.check_base(self.batch_shape)
        self.batch_shape = broadcast_batches(own_batch_shape(self), transform.batch_shape)
        check_active_dims(self.base_kernel, transform.sphere)
        kernel_outputs(self)

    @property
    def _sphere(self) -> Sphere | None:  # type: ignore[override]
        return self.transform.sphere

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        if last_dim_is_batch or params:
            raise TypeError(
                f"{type(self).__name__} got the arguments {[*params] or ['last_dim_is_batch']}; expected only inputs "
                "and `diag`. Make them attributes of the base kernel."
            )
        lazy = LazyKernel(x1, x2, self)
        matrix = with_output_dtype(covariance_at(_transformed_terms(self), lazy), lazy.dtype)
        return matrix.diagonal().contiguous() if diag else matrix

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return kernel_outputs(self) or 1


@kernel_outputs.register(AffineKernel)
def _(kernel: AffineKernel) -> int | None:
    return kernel.transform.outputs(max(kernel_outputs(base) or 0 for base in each_base(kernel.base_kernel)) or None)


@kernel_terms.register(AffineKernel)
def _(kernel: AffineKernel) -> list[KernelTerm]:
    return _transformed_terms(kernel) if kernel.is_flattened else as_leaf(kernel)


@taken_apart.register(AffineKernel)
def _(kernel: AffineKernel, dimensions: Tensor | None) -> Product | None:
    if not kernel.is_flattened or type(kernel.transform) is not Pointwise:
        return None
    base = as_factor(kernel.base_kernel, dimensions)
    return base._replace(amplitudes=(Factor(kernel.transform, dimensions), *base.amplitudes))


@kernel_derivative.register(AffineKernel)
def _(kernel: AffineKernel, x: Tensor, y: Tensor, alpha: Order, beta: Order) -> Tensor:
    """For one inside a leaf, such as in a sum that is a factor of a product."""
    if not kernel.is_flattened:
        return by_autograd(kernel, x, y, alpha, beta)
    left, right = Functionals.at(x).derived(alpha), Functionals.at(y).derived(beta)
    return prior_covariance(kernel, left, right, selected=True).to_dense()


def _transformed_terms(kernel: AffineKernel) -> list[KernelTerm]:
    transform = kernel.transform
    if not isinstance(transform, Mixing):
        terms = behind(transform.pull_back, on_sphere(flatten_kernel(kernel.base_kernel), transform.sphere))
        return [replace(term, transforms=(transform, *term.transforms)) for term in terms]
    weight, bases = hyperparameter(transform, "weight"), each_base(kernel.base_kernel)
    sharers: dict[Kernel, tuple[int, ...]] = {}  # Latents with one kernel share its terms.
    for latent, base in enumerate(bases * (weight.shape[1] // len(bases))):
        sharers[base] = (*sharers.get(base, ()), latent)
    return mixture([(base, weight[:, latents], latents) for base, latents in sharers.items()])


_FLATTENED = {
    kind.forward for kind in (AffineKernel, ScaleKernel, AdditiveKernel, ProductKernel, MultitaskKernel, LCMKernel)
}


def make_kernel_exact(kernel: Kernel) -> None:
    """Make a kernel that holds an ``AffineKernel`` an instance of a subclass whose solves are exact."""
    mix_in(kernel, ExactKernel)
    if type(kernel).prediction_strategy.__module__.startswith("gpytorch."):  # In a user's subclass of SGPR, say.
        kernel.prediction_strategy = ExactPredictionStrategy

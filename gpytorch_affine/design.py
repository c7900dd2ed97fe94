"""Choosing what to measure next."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ._covariances.base import Covariance, in_memory
from ._covariances.noise import as_noise
from ._matrices.base import EVERYTHING, multiply
from ._matrices.convert import is_operator
from ._models.base import AffineModel
from ._models.data import is_list_of_maps, noise_for
from ._support import memory
from ._support.arrays import as_tensor
from ._support.modules import predicting
from ._support.progress import Progress
from ._vectors import moments
from .maps._map import as_map

__all__ = ["select"]

# A candidate with less than this share of its prior variance left is taken to be known.
_DETERMINED = 1e-12
# Updates lose digits, so gains that have fallen to this share of their last exact value are worked out anew.
_STALE = 1e-7


@torch.no_grad()
def select(model: Any, candidates: Any, count: int, *, target: Any, noise: Any) -> Tensor:
    """The candidate rows that, taken one after another, most reduce the summed posterior variance of ``target``.

    Returns their distinct indices in ``candidates``, best first. The choice does not depend on what they will read.

    Args:
        model: An ``ExactAffineGP`` or a ``VariationalAffineGP``, or your own GPyTorch model. It is not changed.
        candidates: A map, a grid or points: one possible measurement for each row, of every output that it reads.
            For your own model, its inputs.
        count: How many to choose.
        target: What should be known well, in the same form.
        noise: The variance of a new measurement, or one for each candidate. It may be 0.

    >>> from gpytorch_affine import ExactAffineGP
    >>> model = ExactAffineGP([0.0, 1.0], [3.0, 5.0], noise=0.01)
    >>> select(model, [0.0, 0.5, 5.0], 1, target=[0.4, 0.6], noise=0.01)
    tensor([1])
    """
    if isinstance(model, AffineModel):
        candidates = as_map(candidates, model.observed.layout)
        noise = noise_for(noise, candidates)
    joint, shape = _joint_covariance(model, target, candidates)
    if not isinstance(count, Integral) or isinstance(count, bool) or not 0 <= count <= shape[0]:
        raise ValueError(f"count is {count!r}; expected a whole number from 0 to {shape[0]}, the number of candidates.")
    noise = noise if is_operator(noise) else as_tensor(noise, "noise")
    if len(shape) == 2 and noise.shape == shape[:1]:
        noise = noise.unsqueeze(-1).expand(shape)
    variances = as_noise(noise, shape).to(joint.device, torch.float64)
    if variances.dim() == 2:
        raise ValueError("noise is a covariance matrix; expected independent noise, one variance or one for each row.")
    split = joint.shape[-1] - shape.numel()
    among, cross = (joint._getitem(rows, slice(split, None)) for rows in (slice(split, None), slice(split)))
    variances = variances.expand(shape.numel()).view(shape[0], shape[1:].numel())
    greedy = _GreedySelection(among, cross, variances, int(count))
    picks = []
    with Progress("Choosing") as bar:
        for index in range(count):
            bar.update(index / count)
            picks.append(greedy.take_best())
    return torch.tensor(picks, dtype=torch.long, device=joint.device)


def _joint_covariance(model: Any, target: Any, candidates: Any) -> tuple[Covariance, torch.Size]:
    """The posterior covariance of the target's values and then the candidates', and the shape of the latter."""
    if isinstance(model, AffineModel):
        with predicting(model):
            posterior = model([*(target if is_list_of_maps(target) else [target]), candidates])
        shape = model._shape_of(candidates)
    elif isinstance(model, torch.nn.Module) and isinstance(target, Tensor) and isinstance(candidates, Tensor):
        with predicting(model):
            inputs = torch.cat([target, candidates])
            botorch_posterior = getattr(model, "posterior", None)  # Only this applies a BoTorch model's transforms.
            posterior = model(inputs) if botorch_posterior is None else botorch_posterior(inputs).distribution
        shape = torch.Size([len(candidates), *posterior.event_shape[1:]])
    else:
        raise TypeError(
            f"select got a {type(model).__name__} with a {type(candidates).__name__} of candidates; expected a model "
            "of this package, or your own with tensors of its inputs, as from `block.inputs(map)`."
        )
    if posterior.batch_shape:
        raise ValueError(f"The posterior has batch shape {tuple(posterior.batch_shape)}; expected one model.")
    return moments(posterior)[1].with_dense_cross_covariance(), shape


class _GreedySelection:
    """Greedy A-optimal design, for C candidates of P outputs each and a target of T values.

    Measuring a candidate lowers the target's summed variance by tr (D + noise)⁻¹ N. D, (P, P), is its covariance, and
    N = XᵀX is the Gram matrix of its covariance X with the target, (T, P). After k choices, ``among``, (C P, C P), has
    fallen by VᵀV and ``cross``, (T, C P), by UᵀV, where U and V have k P rows. Each choice updates every D and N.
    """

    def __init__(self, among: Covariance, cross: Covariance, noise: Tensor, count: int) -> None:
        self._among, (self._candidates, self._outputs) = among, noise.shape
        vectors = (count + 12) * self._outputs
        what = f"Choosing {count:,} rows"
        memory.require(sum(cross.shape), vectors, on=noise.device, what=what, advice="Choose fewer")
        # Forming it solves once for each column, so the shorter side goes there.
        self._cross = in_memory(cross) if cross.shape[0] > cross.shape[1] else in_memory(cross.mT).mT
        self._u, self._v = (noise.new_empty(count * self._outputs, length) for length in cross.shape)
        self._used, self._taken = 0, torch.zeros(self._candidates, dtype=torch.bool, device=noise.device)
        floor = _DETERMINED * among.unconditioned().diagonal().view(noise.shape) + 1e-300
        self._covariances = self._diagonal_blocks() + torch.diag_embed(noise + floor)
        self._recompute_grams()

    def _diagonal_blocks(self) -> Tensor:
        """Each candidate's D, (C, P, P)."""
        by_output = [slice(output, None, self._outputs) for output in range(self._outputs)]
        blocks = [self._among._getitem(first, second).diagonal() for first in by_output for second in by_output]
        return torch.stack(blocks, -1).unflatten(-1, (self._outputs, self._outputs))

    def _block_products(self, first: Tensor, second: Tensor) -> Tensor:
        """The diagonal blocks of firstᵀ second, (C, P, P), for two (k, C P) matrices."""
        first, second = (each.unflatten(-1, (self._candidates, self._outputs)) for each in (first, second))
        return torch.linalg.vecdot(first.unsqueeze(-1), second.unsqueeze(-2), dim=0)

    def _recompute_grams(self) -> None:
        """Form each N anew from ``cross`` − UᵀV, without the rounding error of the updates."""

        def share(rows: slice) -> Tensor:
            block = self._cross.dense_rows(rows)
            block = block - self._u[: self._used, rows].mT @ self._v[: self._used] if self._used else block
            return self._block_products(block, block)

        step = memory.chunk_length(self._outputs * self._cross.shape[1], self._u.device)
        self._grams = memory.summed(share, memory.spans(self._cross.shape[0], step), requires_grad=False)
        self._exact_traces = self._grams.diagonal(dim1=1, dim2=2).sum(-1)

    def _best(self) -> int:
        factors, failed = torch.linalg.cholesky_ex(self._covariances)
        gains = torch.cholesky_solve(self._grams, factors).diagonal(dim1=1, dim2=2).sum(-1) * (failed == 0)
        return int(gains.nan_to_num(0, 0, 0).masked_fill(self._taken, -torch.inf).argmax())

    def take_best(self) -> int:
        """Condition on the candidate with the greatest gain, and return its index."""
        best = self._best()
        if self._grams[best].trace() < _STALE * self._exact_traces[best]:
            self._recompute_grams()
            best = self._best()
        self._taken[best] = True
        own = slice(best * self._outputs, (best + 1) * self._outputs)
        u, v = self._u[: self._used], self._v[: self._used]
        values, vectors = torch.linalg.eigh(self._covariances[best])
        whiten = (vectors * torch.where(values > 0, values, torch.inf).rsqrt()).mT
        new_u = whiten @ (self._cross._getitem(EVERYTHING, own).to_dense().mT - v[:, own].mT @ u)
        new_v = whiten @ (self._among._getitem(EVERYTHING, own).to_dense().mT - v[:, own].mT @ v)
        along = multiply(self._cross.mT, new_u.mT).mT - new_u @ u.mT @ v
        change = self._block_products(new_v, new_u @ new_u.mT @ new_v / 2 - along)
        self._grams = self._grams + change + change.mT
        self._covariances = self._covariances - self._block_products(new_v, new_v)
        fresh = slice(self._used, self._used + self._outputs)
        self._u[fresh], self._v[fresh], self._used = new_u, new_v, fresh.stop
        return best

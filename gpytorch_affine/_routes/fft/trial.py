"""Whether a user's own kernel is stationary on an even grid, from its values there."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..._matrices.base import generic_vector
from ..._matrices.lattice import ravel, unravel
from ..._support import memory
from ..._support.modules import is_stock, twin
from ...maps._grid import Grid
from ..tiles.evaluate import evaluate
from ..traits import Leaf
from .lags import Lags

_SAME = 1e-12  # As a share of the variance.
_FAR_PARTNERS, _NUDGE = 2, 0.1

# A prediction routes each leaf several times.
_found: WeakKeyDictionary[Leaf, dict[tuple[Grid, bool], Leaf | None]] = WeakKeyDictionary()


def found_stationary(leaf: Leaf, grid: Grid) -> Leaf | None:
    """The leaf with the symmetries that it shows among these cells, or None unless it is stationary there."""
    if leaf.structured or all(map(is_stock, leaf.kernel.modules())):
        return None
    known, key = _found.setdefault(leaf, {}), (grid, torch.is_grad_enabled())
    if key not in known:
        try:
            known[key] = _tried(leaf, grid)
        except Exception:  # It need not take a batch of points, nor lags in their place.
            known[key] = None
    return known[key]


def _tried(leaf: Leaf, grid: Grid) -> Leaf | None:
    """Gradients need the symmetries at nearby parameters too: a warp may begin as the identity."""
    kernels, point = [twin(leaf.kernel, Tensor.detach)], grid.exact_points[:1].double()
    if evaluate(kernels[0], point, point).requires_grad:  # From a closure, whose tensors cannot be nudged.
        return None
    if torch.is_grad_enabled() and any(each.requires_grad for each in leaf.kernel.parameters()):
        kernels += [_nudged(leaf.kernel, _NUDGE), _nudged(leaf.kernel, -_NUDGE)]
    assert grid.steps is not None
    lags, even = Lags(grid.steps, [length - 1 for length in grid.shape], even=False), True
    for kernel in kernels:
        table = lags.mirrored(lags.tabulate(kernel))
        if not _agrees_with(table, kernel, grid):
            return None
        even &= all((table - table.flip(axis)).abs().max() <= _SAME * table.max() for axis in range(1, table.dim()))
    return replace(leaf, stationary=True, even=even)


def _nudged(kernel: Kernel, size: float) -> Kernel:
    """The kernel with each entry of each learned tensor moved by an amount of its own."""
    learned = [each for each in kernel.parameters() if each.requires_grad]
    sizes = [each.numel() for each in learned]
    moves = dict(zip(learned, (size * generic_vector(sum(sizes), learned[0])).split(sizes), strict=True))
    return twin(kernel, lambda tensor: tensor.detach() + (moves[tensor].view_as(tensor) if tensor in moves else 0))


def _agrees_with(table: Tensor, kernel: Kernel, grid: Grid) -> bool:
    """Whether the table gives every cell's covariance with itself, its next neighbours, and cells at all distances."""
    assert grid.steps is not None
    points, last = grid.exact_points.double(), torch.tensor(grid.shape, device=grid.device) - 1
    # Far from the origin, the coordinates' own rounding moves a lag by this share of a step.
    rounding = 8 * torch.finfo(points.dtype).eps * (points[[0, -1]] / grid.steps).abs().max()
    near = torch.nn.functional.pad(torch.diag(torch.ones_like(last)), (0, 0, 1, 0))
    for some in memory.spans(len(grid), memory.chunk_length(32 * (len(near) + _FAR_PARTNERS), grid.device)):
        cells = torch.stack(unravel(torch.arange(some.start, some.stop, device=grid.device), grid.shape), -1)[:, None]
        mixed = generic_vector(_FAR_PARTNERS * cells.numel(), points).view(len(cells), _FAR_PARTNERS, -1)
        far = (mixed.sign() * (last + 1) ** mixed.abs()).long()
        others = (cells + torch.cat([near.expand(len(cells), -1, -1), far], 1)).clamp_min(0).minimum(last)
        values = evaluate(kernel, points[some, None], points[ravel(others.unbind(-1), grid.shape)])
        expected = table.take(ravel((others - cells + last).unbind(-1), table.shape)).unsqueeze(1)
        if values.shape != expected.shape or not (values - expected).abs().max() <= (_SAME + rounding) * table.max():
            return False
    return True

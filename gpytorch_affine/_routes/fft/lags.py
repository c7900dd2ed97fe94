"""A stationary kernel's table of lags, evaluated only where its symmetry does not give it."""

from collections.abc import Sequence

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..tiles.evaluate import evaluate


class Lags:
    """The lags −reach … reach along each axis, in cells of size ``steps``.

    Any stationary kernel has k(−l) = k(l), so half of them are evaluated. An ``even`` one needs no negative lag at all.

    Attributes:
        points: The lags that are evaluated, (*counts, D), in the units of the steps.
    """

    def __init__(self, steps: Tensor, reaches: Sequence[int], even: bool) -> None:
        starts = [0 if even or not axis else -reach for axis, reach in enumerate(reaches)]
        ranges = zip(steps, starts, reaches, strict=True)
        axes = [step * torch.arange(start, reach + 1, device=steps.device) for step, start, reach in ranges]
        self.points, self._even = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1), even

    def tabulate(self, kernel: Kernel) -> Tensor:
        """The kernel at the ``points``."""
        lags = self.points.flatten(0, -2)
        return evaluate(kernel, torch.zeros_like(lags[:1]), lags, selected=True).view(self.points.shape[:-1])

    def mirrored(self, table: Tensor) -> Tensor:
        """The table at every lag, with lag 0 in the middle, from that at the ``points``."""
        if not self._even:
            return torch.cat([table[1:].flip(list(range(table.dim()))), table])
        for axis, length in enumerate(table.shape):
            table = torch.cat([table.narrow(axis, 1, length - 1).flip(axis), table], axis)
        return table

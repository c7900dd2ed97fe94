"""What keeps a transformed prior right in a BoTorch model that transforms its inputs or outcomes."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.means import ConstantMean, ZeroMean
from torch import Tensor, nn

from .._rows import Rows
from .block import Block
from .kernel import AffineKernel
from .mean import AffineMean
from .mixing import Mixing


class StandardisedMean(AffineMean):
    """The mean of (A f + b − μ) / σ, where the base mean and kernel are those of (f − level) / σ.

    BoTorch would take μ from every row alike, which is a constant f only if all rows of A add up to 1.
    """

    level: Tensor
    _standardise: Any

    def __init__(self, mean: AffineMean, standardise: nn.Module, inputs: Tensor | None, targets: Any) -> None:
        super().__init__(mean.base_mean, mean.transform)
        object.__setattr__(self, "_standardise", standardise)  # The model holds it, and saves it once.
        level, spread = self._units()
        if inputs is not None:
            with torch.no_grad():
                rows = self._on_the_base(inputs)
                weights, values = rows.row_sums, (level + spread * targets - rows.offset).nan_to_num()
                norms = weights.square().sum(-1, keepdim=True)
                level = torch.where(norms > 1e-20, (weights * values).sum(-1, keepdim=True) / norms, 0.0).to(level)
        self.register_buffer("level", level.clone())

    def forward(self, x: Tensor) -> Tensor:
        rows, (centre, spread) = self._on_the_base(x), self._units()
        correction = (self.level * rows.row_sums + rows.offset - centre) / spread - rows.offset
        return super().forward(x) + correction.to(x.dtype)

    def _units(self) -> tuple[Tensor, Tensor]:
        """μ and σ, with BoTorch's outputs as a batch dimension."""
        centre, spread = (each.mT for each in (self._standardise.means, self._standardise.stdvs))
        return (centre, spread) if centre.shape[-2] > 1 else (centre.squeeze(-2), spread.squeeze(-2))

    def _on_the_base(self, inputs: Tensor) -> Rows:
        rows = Rows.at(inputs)
        mean: nn.Module = self
        while isinstance(mean, AffineMean) and not isinstance(mean.transform, Mixing):
            rows, mean = mean.transform.pull_back(rows), mean.base_mean
        return rows


def _keep_units(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """When a BoTorch model is given a transform, allow for it in the mean, or refuse it if nothing can."""
    if name not in ("outcome_transform", "input_transform") or not type(child).__module__.startswith("botorch."):
        return
    gp: Any = getattr(parent, "model", parent)
    blocks = [
        part.transform for part in gp.modules() if isinstance(part, AffineKernel) and type(part.transform) is Block
    ]
    mean = getattr(gp, "mean_module", None)
    if type(child).__name__ == "Standardize":
        mean = AffineMean(mean, blocks[0]) if blocks and type(mean) in (ConstantMean, ZeroMean) else mean
        if child is not None and type(mean) is AffineMean:
            inputs = getattr(gp, "train_inputs", None) or [None]
            gp.mean_module = StandardisedMean(mean, child, inputs[0], getattr(gp, "train_targets", None))
    elif blocks:
        raise ValueError(
            f"Got {name}={type(child).__name__} for a model with a Block, whose maps it would not reach; expected "
            "none, or Standardize for outcomes. Transform the maps' points or the targets yourself."
        )


nn.modules.module.register_module_module_registration_hook(_keep_units)

"""What keeps a transformed prior right in a BoTorch model that transforms its inputs or outcomes."""

from __future__ import annotations

from typing import Any

import torch
from gpytorch.means import ConstantMean, ZeroMean
from torch import Tensor, nn

from .._priors.block import Block
from .._priors.mean import AffineMean
from .._priors.mixing import Mixing
from ..maps._functionals import Functionals
from .kernel import AffineKernel


class StandardisedMean(AffineMean):
    """The mean of (A f + b − μ) / σ, where the base mean and kernel are those of (f − level) / σ.

    BoTorch would take μ from every row alike, which is a constant f only if all rows of A add up to 1.
    """

    level: Tensor
    _standardise: Any
    _model: Any

    def __init__(self, mean: AffineMean, standardise: Any, model: nn.Module) -> None:
        super().__init__(mean.base_mean, mean.transform)
        # Not as submodules. A variational model has no data yet, so the level is found on first use.
        self.__dict__.update(_standardise=standardise, _model=model)
        self.register_buffer("level", torch.full_like(self._units()[0], torch.nan), persistent=False)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}raw_constant" in state_dict:  # Stored with the plain ConstantMean that this one wraps.
            state_dict[f"{prefix}base_mean.raw_constant"] = state_dict.pop(f"{prefix}raw_constant")
        super()._load_from_state_dict(state_dict, prefix, *args)

    @torch.no_grad()
    def _find_level(self) -> None:
        """The constant f that best explains the training data."""
        (level, spread), targets = self._units(), getattr(self._model, "train_targets", None)
        if targets is not None:
            rows = self._on_the_base(self._model.train_inputs[0])
            targets = targets.mT if targets.shape[-1] != len(rows) else targets
            weights, values = rows.row_sums, (level + spread * targets - rows.offset).nan_to_num()
            norms = weights.square().sum(-1, keepdim=True)
            level = torch.where(norms > 1e-20, (weights * values).sum(-1, keepdim=True) / norms, 0.0)
        self.level.copy_(level)

    def forward(self, x: Tensor) -> Tensor:
        if self.level.isnan().any():
            self._find_level()
        rows, (centre, spread) = self._on_the_base(x), self._units()
        correction = (self.level * rows.row_sums + rows.offset - centre) / spread - rows.offset
        return super().forward(x) + correction.to(x.dtype)

    def _units(self) -> tuple[Tensor, Tensor]:
        """μ and σ, with BoTorch's outputs as a batch dimension."""
        centre, spread = (each.mT for each in (self._standardise.means, self._standardise.stdvs))
        return (centre, spread) if centre.shape[-2] > 1 else (centre.squeeze(-2), spread.squeeze(-2))

    def _on_the_base(self, inputs: Tensor) -> Functionals:
        rows = Functionals.at(inputs)
        mean: nn.Module = self
        while isinstance(mean, AffineMean) and not isinstance(mean.transform, Mixing):
            rows, mean = mean.transform.pull_back(rows), mean.base_mean
        return rows


def is_botorch_model(module: nn.Module) -> bool:
    return any(kind.__module__ == "botorch.models.model" for kind in type(module).__mro__)


def allow_for_transforms(model: nn.Module) -> None:
    """Make a BoTorch model's mean allow for ``Standardize``. Raise if another transform would miss a Block's maps."""
    gp = dict(model.named_children()).get("model", model)  # A variational model wraps its GP.
    parts: dict[str, Any] = {**dict(gp.named_children()), **dict(model.named_children())}
    kernel, mean, outcome = (parts.get(name) for name in ("covar_module", "mean_module", "outcome_transform"))
    transforms = [part.transform for part in (kernel.modules() if kernel else ()) if isinstance(part, AffineKernel)]
    block = next((transform for transform in transforms if isinstance(transform, Block)), None)
    standardised = None
    if type(outcome).__name__ == "Standardize":
        mean = AffineMean(mean, block) if block and isinstance(mean, ConstantMean | ZeroMean) else mean
        if isinstance(mean, StandardisedMean) and mean._standardise is outcome and mean._model is gp:
            outcome = None
        elif isinstance(mean, AffineMean) and type(mean).forward in (AffineMean.forward, StandardisedMean.forward):
            standardised, outcome = StandardisedMean(mean, outcome, gp), None
    unreached = outcome or parts.get("input_transform")
    if block and unreached:
        raise ValueError(
            f"Got {type(unreached).__name__} for a model with a Block, whose maps it would not reach; expected no "
            "transform, or Standardize with an AffineMean. Transform the maps' points or the targets yourself."
        )
    if standardised is not None:
        gp.mean_module = standardised

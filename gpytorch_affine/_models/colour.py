"""The default kernel for a raster with several channels, such as a colour image."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._covariances.mixed import kron
from .._priors.terms import KernelTerm, kernel_outputs, kernel_terms, mixed_terms
from .._support.modules import hyperparameter
from ..maps._sphere import Sphere
from .field_kernel import FieldKernel, log_scale

_LEAST_SHARE = 1e-6  # Channels that are copies of each other still start with some difference.


class ChannelFieldKernel(FieldKernel):
    """k ⊗ W Wᵀ: independent copies of the default field, mixed into the channels by W = components · diag(√shares).

    The components are the principal ones of the channels, such as brightness and two hues. The first has the share 1,
    and the shares of the others are learned.
    """

    components: Tensor

    def __init__(self, dimension: int, residuals: Tensor, sphere: Sphere | None = None) -> None:
        """``residuals`` are the (R, channels) targets less their levels."""
        super().__init__(dimension, sphere)
        deviations = residuals.double().square().nanmean(0).sqrt()
        deviations = torch.where(deviations > 0, deviations, 1.0)
        standardised = (residuals / deviations).nan_to_num()
        variances, directions = (each.flip(-1) for each in torch.linalg.eigh(standardised.mT @ standardised))
        shares = (variances / variances[0]).nan_to_num(1.0).clamp_min(_LEAST_SHARE)
        components = deviations.unsqueeze(-1) * directions
        self.register_buffer("components", components / (components.square() @ shares).mean().sqrt())
        self.raw_shares = nn.Parameter(shares[1:].log())
        self.register_constraint("raw_shares", log_scale())

    @property
    def weights(self) -> Tensor:
        return self.components * nn.functional.pad(self.raw_shares / 2, (1, 0)).exp()

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return len(self.components)

    def forward(
        self, x1: Tensor, x2: Tensor, last_dim_is_batch: bool = False, diag: bool = False, **params: Any
    ) -> Any:
        field, between = super().forward(x1, x2, last_dim_is_batch, diag, **params), self.weights @ self.weights.mT
        return (field.unsqueeze(-1) * between.diagonal()).flatten(-2) if diag else kron(field, between)


@kernel_outputs.register(ChannelFieldKernel)
def _(kernel: ChannelFieldKernel) -> int:
    return len(kernel.components)


@kernel_terms.register(ChannelFieldKernel)
def _(kernel: ChannelFieldKernel) -> list[KernelTerm]:
    terms = kernel_terms.dispatch(FieldKernel)(kernel)
    return mixed_terms(terms, hyperparameter(kernel, "weights"))

"""The parameters that scale terms of the prior covariance, and those that are noise variances."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from gpytorch import kernels
from torch import Tensor, nn

from .._gpytorch.kernel import AffineKernel
from .._gpytorch.private import own_batch_shape
from .._models.likelihood import DataSetsLikelihood
from .._priors.mixing import each_base
from .._priors.transform import Pointwise
from .._support.modules import is_stock
from .parameters import Parameters
from .residuals import Residuals
from .weights import Weights, mean_to

_AMPLITUDE_NAMES = {
    kernels.ScaleKernel: "raw_outputscale",
    kernels.LinearKernel: "raw_variance",
    kernels.ConstantKernel: "raw_constant",
}
_LARGE = 1e12  # A factor that shows a term's variance beside far larger ones.

# Gives some rows' prior variances at the present parameters, (..., rows), in units of the data's.
Variances = Callable[[], Tensor]


class Amplitude(NamedTuple):
    """The parameters that one term of the covariance is proportional to, such as an ``outputscale``.

    θ ← θ cᵉ, for each parameter θ and its exponent e, multiplies the term by c. With ``logarithmic`` the parameters
    are logarithms, and θ ← θ + e log c does so. Each element of ``batch_shape`` may have its own c.
    """

    exponents: dict[nn.Parameter, Tensor | float]
    batch_shape: tuple[int, ...] = ()
    logarithmic: bool = False

    @property
    def is_one_variance(self) -> bool:
        """Whether it is one parameter, to which the term is proportional."""
        exponent, *others = self.exponents.values()
        return not (others or self.logarithmic) and isinstance(exponent, float) and exponent == 1

    def multiply(self, parameters: Parameters, ratio: Tensor | float) -> None:
        """Multiply the term by ``ratio``, or by its geometric mean over batch elements that share the parameters."""
        for parameter, exponent in self.exponents.items():
            logs = mean_to(torch.as_tensor(ratio, dtype=torch.float64, device=parameter.device).log(), self.batch_shape)
            logs = logs.reshape(logs.shape + (1,) * (parameter.dim() - logs.dim())) * exponent
            value = parameters[parameter]
            parameters[parameter] = value + logs if self.logarithmic else value * logs.exp()


def find_amplitudes(
    model: Any, parameters: Parameters, weights: list[Weights], variances: Variances
) -> tuple[list[Amplitude], bool]:
    """Amplitudes of distinct terms, each set to the data's scale, and whether those terms are the whole covariance."""
    found: list[Amplitude] = []
    for source in (_known_amplitudes(model, parameters, weights), _probed_amplitudes(model, parameters, variances)):
        candidates = found + [each for each in source if _normalise(each, parameters, variances)]
        total = remainder = variances()
        found = []
        # In a product or a nest several amplitudes scale one term, and only the first is taken.
        for amplitude in candidates:
            term = _variances_at(amplitude, parameters, variances, 2.0) - total
            if (term <= remainder + 1e-6 * total).all():
                found.append(amplitude)
                remainder = remainder - term
        if (remainder <= 1e-6 * total).all():
            return found, True
    return found, False


def _variances_at(amplitude: Amplitude, parameters: Parameters, variances: Variances, ratio: float) -> Tensor:
    """The prior variances with this term ``ratio`` times as large. The parameters are left as they were."""
    with parameters.restored():
        amplitude.multiply(parameters, ratio)
        return variances()


def _normalise(amplitude: Amplitude, parameters: Parameters, variances: Variances) -> bool:
    """Scale the term to a mean variance of 1. Return False, and change nothing, if it adds no variance to the rows."""
    before = variances()
    term = (_variances_at(amplitude, parameters, variances, _LARGE) - before).mean(-1) / (_LARGE - 1)
    if seen := bool(((term > 0) & term.isfinite()).all()):
        amplitude.multiply(parameters, 1 / term)
    return seen


def _known_amplitudes(model: Any, parameters: Parameters, weights: list[Weights]) -> Iterator[Amplitude]:
    """The amplitudes of mixing weights and of GPyTorch's own kernels, the outermost first."""
    for module, factor, diagonal in weights:
        users = [part for part in model.modules() if isinstance(part, AffineKernel) and part.transform is module]
        if users and len(each_base(users[0].base_kernel)) == factor.shape[-1]:
            yield from (Amplitude({factor: column / 2}) for column in torch.eye(factor.shape[-1]).to(factor))
        else:
            yield Amplitude({factor: 0.5} if diagonal is None else {factor: 0.5, diagonal: 1.0}, factor.shape[:-2])
    for part in model.modules():
        for kind, name in _AMPLITUDE_NAMES.items():
            if isinstance(part, kind) and getattr(part, name) in parameters:
                yield Amplitude({getattr(part, name): 1.0}, getattr(part, name).shape[: len(own_batch_shape(part))])
        if isinstance(part, kernels.SpectralMixtureKernel) and (shares := part.raw_mixture_weights) in parameters:
            axes = part.ard_num_dims  # GPyTorch multiplies one mixture for each axis.
            for exponent in torch.eye(part.num_mixtures).to(shares) if axes == 1 else [1 / axes]:
                yield Amplitude({shares: exponent}, shares.shape[:-1])


def _probed_amplitudes(model: Any, parameters: Parameters, variances: Variances) -> Iterator[Amplitude]:
    """The amplitudes among the scalar parameters of users' kernels and ``Pointwise`` transforms."""
    for part in model.modules():
        if isinstance(part, Pointwise) or (isinstance(part, kernels.Kernel) and not is_stock(part)):
            for name, parameter in part.named_parameters(recurse=False):
                if parameter in parameters and parameter.numel() == 1 and name != "raw_lengthscale":
                    yield from _as_amplitude(parameter, parameters, variances)


def _as_amplitude(parameter: nn.Parameter, parameters: Parameters, variances: Variances) -> Iterator[Amplitude]:
    """The parameter θ as an amplitude, if the variance is a + b uᵖ with u = θ or exp θ, and p = 1 or 2.

    With vₖ the variance when u is multiplied by 10ᵏ, p = log₁₀((v₂ − v₁) / (v₁ − v₀)).
    """
    for logarithmic in (True, False) if parameters.constraints[parameter] is None else (False,):
        trial = Amplitude({parameter: 1.0}, (), logarithmic)
        try:
            sizes = [_variances_at(trial, parameters, variances, 10.0**power).mean() for power in range(3)]
        except ValueError:  # The user's code does not accept such values.
            continue
        power = float(((sizes[2] - sizes[1]) / (sizes[1] - sizes[0])).log10())
        for whole in (1, 2):
            if abs(power - whole) < 1e-3:
                yield trial._replace(exponents={parameter: 1 / whole})
                return


class Noise(NamedTuple):
    """A learned parameter of T noise variances.

    Attributes:
        parameter: Its raw values, (..., T).
        masks: Ones at the values that each variance applies to, and zeros elsewhere, (T, V).
        variance: The variance of those values' residuals, (..., T), which is the scale on which the noise is sought.
    """

    parameter: nn.Parameter
    masks: Tensor
    variance: Tensor


def data_set_masks(likelihood: Any, like: Tensor) -> dict[nn.Module, Tensor]:
    """Each data set's likelihood, with a (V,) mask that is 1 at its values and 0 at the others."""
    ones = like.new_ones(like.shape[-1])
    if not isinstance(likelihood, DataSetsLikelihood):
        return {likelihood: ones}
    numbers = torch.cat([piece.flatten() * number for number, piece in enumerate(likelihood.split(ones))])
    masks: dict[nn.Module, Tensor] = {}
    for number, part in enumerate(likelihood.likelihoods):
        masks[part] = masks.get(part, 0) + (numbers == number).to(like)
    return masks


def find_noises(likelihood: Any, parameters: Parameters, residuals: Residuals) -> Iterator[Noise]:
    """The learned noise variances of every data set."""
    for part, mask in data_set_masks(likelihood, residuals.values).items():
        by_output = residuals.outputs * mask
        for name, parameter in part.named_parameters():
            if parameter in parameters and name.endswith(("raw_noise", "raw_task_noises")) and "model" not in name:
                if parameter.shape[-1] == len(by_output):
                    masks, variance = by_output, residuals.variance_of(by_output)
                else:  # Noise that outputs share cannot exceed the least of their variances.
                    masks = mask.expand(parameter.shape[-1], -1)
                    variance = residuals.variance_of(by_output[by_output.any(-1)]).amin(-1, keepdim=True)
                yield Noise(parameter, masks, mean_to(variance.log(), parameter.shape).exp())

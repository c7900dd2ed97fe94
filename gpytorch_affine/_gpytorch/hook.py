"""The one module-registration hook, and ``make_exact``, which is all that it calls.

GPyTorch asks only the outermost kernel how to solve, and tells a kernel nothing of what holds it. Left alone,
``RBFKernel() + AffineKernel(...)`` would fall back to loose iterative solves above 800 rows.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import gpytorch
from gpytorch.kernels import Kernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import GP, ApproximateGP, ExactGP
from torch import nn

from .._priors.mean import AffineMean
from ..maps._map import AffineMap
from .distributions import LikelihoodWithGaps
from .kernel import AffineKernel, make_kernel_exact
from .standardised import allow_for_transforms, is_botorch_model
from .strategy import MODELS
from .subclasses import mix_in
from .variational import make_scale_free

M = TypeVar("M", bound=nn.Module)


def make_exact(module: M) -> M:
    """Adapt, in place, each kernel, model and marginal likelihood in ``module`` that holds an ``AffineKernel``.

    This happens by itself whenever a module is given a part. Call it after ``ModuleList.insert``, which PyTorch does
    not report. Calling it again changes nothing. Returns ``module``.

    >>> from gpytorch_affine import Pointwise
    >>> kernel = gpytorch.kernels.RBFKernel() + gpytorch.kernels.MaternKernel()
    >>> kernel.kernels.insert(0, AffineKernel(gpytorch.kernels.RBFKernel(), Pointwise(2.0)))
    >>> kernel = make_exact(kernel)
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"make_exact got a {type(module).__name__}; expected a kernel, a model or another module.")
    if "botorch.sampling.pathwise" in sys.modules:
        from . import pathwise  # noqa: F401  # It registers this package's kernels with BoTorch.
    for part in list(module.modules()):
        if is_botorch_model(part):
            allow_for_transforms(part)
        if isinstance(part, ExactMarginalLogLikelihood) and _holds(part, AffineKernel, AffineMap):
            mix_in(part, LikelihoodWithGaps)
        if not isinstance(part, Kernel | GP) or not _holds(part, AffineKernel):
            continue
        if isinstance(part, Kernel):
            make_kernel_exact(part)
        elif isinstance(part, ApproximateGP):
            make_scale_free(part)
        elif isinstance(part, ExactGP):
            MODELS[id(part)] = part
    return module


def _holds(module: nn.Module, *kinds: type) -> bool:
    return any(isinstance(part, kinds) for part in module.modules())


def _holders(module: nn.Module) -> Iterator[nn.Module]:
    """The kernels and models that have this module among their parts, at any depth.

    A ``ModuleList`` does not know its owner, and no hook sees a copy being made, so only the collector can tell.
    """
    if any(isinstance(each, dict) for each in gc.get_referrers(module)):  # If not, it is still being built.
        for each in gc.get_objects():
            if issubclass(type(each), Kernel | GP) and "_modules" in vars(each) and module in each.modules():
                yield each


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> Any:
    """Adapt whatever holds this package's modules once ``parent`` has ``child``. Returns the child to hold."""
    is_model = isinstance(parent, GP | ExactMarginalLogLikelihood) or is_botorch_model(parent)
    is_part = isinstance(child, gpytorch.Module | nn.ModuleList | nn.ModuleDict) or isinstance(parent, Kernel)
    if child is None or not (is_model or is_part):
        return None
    if is_model and any(_holds(each, AffineKernel, AffineMean, AffineMap) for each in (child, parent)):
        changed = [parent]
    elif _holds(child, AffineKernel) and not isinstance(child, GP):
        changed = [parent, *_holders(parent)]
    else:
        return None
    before = dict(parent._modules)
    parent._modules[name] = child  # PyTorch stores it only after this hook.
    try:
        for each in changed:
            make_exact(each)
    except ValueError:
        parent._modules.clear()
        parent._modules.update(before)
        raise
    for each in changed:
        if isinstance(each, ExactGP) and _holds(child, Kernel):  # The new kernel may call for another strategy.
            each.prediction_strategy = None
    return parent._modules[name]


nn.modules.module.register_module_module_registration_hook(_on_registration)

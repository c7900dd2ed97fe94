"""What ``print(model)`` shows: the parameters, and after ``fit`` what was learned and what the data left open."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpytorch.constraints import GreaterThan
from torch import Tensor

from .._kernels.anisotropic import AnisotropicKernel
from .ensemble import FINE_VARIANCE, by_name
from .field_kernel import FieldKernel

_SHOWN_VALUES = 6
_WIDTH = 100
_OPEN = 4.0  # A scale is open if the ends of its range differ by this factor.
_ORDERS = {0.5: "rough (Matérn-1/2)", 1.5: "fairly smooth (Matérn-3/2)", 2.5: "smooth (Matérn-5/2)"}
# The plain words for a raw parameter, and whether it is a variance, which is shown as a standard deviation.
_WORDS = {
    "raw_noise": ("noise", True),
    "raw_task_noises": ("noise of each output", True),
    "raw_outputscale": ("variation", True),
    "raw_fine_variance": ("detail finer than a row", True),
    "raw_lengthscale": ("lengthscale", False),
    "raw_period_length": ("period", False),
    "raw_constant": ("level", False),
}


class Learned(NamedTuple):
    """A hyperparameter in the user's units: its median, and the ends of its 90% range."""

    path: str
    median: Tensor
    lower: Tensor
    upper: Tensor

    @property
    def kind(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def is_open(self) -> bool:
        return bool((self.upper > _OPEN * self.lower).any())

    def __str__(self) -> str:
        ends = zip(*(each.flatten()[:_SHOWN_VALUES].tolist() for each in self[1:]), strict=True)
        shown = "; ".join(f"{_number(value)} ({_number(low)} to {_number(high)})" for value, low, high in ends)
        return shown + "; …" * (self.median.numel() > _SHOWN_VALUES)


def summary(model: Any) -> str:
    lines = [f"observed={model.observed!r}", *([] if model.trend is None else [f"trend={model.trend!r}"])]
    listing = "".join(f"  {line},\n" for line in (*lines, *_parameters(model)))
    text = [f"{type(model).__name__}(\n{listing})"]
    if model.ensemble.applies_to(model):
        learned = list(_learned(model))
        is_averaged = len(model.ensemble.weights) > 1
        effect = "which the error bars allow for" if is_averaged else "where one set of values stands for all"
        text += f"Learned (medians and 90% ranges, {effect}):", *_in_words(model, learned)
        text += (textwrap.fill(note, _WIDTH, subsequent_indent="  ") for note in _left_open(model, learned))
    return "\n".join(text)


def _parameters(model: Any) -> Iterator[str]:
    for name, parameter, constraint in model.named_parameters_and_constraints():
        value = parameter.detach() if constraint is None else constraint.transform(parameter.detach())
        numbers = ", ".join(f"{each:.4g}" for each in value.to_dense().flatten()[:_SHOWN_VALUES].tolist())
        shown = numbers if value.numel() == 1 else f"[{numbers}]"
        shown = shown if value.numel() <= _SHOWN_VALUES else f"<{' × '.join(map(str, value.shape))}>"
        yield f"{name.replace('raw_', '')}={shown}{'' if parameter.requires_grad else ' (frozen)'}"
    if isinstance(kernel := model.covar_module, FieldKernel):
        path = next(name for name, part in kernel.named_modules(prefix="covar_module") if part is kernel.matern)
        yield f"{path}.nu={kernel.matern.nu}"
        variances = ", ".join(f"{each:.4g}" for each in kernel.fine_variance.view(-1).tolist())
        yield from [f"covar_module.fine_variance={variances}"] * kernel.has_fine_scale


def _learned(model: Any) -> Iterator[Learned]:
    """The hyperparameters that have a range."""
    constraints = {name: each for name, _, each in model.named_parameters_and_constraints()}
    for path, values in by_name(model, model.ensemble.aligned(model, model.ensemble.ranges)).items():
        kind, constraint = path.rpartition(".")[2], constraints.get(path)
        if (values[1] == values[2]).all() or "fine_kernel" in path or kind == "raw_stretch":
            continue
        if isinstance(constraint, GreaterThan) or kind == "raw_fine_variance":
            values = values.exp() + getattr(constraint, "lower_bound", 0)
        elif constraint is not None:
            values = constraint.transform(values)
        yield Learned(path, *(values.sqrt() if _WORDS.get(kind, ("", False))[1] else values))


def _in_words(model: Any, learned: list[Learned]) -> Iterator[str]:
    kinds = [each.kind for each in learned]
    if isinstance(model.covar_module, FieldKernel):
        _, lowest, highest = (
            _ORDERS.get(order, f"very smooth (Matérn-{2 * order:.0f}/2)")
            for order in model.ensemble.ranges[:, -1].tolist()
        )
        yield f"  smoothness: {lowest if lowest == highest else f'from {lowest} to {highest}'}"
    for each in learned:
        words, is_variance = _WORDS.get(each.kind, (each.kind.removeprefix("raw_").replace("_", " "), False))
        owner = f" of {each.path.rpartition('.')[0]}" if kinds.count(each.kind) > 1 else ""
        words = f"the map's {words}" if each.path.startswith("observed.") else words
        yield f"  {words}{owner}{', as a standard deviation' * is_variance}: {each}"
    for part in model.covar_module.modules():
        if isinstance(part, AnisotropicKernel):
            yield f"  axes, at the best fit: {part.extra_repr()}"


def _left_open(model: Any, learned: list[Learned]) -> Iterator[str]:
    """What the data could not tell, and what would settle it."""
    open_kinds = {each.kind for each in learned if each.is_open}
    are_wide = sum(part.matrix.shape[-1] for part in model._rows(model.observed).parts) > 2 * len(model.observed)
    members = by_name(model, model.ensemble.aligned(model, model.ensemble.members))
    has_detail = FINE_VARIANCE in members and bool(members[FINE_VARIANCE].isfinite().any())
    has_noise = any(each.kind in ("raw_noise", "raw_task_noises") for each in learned)
    if open_kinds & {"raw_noise", "raw_task_noises"} or (has_noise and are_wide):
        what = "measurement noise from fine detail in the field" if are_wide else "how small the noise is"
        yield f"The data could not tell {what}. Pass `noise=` its variance if you know it, or 0 for exact rows."
    if "raw_fine_variance" in open_kinds:
        yield (
            "The data could not tell how much the field varies within a row. A few finer measurements, as a second "
            "data set, would."
        )
    for each in learned:
        if each.kind == "raw_lengthscale" and each.is_open:
            owner = f"model.{each.path.rpartition('.')[0]}"
            yield (
                f"The data could not tell `{owner}.lengthscale`. If you know it, set it, freeze it with "
                f"`{owner}.requires_grad_(False)`, and fit again."
            )
    if are_wide and not has_detail:
        yield (
            "The error bars take the field to vary within a row only as this kernel says, which the rows cannot show. "
            "If it has finer detail, they are too narrow: check with a few finer measurements."
        )


def _number(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.3g}"

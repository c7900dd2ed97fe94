"""What ``print(model)`` shows: the parameters, and after ``fit`` what was learned and what the data left open."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .ensemble import by_name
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
        text += "Learned (medians and 90% ranges, which the error bars allow for):", *_in_words(model, learned)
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
        yield f"covar_module.base_kernel.nu={kernel.base_kernel.nu}"
        yield from [f"covar_module.fine_variance={kernel.fine_variance:.4g}"] * kernel.has_fine_scale


def _learned(model: Any) -> Iterator[Learned]:
    """The hyperparameters that have a range."""
    transforms: dict[str, Callable[[Tensor], Tensor]] = {"covar_module.raw_fine_variance": torch.exp}
    transforms |= {name: each.transform for name, _, each in model.named_parameters_and_constraints() if each}
    for path, raw in by_name(model, model.ensemble.ranges).items():
        if (raw[1] != raw[2]).any():
            values = transforms.get(path, torch.positive)(raw)
            is_variance = _WORDS.get(path.rpartition(".")[2], ("", False))[1]
            yield Learned(path, *(values.sqrt() if is_variance else values))


def _in_words(model: Any, learned: list[Learned]) -> Iterator[str]:
    kinds = [each.kind for each in learned]
    if isinstance(model.covar_module, FieldKernel):
        _, lowest, highest = (_ORDERS[order] for order in model.ensemble.ranges[:, -1].tolist())
        yield f"  smoothness: {lowest if lowest == highest else f'from {lowest} to {highest}'}"
    for each in learned:
        words, is_variance = _WORDS.get(each.kind, (each.kind.removeprefix("raw_").replace("_", " "), False))
        owner = f" of {each.path.rpartition('.')[0]}" if kinds.count(each.kind) > 1 else ""
        yield f"  {words}{owner}{', as a standard deviation' * is_variance}: {each}"


def _left_open(model: Any, learned: list[Learned]) -> Iterator[str]:
    """What the data could not tell, and what would settle it."""
    open_kinds = {each.kind for each in learned if each.is_open}
    if open_kinds & {"raw_noise", "raw_task_noises"}:
        has_detail = any(each.kind == "raw_fine_variance" for each in learned)
        what = "measurement noise from fine detail in the field" if has_detail else "how small the noise is"
        yield f"The data could not tell {what}. Pass `noise=` its variance if you know it, or 0 for exact rows."
    if "raw_fine_variance" in open_kinds:
        yield (
            "The data could not tell how much the field varies within a row. A few finer measurements, as a second "
            "data set, would."
        )
    if "raw_lengthscale" in open_kinds:
        yield "The data could not tell the lengthscale. If you know it, pass `kernel=` with it set and frozen."


def _number(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.3g}"

"""How covariances, their multiples and their sums show the solvers what structure they have."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from linear_operator import LinearOperator
from torch import Tensor

from .._matrices.algebra import add, compose, explicit, take_rows
from .._matrices.sparse import Identity, is_selection
from .structure import KroneckerForm, LatticeForm, OutputForm


class Forms:
    """None, unless a subclass has one."""

    def latent_widths(self) -> dict[int, int] | None:
        """The widths of the blocks of U in ``latent_form``, if there is one, by the ids of their sources."""
        return None

    def latent_form(self) -> tuple[LinearOperator, Tensor]:
        """A tall U and a dense M with C = U M Uᵀ."""
        raise NotImplementedError

    def kronecker_form(self) -> KroneckerForm | None:
        return None

    def largest_kronecker_form(self) -> KroneckerForm | None:
        """That of the largest term that has one."""
        return self.kronecker_form()

    def lattice_form(self) -> LatticeForm | None:
        return None

    def output_form(self) -> OutputForm | None:
        return None


class ScaledForms(Forms):
    inner: Forms
    factor: Tensor

    def latent_widths(self) -> dict[int, int] | None:
        return self.inner.latent_widths()

    def latent_form(self) -> tuple[LinearOperator, Tensor]:
        factor, core = self.inner.latent_form()
        return factor, self.factor[..., None, None] * core

    def kronecker_form(self) -> KroneckerForm | None:
        return self._scaled_form(self.inner.kronecker_form())

    def largest_kronecker_form(self) -> KroneckerForm | None:
        return self._scaled_form(self.inner.largest_kronecker_form())

    def _scaled_form(self, form: KroneckerForm | None) -> KroneckerForm | None:
        if form is None or self.factor.dim():
            return None
        return form._replace(factors=[self.factor * form.factors[0], *form.factors[1:]])

    def lattice_form(self) -> LatticeForm | None:
        form = self.inner.lattice_form()
        return form and LatticeForm(
            form.outer, self.factor * form.cosine_variances, lambda *at: self.factor * form.entries(*at)
        )


class SumForms(Forms):
    terms: Sequence[Forms]

    def latent_widths(self) -> dict[int, int] | None:
        parts = [term.latent_widths() for term in self.terms]
        return None if None in parts else {source: width for part in parts if part for source, width in part.items()}

    def latent_form(self) -> tuple[LinearOperator, Tensor]:
        shared: dict[LinearOperator, Tensor] = {}
        for factor, core in (term.latent_form() for term in self.terms):
            shared[factor] = shared[factor] + core if factor in shared else core
        factors, cores = list(shared), list(shared.values())
        if len(factors) == 1:
            return factors[0], cores[0]
        size, start = sum(core.shape[-1] for core in cores), 0
        placed_factors, placed_cores = [], []
        for factor, core in zip(factors, cores, strict=True):
            stop = start + core.shape[-1]
            placed_factors.append(compose(factor, take_rows(Identity.of(size, core), slice(start, stop))))
            placed_cores.append(torch.nn.functional.pad(core, (start, size - stop) * 2))
            start = stop
        return reduce(add, placed_factors), reduce(torch.add, placed_cores)

    def largest_kronecker_form(self) -> KroneckerForm | None:
        forms = [form for term in self.terms if (form := term.largest_kronecker_form()) is not None]
        plain = [form for form in forms if is_selection(form.left) and is_selection(form.right)]
        return max(
            plain, key=lambda form: len(explicit(form.left).values) * len(explicit(form.right).values), default=None
        )

    def output_form(self) -> OutputForm | None:
        forms = [form for term in self.terms if (form := term.output_form()) and isinstance(form.outer, Identity)]
        if len(forms) < len(self.terms):
            return None
        return forms[0]._replace(terms=[term for form in forms for term in form.terms])

    def lattice_form(self) -> LatticeForm | None:
        """That of the largest lattice among the terms."""
        forms = [form for term in self.terms if (form := term.lattice_form()) is not None]
        if not forms:
            return None
        main = max(forms, key=lambda form: form.cosine_variances.numel())
        alike = [form for form in forms if form.cosine_variances.shape == main.cosine_variances.shape]
        variances = reduce(torch.add, (form.cosine_variances for form in alike))
        return LatticeForm(main.outer, variances, lambda *at: reduce(torch.add, (form.entries(*at) for form in alike)))

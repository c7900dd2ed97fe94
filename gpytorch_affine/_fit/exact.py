"""Maximum marginal likelihood."""

from collections.abc import Iterator

from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.models import ExactGP

from .._map import AffineMap
from .._priors.moments import Component, components
from .._progress import Progress
from .._rows import Rows
from .search import FEW_ROWS, Objective, search
from .starts import Starts


def fit_exact(model: ExactGP, max_steps: int, bar: Progress) -> tuple[bool, float, int]:
    """Whether the search converged, the log likelihood, and the number of evaluations."""
    likelihood, targets = ExactMarginalLogLikelihood(model.likelihood, model), model.train_targets
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def starts() -> Starts:
        return Starts(model, learned, lambda: model(*model.train_inputs), list(_components(model)), targets)

    objective = Objective(lambda: -likelihood(model(*model.train_inputs), targets).sum(), learned, bar)
    with objective.keeping_the_best():
        converged = search(objective, starts, max_steps, several_runs=targets.numel() <= FEW_ROWS)
    return converged, -objective.lowest * targets.numel(), objective.evaluations


def _components(model: ExactGP) -> Iterator[Component]:
    inputs = model.train_inputs[0]
    if isinstance(inputs, AffineMap):
        rows = inputs.rows(model.train_targets.device)
        return components(model.covar_module, rows, rows)
    lazy = model(*model.train_inputs).lazy_covariance_matrix
    if not hasattr(lazy, "kernel"):
        return iter(())
    rows = Rows.at(lazy.x1)
    return components(lazy.kernel, rows, rows, selected=True)

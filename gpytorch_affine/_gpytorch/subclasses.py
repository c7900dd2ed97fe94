"""Makes one object an instance of a subclass of its class, as ``torch.nn.utils.parametrize`` does."""

from functools import cache
from typing import Any


def mix_in(instance: Any, mixin: type) -> None:
    """Let ``mixin`` override GPyTorch's methods on this instance, but not those of a user's class."""
    if not isinstance(instance, mixin):
        instance.__class__ = _subclass(instance.__class__, mixin)


@cache
def _subclass(kind: type, mixin: type) -> type:
    if issubclass(mixin, kind):
        return mixin

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:  # Pickle could not find the subclass by its name.
        return _blank, (kind, mixin), self.__getstate__()

    bases = (mixin, kind) if kind.__module__.startswith("gpytorch.") else (kind, mixin)
    return type(kind.__name__, bases, {"__module__": kind.__module__, "__reduce_ex__": reduce})


def _blank(kind: type, mixin: type) -> Any:
    return object.__new__(_subclass(kind, mixin))

"""Maps that describe what is observed or asked."""

from ._groups import average, total

__all__ = ["average", "total"]

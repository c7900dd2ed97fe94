"""Gives BoTorch's pathwise sampler the features of any kernel that holds an ``AffineKernel``.

It imports BoTorch, and so is itself imported only once the user has done that.
"""

from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from botorch.sampling.pathwise.features.maps import FeatureMap
from torch import Tensor, nn

from .._priors.features import FourierFeatures
from .._priors.terms import flatten_kernel
from ..maps._functionals import Functionals
from .kernel import ExactKernel


class AffineFeatureMap(FeatureMap):
    """φ with k(x, y) ≈ φ(x) · φ(y), at the kernel's present parameters."""

    def __init__(self, kernel: ExactKernel, *, num_inputs: int, num_outputs: int) -> None:
        super().__init__()
        self.kernel, self._features = kernel, FourierFeatures(flatten_kernel(kernel), num_outputs // 2)
        self.num_outputs, self.batch_shape = self._features.width, kernel.batch_shape
        self.input_transform, self.output_transform = nn.Identity(), nn.Identity()  # BoTorch may chain others to them.

    def forward(self, x: Tensor) -> Tensor:
        return self._features(flatten_kernel(self.kernel), Functionals.at(x)).to(x.dtype)


@GenKernelFeatures.register(ExactKernel)
def _(kernel: ExactKernel, **sizes: int) -> AffineFeatureMap:
    return AffineFeatureMap(kernel, **sizes)

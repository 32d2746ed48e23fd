"""A DeepONet on the leading modes of its input."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..arrays import Array, as_tensor, check_whole
from .mesh_net import Boundary, MeshNet, shares
from .mlp import perceptron
from .pod import principal_modes, relevance

_SIZE = 1.5  # the root-mean-square length of the vector of coefficients


class PODDeepONet(MeshNet):
    r"""An operator between functions on any two sets of points, such as the nodes of meshes.

    .. math:: f(u)(x) = g(x)\; b(c) \cdot t(x)

    :math:`c` holds the coefficients of :math:`u` in a proper orthogonal decomposition, which
    :func:`fit` and ``normalize`` take from the training inputs alone. The branch :math:`b` and the
    trunk :math:`t` are perceptrons (Lu et al., 2022). The default sizes are the GenUQ paper's.

    Args:
        points: Where the output is given, ``(count, dims)``. :meth:`at` evaluates elsewhere.
            The inputs may have any fixed shape, and their points need not be known.
        weights: The points' quadrature weights, such as a lumped mass matrix. They weigh the
            energy score in training.
        boundary: :math:`g`, as its values at ``points`` or as a function of them. Where it is zero,
            every draw is.
        channels: Makes the output ``(examples, channels, count)`` and not ``(examples, count)``.
        input_weights: Quadrature weights along the inputs' last axis, for the decomposition.
        modes: The most coefficients.
        width: The perceptrons' width, and the number of terms in their product.
        depth: Their number of hidden layers.
        gated: Multiplies the branch by a linear map of :math:`c`, which suits operators that are
            nearly linear and noise that grows with the signal. The paper's has none.
        training_points: A step under the energy score takes so many points at random, which makes
            its cost independent of the mesh. With ``None`` it takes all.

    Example:
        >>> import pyro_genuq as gq
        >>> x = torch.linspace(0, 1, 30)
        >>> method = gq.GenUQ(PODDeepONet(x, boundary=lambda x: x * (1 - x)))
        >>> method.normalize(torch.randn(50, 20), torch.randn(50, 1) * x * (1 - x))
        >>> with method.net.at([0.0, 0.123]):
        ...     (method.sample(torch.randn(1, 20), 1) == 0).tolist()
        [[[True, False]]]
    """

    input_weights: Tensor
    mean: Tensor
    basis: Tensor

    def __init__(
        self,
        points: Array,
        *,
        weights: Array | None = None,
        boundary: Boundary | None = None,
        channels: int | None = None,
        input_weights: Array | None = None,
        modes: int = 200,
        width: int = 128,
        depth: int = 5,
        gated: bool = True,
        training_points: int | None = 512,
    ) -> None:
        super().__init__(points, weights, boundary, channels, training_points)
        for name, size in (("modes", modes), ("depth", depth)):
            check_whole(size, name)
        self.modes, self.width, self.depth, self.gated = modes, width, depth, gated
        self.branch = perceptron([modes, *[width] * depth, width * (channels or 1)])
        self.linear = nn.Linear(modes, width * (channels or 1)) if gated else None
        if gated:  # the branch starts out nearly linear
            for matrix in (p for p in self.branch.parameters() if p.ndim > 1):
                matrix.data *= 0.5
        self.trunk = perceptron([self.points.shape[1], *[width] * depth, width])
        given = as_tensor(1.0 if input_weights is None else input_weights, "input_weights")
        self.register_buffer("input_weights", shares(given, given.numel(), "input_weights"))
        self.register_buffer("mean", torch.empty(0))
        self.register_buffer("basis", torch.empty(0))
        self.genuq_weights = ["branch.*.bias"]
        self.to(self.points.device)

    def fit_basis(self, batches: Tensor | Iterable[Tensor], scale: Tensor | None = None) -> None:
        """Take the decomposition from inputs, or from batches of them. Methods call it.

        ``scale`` holds the usual size of each channel or column, where their units differ.
        """
        remaining = iter([batches] if isinstance(batches, Tensor) else batches)
        if (first := next(remaining, None)) is None:
            raise ValueError("There are no batches. Give a list or a DataLoader, not an iterator.")
        shape, root = first.shape[1:], self.input_weights.double().sqrt().squeeze()
        if root.ndim and shape[-1:] != root.shape:
            raise ValueError(
                f"There are {len(root)} input_weights, but an input has shape {tuple(shape)}. "
                "Give one for each point along its last axis."
            )
        if scale is not None:
            root = root * scale.reciprocal().where(scale > 0, 0).to(root)
        root = root.expand(shape).flatten()
        rows = (u.reshape(len(u), -1).to(root) * root for u in chain([first], remaining))
        mean, modes, variances = principal_modes(rows, self.modes)
        basis = self.points.new_zeros(len(root), self.modes)
        basis[:, : len(modes)] = (modes * root).T * (_SIZE / variances.sum().sqrt())
        self.fill(mean=(mean / root).where(root > 0, 0).reshape(shape).to(basis), basis=basis)

    def weigh_modes(
        self, batches: Iterable[tuple[Tensor, Tensor]], loc: Tensor, scale: Tensor
    ) -> None:
        """Scale each coefficient by how much it says of the targets, ``(v - loc) / scale``.

        Otherwise the branch misses weak modes that the operator amplifies, and uses those that it
        damps to learn noisy examples by heart. Methods call it after :meth:`fit_basis`.
        """
        root = self.quadrature_weights.double().sqrt()
        unit, loc = root * scale.reciprocal().where(scale > 0, 0).to(root), loc.to(root)
        rows = (
            (self._coefficients(u.to(self.basis)), ((v.to(root) - loc) * unit).flatten(1))
            for u, v in batches
        )
        self.basis = self.basis * relevance(rows).to(self.basis)

    def _coefficients(self, u: Tensor) -> Tensor:
        return (u - self.mean).reshape(len(u), -1) @ self.basis

    def forward(self, u: Tensor) -> Tensor:
        """Map ``(examples, ...)`` to ``(examples, count)`` or ``(examples, channels, count)``."""
        if not self.basis.numel():
            raise ValueError(
                "This PODDeepONet has no basis yet. Call gq.fit or method.normalize(x, y) first, "
                "or net.fit_basis(x) if it is used on its own or inside another network."
            )
        if u.shape[1:] != self.mean.shape:
            raise ValueError(
                f"This PODDeepONet's basis is for inputs of shape {tuple(self.mean.shape)}, not "
                f"{tuple(u.shape[1:])}. Interpolate them onto the points that it was trained on."
            )
        points, envelope = self.in_use()
        functions = self.trunk(points) * (envelope[:, None] / self.width**0.5)
        coefficients = self._coefficients(u)
        terms = self.branch(coefficients)
        terms = terms if self.linear is None else self.linear(coefficients) * (1 + terms)
        return (terms.unflatten(1, (self.channels, -1)) if self.channels else terms) @ functions.T

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, for model files. The true points are among the tensors."""
        names = ("channels", "modes", "width", "depth", "gated", "training_points")
        return {"points": self.points[:1].tolist()} | {name: getattr(self, name) for name in names}

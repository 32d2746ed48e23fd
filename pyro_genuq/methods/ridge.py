"""Baselines with no network: ridge regression plus its residuals, and climatology."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from ..infer import EnergyScore
from .base import data_plate
from .moments import Moments
from .normalization import Normalizer
from .predictor import Predictor

_PENALTIES = torch.logspace(2, -8, 21).tolist()  # shares of the features' total sum of squares
_RANK = 1024  # principal components that are kept
_ROUNDS = 50  # of conjugate gradients, where targets are missing
_JUDGES = 256  # outputs that the penalty is chosen on
_BLOCK = 2**23  # numbers in a block of draws, and in the stored residuals
type Fold = tuple[Tensor, Tensor]  # the rows to train on and the rows to hold out


class Ridge(Predictor):
    r""":math:`y = A x + B x^2 + c + r`, with :math:`r` one whole residual of a held-out example.

    :func:`fit` solves it in closed form. Cross-validation chooses the penalty and whether the
    inputs' squares help, and gives the residuals.

    Example:
        >>> import pyro_genuq as gq
        >>> x, method = torch.randn(100, 3), Ridge()
        >>> _ = gq.fit(method, x, 2 * x[:, 0] + 1)
        >>> method.predict([[3.0, 0, 0]]).mean.round(decimals=2)
        tensor([7.])
    """

    block_copies = 3
    degrees: Sequence[int] = (1, 2)
    basis: Tensor  # (features, rank)
    coefficients: Tensor  # (1 + rank, P)
    residuals: Tensor  # (count, *points)

    def __init__(self) -> None:
        super().__init__()
        self.inputs, self.outputs = Normalizer("x"), Normalizer("y")
        for name in ("basis", "coefficients", "residuals"):
            self.register_buffer(name, torch.empty(0))
        self.loss = EnergyScore(16, vectorize_particles=True, max_plate_nesting=1)

    @property
    def device(self) -> torch.device:
        return self.residuals.device

    def model(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Pyro model: the latent site ``"residual"``, an index, and the site ``"y"``."""
        mean = self._mean(x)
        with data_plate(len(x)):
            index = pyro.sample("residual", dist.Categorical(mean.new_ones(len(self.residuals))))
            values = self.outputs.decode(mean + self.residuals[index])
            return pyro.sample("y", dist.Delta(values, event_dim=mean.ndim - 1), obs=y)

    def blocks(self, x: Tensor, num_samples: int) -> Iterator[Tensor]:
        for part in x.split(max(1, _BLOCK // (num_samples * self._mean(x[:1]).numel()))):
            index = torch.randint(len(self.residuals), (num_samples, len(part)), device=self.device)
            yield self.outputs.decode(self._mean(part) + self.residuals[index])

    def normalize_batches(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Nothing to do: solving sets the units."""

    def sample_weights(
        self, num_samples: int = 1000, *, seed: int | None = None
    ) -> dict[str, Tensor]:
        """The intercept, in normalised units, once for each draw."""
        return {"intercept": self.coefficients[0].expand(num_samples, -1)}

    def settings(self) -> dict[str, Any]:
        return {}

    def solve(self, x: Tensor, y: Tensor, rows: Tensor, folds: Sequence[Fold]) -> Tensor:
        """Fit to ``rows``, and return each example's held-out residual, or NaN if it has none."""
        like = torch.empty(0, device=self.device)
        for units, values in ((self.inputs, x), (self.outputs, y)):
            moments = Moments(units.name, values)
            moments.add(values[rows])
            if units is self.outputs:
                moments.check_seen(())
            units.assign(*moments.pooled((), borrow=units is self.outputs), moments.dtype, like)
        targets = self.outputs.encode(y.to(self.device)).reshape(len(y), -1)
        judges = targets[:, torch.randperm(targets.shape[1])[:_JUDGES]].double()
        trials = []
        for degree in self.degrees:
            features = self._features(x, degree)
            basis = _principal_directions(features[rows])
            scores = (features @ basis).double()
            errors = sum(_Path(scores, fold[0]).errors(judges, fold[1]) for fold in folds)
            least, index = torch.as_tensor(errors).min(0)
            trials.append((float(least), _PENALTIES[int(index)], basis, scores))
        _, penalty, basis, scores = min(trials, key=lambda trial: trial[0])
        residuals = torch.full_like(targets, torch.nan)
        for train, held in folds:
            coefficients = _Path(scores, train).solution(targets, penalty)
            residuals[held] = targets[held] - _predicted(scores[held].to(targets), coefficients)
        known = residuals[~residuals.isnan().all(1)]
        if not len(known):
            raise ValueError("Every held-out output is missing. Give more examples with outputs.")
        most = max(64, min(4096, _BLOCK // targets.shape[1]))
        kept = without_gaps(known[torch.randperm(len(known))[:most]])
        coefficients = _Path(scores, rows).solution(targets, penalty)
        self.fill(basis=basis, coefficients=coefficients, residuals=kept.reshape(-1, *y.shape[1:]))
        return residuals.reshape(y.shape) * self.outputs.scale

    def _features(self, x: Tensor, degree: int) -> Tensor:
        z = self.inputs.encode(x.to(self.device)).reshape(len(x), -1).nan_to_num()
        return (
            torch.cat([z, (z**2 - 1) / 2**0.5], 1) if degree == 2 else z[:, : degree * z.shape[1]]
        )

    def _mean(self, x: Tensor) -> Tensor:
        if not len(self.residuals):
            raise ValueError(f"This {type(self).__name__} is not fitted. Call gq.fit first.")
        if x.shape[1:] != self.inputs.loc.shape:
            raise ValueError(
                f"An example of x has shape {tuple(x.shape[1:])}, but the method was fitted on "
                f"{tuple(self.inputs.loc.shape)}. Put examples first, even just one."
            )
        features = self._features(x, len(self.basis) // self.inputs.loc.numel())
        scores = (features.to(self.basis) @ self.basis).to(self.coefficients)
        return _predicted(scores, self.coefficients).reshape(len(x), *self.residuals.shape[1:])


class Climatology(Ridge):
    """Draws like the training outputs, whatever the input. Any useful model beats it."""

    degrees = (0,)


class _Path:
    """Ridge solutions on some rows, for any penalty, from one eigendecomposition."""

    def __init__(self, scores: Tensor, rows: Tensor) -> None:
        self.scores, self.rows, self.centre = scores, rows, scores[rows].mean(0)
        centred = scores[rows] - self.centre
        values, self.vectors = torch.linalg.eigh(centred.T @ centred)
        # The design's columns are orthogonal, with the intercept's first.
        self.design = functional.pad(centred @ self.vectors, (1, 0), value=1)
        self.squares = functional.pad(values.clamp_min(0), (1, 0), value=len(rows))[:, None]

    def solution(self, targets: Tensor, penalty: float, tolerance: float = 1e-7) -> Tensor:
        """The intercept above the slopes, for each column of targets on the rows that it has."""
        ridge = torch.full_like(self.squares, penalty * float(self.squares[1:].sum()) + 1e-30)
        ridge[0] = 1e-30
        blocks = targets.split(max(1, _BLOCK // len(targets)), dim=1)
        weights = torch.cat(
            [self._solved(b[self.rows].double(), ridge, tolerance) for b in blocks], 1
        )
        slopes = self.vectors @ weights[1:]
        return torch.cat([weights[:1] - self.centre @ slopes, slopes]).to(targets)

    def errors(self, targets: Tensor, held: Tensor) -> Tensor:
        """The squared error on the held rows, for each penalty."""
        solutions = (self.solution(targets, penalty, 1e-2) for penalty in _PENALTIES)
        gaps = (_predicted(self.scores[held], each) - targets[held] for each in solutions)
        return torch.stack([gap.square().nansum() for gap in gaps])

    def _solved(self, targets: Tensor, ridge: Tensor, tolerance: float) -> Tensor:
        """Conjugate gradients on each column, preconditioned by the solution without gaps."""
        seen, residual = ~targets.isnan(), self.design.T @ targets.nan_to_num()
        direction = residual / (self.squares + ridge)
        if seen.all():
            return direction
        weights, size = torch.zeros_like(residual), (residual * direction).sum(0)
        enough = tolerance**2 * size
        for _ in range(_ROUNDS):
            image = self.design.T @ (self.design @ direction * seen) + ridge * direction
            step = (size / (direction * image).sum(0)).where(size > enough, 0)
            weights, residual = weights + step * direction, residual - step * image
            turned = residual / (self.squares + ridge)
            size, before = (residual * turned).sum(0), size
            if (size <= enough).all():
                break
            direction = turned + (size / before).where(before > 0, 0) * direction
        return weights


def _predicted(scores: Tensor, coefficients: Tensor) -> Tensor:
    return torch.addmm(coefficients[0], scores, coefficients[1:])


def _principal_directions(features: Tensor) -> Tensor:
    if min(features.shape) > _RANK:
        return torch.svd_lowrank(features, _RANK, niter=1)[2]
    return torch.linalg.svd(features, full_matrices=False)[2].T.contiguous()


def without_gaps(kept: Tensor) -> Tensor:
    """Residuals with each gap filled from another row, or else from another point."""
    ordered, seen = kept.sort(0).values, (~kept.isnan()).sum(0)  # NaN sorts last
    own = ordered.gather(0, (torch.rand_like(kept) * seen).long())
    pool = kept[~kept.isnan()]
    others = pool[torch.randint(len(pool), kept.shape)]
    return kept.where(~kept.isnan(), own.where(seen >= min(5, len(kept)), others))

"""What a call of ``fit`` reports."""

from dataclasses import dataclass, field


class DivergenceWarning(RuntimeWarning):
    """Training blew up, and the best weights before that were kept."""


class CalibrationWarning(RuntimeWarning):
    """Too few unseen examples were held out to vouch for a method's spread."""


class UnresolvedWarning(RuntimeWarning):
    """A PDE solve did not converge, or does not meet its equation or its tolerance."""


@dataclass
class History:
    """Scores per example, in normalised units. Entry ``i`` of each list is epoch ``i + 1``.

    For a PDE solver, ``train`` and ``validation`` hold the relative residual at the collocation
    points and at fresh ones, after each resolution or each twentieth of the steps.

    Attributes:
        train: The mean loss over the epoch's minibatches.
        validation: The held-out loss at the epoch's end. Empty without validation data.
        learning_rate: The rate at the epoch's last step.
        best_epoch: The epoch whose weights were kept; 0 for the starting weights.
        diverged: Whether training stopped because the loss blew up.
        split: How examples were held out, in a few words.
        spread: The factor by which calibration scaled the noise.
        seconds: The wall-clock time.
        error: The estimated relative error of a :class:`QEP` that its equation determines.
        resolved: False if a PDE solve ended with an :class:`UnresolvedWarning`.
        tolerance_met: Whether ``error`` is within the solver's tolerance, where there is one.
    """

    train: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    learning_rate: list[float] = field(default_factory=list)
    best_epoch: int = 0
    diverged: bool = False
    split: str = ""
    spread: float = 1.0
    seconds: float = 0.0
    error: float | None = None
    resolved: bool = True
    tolerance_met: bool | None = None

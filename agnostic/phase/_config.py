"""The settings of phase training."""

from dataclasses import dataclass

from agnostic.optim._internal import (
    DECAY,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    SHARE,
    Check,
    integer,
    one_of,
    optional,
    setting,
    settle,
)

MAX_WINDOW = 32

_WINDOW = Check(
    f"an integer from 1 to {MAX_WINDOW}", lambda x: type(x) is int and 1 <= x <= MAX_WINDOW
)


@dataclass(frozen=True, kw_only=True)
class DeterministicPhaseConfig:
    """When gradients are predicted, and how. The defaults are guarded; see ``docs/phase.md``.

    >>> DeterministicPhaseConfig(predictor="linear", history_window=4).correct_every
    5
    """

    warmup_steps: int = setting(10, integer(0))
    """True gradients before the first cycle."""
    full_steps: int = setting(5, integer(1))
    """True gradients at the start of each cycle."""
    predict_steps: int = setting(20, integer(1))
    """The length of the stretch that follows, its corrections included."""
    correct_every: int = setting(5, integer(1))
    """The positions of that stretch that are multiples of this take a true gradient."""
    adaptive_phases: bool = setting(True, FLAG)
    """Whether both lengths follow the trend of the loss."""
    loss_threshold: float = setting(0.1, NON_NEGATIVE)
    """The relative rise of the loss beyond which cycles get more true gradients."""
    max_grad_norm: float | None = setting(1.0, optional(POSITIVE))
    """The cap on the L2 norm of a prediction, over all tensors together."""

    guarded: bool = setting(True, FLAG)
    """Whether to scale predictions by trust, and stop them while it is low or the loss rises."""
    min_trust: float = setting(0.15, FRACTION)
    """The least trust at which a guarded trainer predicts."""

    predictor: str = setting("mean", one_of("mean", "linear"))
    """A running mean of the gradients, or a line fitted to the latest ones."""
    mean_decay: float = setting(0.98, DECAY)
    """Mean: the factor by which a gradient's weight shrinks with each later one."""
    history_window: int = setting(8, _WINDOW)
    """Linear: how many gradients the line is fitted to."""
    history_decay: float = setting(0.95, SHARE)
    """Linear: the factor by which a gradient's weight shrinks with each step."""
    residual_threshold: float | None = setting(0.5, optional(NON_NEGATIVE))
    """Linear: the residual's norm, over the latest gradient's, that forces a correction."""

    def __post_init__(self) -> None:
        settle(self)

"""Schedules that go one way."""

import math
from dataclasses import dataclass

from agnostic.backend._internal import Array, Namespace
from agnostic.errors import OptimError
from agnostic.optim._formulas import between, half_cosine, periods, power, remaining
from agnostic.optim._rates import Schedule
from agnostic.optim._settings import (
    NON_NEGATIVE,
    POSITIVE,
    conventions,
    integer,
    optional,
    required,
    setting,
    several,
)


@dataclass(frozen=True)
class Constant(Schedule):
    """`lr` at every step."""

    lr: float = required(NON_NEGATIVE)

    def lr_at(self, xp: Namespace, t: Array) -> Array:
        return xp.full_like(t, self.lr)


@dataclass(frozen=True)
class Linear(Schedule):
    """A straight line, up or down, from `lr` to `final_lr`, where it stays after `steps`.

    >>> [Linear(1.0, steps=4)(t) for t in (0, 1, 4, 9)]
    [1.0, 0.75, 0.0, 0.0]
    """

    lr: float = required(NON_NEGATIVE)
    steps: int = required(integer(1))
    final_lr: float = setting(0.0, NON_NEGATIVE, keras=1e-4)
    like: str | None = conventions("torch", "optax", "keras")

    def lr_at(self, xp: Namespace, t: Array) -> Array:
        return between(self.lr, self.final_lr, remaining(xp, t, self.steps))


@dataclass(frozen=True)
class Polynomial(Linear):
    """`final_lr + (lr − final_lr) (1 − t / steps)^power`, which stays at `final_lr`."""

    power: float = setting(1.0, POSITIVE)

    def lr_at(self, xp: Namespace, t: Array) -> Array:
        return between(self.lr, self.final_lr, remaining(xp, t, self.steps) ** self.power)


@dataclass(frozen=True)
class Cosine(Schedule):
    """Half a cosine from `lr` to `final_lr` (Loshchilov and Hutter, 2017).

    After `steps` it stays at `final_lr`, but with ``like="torch"`` it rises again. `final_lr` is a
    rate in every convention: for the `alpha` of optax and Keras, give ``alpha * lr``.

    >>> [round(Cosine(1.0, steps=10)(t), 3) for t in (0, 2, 5, 10, 15)]
    [1.0, 0.905, 0.5, 0.0, 0.0]
    """

    lr: float = required(NON_NEGATIVE)
    steps: int = required(integer(1))
    final_lr: float = setting(0.0, NON_NEGATIVE)
    like: str | None = conventions("torch", "optax", "keras")

    def lr_at(self, xp: Namespace, t: Array) -> Array:
        stays = self.like != "torch"
        left = remaining(xp, t, self.steps) if stays else (self.steps - t) / self.steps
        return between(self.lr, self.final_lr, half_cosine(xp, left))


@dataclass(frozen=True)
class Exponential(Schedule):
    """`lr × gamma^(t / steps)`, which stops at `final_lr` if that is above 0.

    `Step` is its staircase form.
    """

    lr: float = required(NON_NEGATIVE)
    gamma: float = required(POSITIVE)
    steps: int = setting(1, integer(1))
    final_lr: float = setting(0.0, NON_NEGATIVE)
    like: str | None = conventions("torch", "optax", "keras")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.final_lr and (self.final_lr - self.lr) * (self.gamma - 1) < 0:
            raise OptimError(
                f"Exponential never reaches final_lr={self.final_lr} from lr={self.lr} with "
                f"gamma={self.gamma}. Use a gamma below 1 to fall, and above 1 to rise."
            )

    def lr_at(self, xp: Namespace, t: Array) -> Array:
        exponent = t / self.steps
        if self.final_lr and self.lr and self.gamma != 1:
            # Stopping the exponent serves growth too, which would otherwise overflow.
            exponent = xp.clip(exponent, None, math.log(self.final_lr / self.lr, self.gamma))
        return self.lr * power(xp, self.gamma, exponent)


@dataclass(frozen=True)
class Step(Schedule):
    """`lr`, multiplied by `gamma` every `step_size` steps or at each of `milestones`.

    The rate drops at the milestone itself, and in Keras one step later.

    >>> [round(Step(1.0, milestones=(2, 4))(t), 3) for t in range(5)]
    [1.0, 1.0, 0.1, 0.1, 0.01]
    """

    lr: float = required(NON_NEGATIVE)
    step_size: int | None = setting(None, optional(integer(1)))
    gamma: float = setting(0.1, POSITIVE)
    milestones: tuple[int, ...] = setting((), several(integer(0)))
    like: str | None = conventions("torch", "optax", "keras")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.step_size) == bool(self.milestones):
            raise OptimError(
                f"Step needs either step_size or milestones, but got step_size={self.step_size} "
                f"and milestones={self.milestones}."
            )

    def lr_at(self, xp: Namespace, t: Array) -> Array:
        if self.step_size:
            return self.lr * power(xp, self.gamma, periods(xp, t, self.step_size))
        rate = xp.full_like(t, self.lr)
        for milestone in self.milestones:
            passed = t > milestone if self.like == "keras" else t >= milestone
            rate = xp.where(passed, self.gamma * rate, rate)
        return rate

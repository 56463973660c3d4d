"""Rules with the options that change their formula or their slots, for tests over every rule."""

from agnostic import optim
from agnostic.optim import schedules

VARIANTS = [
    optim.SGD(momentum=0.9, dampening=0.2, weight_decay=0.1),
    optim.SGD(momentum=0.9, nesterov=True, like="keras"),
    optim.Adam(amsgrad=True, like="optax"),
    optim.AdamW(schedules.Warmup(schedules.Cosine(0.01, 5), 2, 0.1), amsgrad=True, like="keras"),
    optim.NAdam(weight_decay=0.1, decoupled_weight_decay=True, like="optax"),
    optim.RAdam(betas=(0.9, 0.9), like="optax"),
    optim.Adamax(schedules.Restarts(0.01, 2, t_mult=2), like="keras"),
    optim.Adagrad(schedules.OneCycle(0.1, 10), lr_decay=0.1, like="optax"),
    optim.RMSprop(momentum=0.9, centered=True),
    optim.RMSprop(schedules.Step(0.01, 2), momentum=0.9, like="keras"),
    optim.Rprop(like="optax"),
    optim.ASGD(lambd=0.1, t0=1),
    optim.FTRL(0.1, lr_power=-0.3, l1=0.01, l2=0.1, l2_shrinkage=0.1, like="keras"),
    optim.LAMB(weight_decay=0.1, like="keras"),
    optim.LARS(weight_decay=0.1, nesterov=True, like="optax"),
    optim.Adafactor(0.01, momentum=0.9, min_dim_size_to_factor=2, like="optax"),
    optim.Adan(weight_decay=0.1),
    optim.AdEMAMix(warmup_steps=3),
    optim.ADOPT(clip_power=None),
    optim.ScheduleFreeAdamW(warmup_steps=3, weight_decay=0.1, like="optax"),
    optim.Muon(like="optax"),
]

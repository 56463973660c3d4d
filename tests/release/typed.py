"""A user's module for `mypy --strict`. Each `ignore` is an error unless mypy sees the mistake."""

from typing import assert_type

import agnostic as ag
import agnostic_conformance
import agnostic_jax
import agnostic_tensorflow
import agnostic_torch

rule = ag.optim.AdamW(lr=1e-3, weight_decay=0.01)
assert_type(rule, ag.optim.AdamW)
assert_type(ag.optim.Clip(rule, global_norm=1.0).bind({}), ag.optim.Optimizer)
assert_type(ag.snapshot.Repository("run").steps(), list[int])
assert_type(ag.vae.TopicModel(n_topics=3).fit([[1]]), ag.vae.TopicModel)
assert_type(ag.get_backend("numpy").devices(), list[str])

ag.optim.AdamW(rate=1e-3)  # type: ignore[call-arg]
ag.optim.AdamV()  # type: ignore[attr-defined]
ag.optimizers.AdamW()  # type: ignore[attr-defined]
ag.vae.TopicModel(n_topics="ten")  # type: ignore[arg-type]
agnostic_torch.Optimizer([], "adamw")  # type: ignore[arg-type]
agnostic_torch.Optimiser([], rule)  # type: ignore[attr-defined]
agnostic_jax.as_optax("adamw")  # type: ignore[arg-type]
agnostic_tensorflow.KerasOptimizer("adamw")  # type: ignore[arg-type]
agnostic_conformance.assert_same(abs, grads=True)  # type: ignore[call-arg]

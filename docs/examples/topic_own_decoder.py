"""A decoder of one's own, trained beside a built-in one: python topic_own_decoder.py [BACKEND]."""

import sys

import numpy as np
from scipy import sparse

import agnostic as ag


class LabelDecoder:
    """Predicts one-hot labels from topic proportions, so that topics line up with the labels."""

    name = "labels"

    def __init__(self, n_labels, n_topics):
        self.dim_obs, self.n_topics = n_labels, n_topics

    def init(self, key):
        return {"weight": ag.random.normal(key, (self.n_topics, self.dim_obs))}

    def forward_with_llik(self, params, log_z, y, null):
        xp = ag.array_namespace(log_z)
        log_p = ag.special.log_softmax(xp.exp(log_z) @ params["weight"])
        return xp.exp(log_p), xp.sum(y * log_p, axis=1)


labels = np.eye(3)[np.arange(300) % 3]
counts = sparse.csr_array(np.random.default_rng(0).poisson(np.repeat(labels, 20, axis=1) + 0.05))

levels = [ag.vae.LevelData(counts, target=(counts, labels))]
encoder = ag.vae.TopicEncoder(60, 3)
decoders = [[ag.vae.PoissonDecoder(60, 3), LabelDecoder(3, 3)]]
backend = sys.argv[1] if len(sys.argv) > 1 else "numpy"
config = ag.vae.TrainConfig(backend=backend, epochs=20, minibatch_size=32, learning_rate=0.03)
fit = ag.vae.train_mixed_multi_decoder(levels, encoder, decoders, [1.0, 5.0], config)

(llik,) = ag.vae.level_llik(levels, encoder, decoders, fit.params, decoder_weights=[0, 1])
print(f"probability of the right label: {np.exp(llik):.2f}")

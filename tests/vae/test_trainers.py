import logging
import threading

import numpy as np
import pytest
from scipy import sparse, special

import agnostic as ag
from agnostic import vae
from agnostic.vae import LevelData, level_llik, train_mixed, train_mixed_multi_decoder
from vae.kit import (
    LinearEncoder,
    PlainDecoder,
    assert_same_bits,
    config,
    execution,
    on_host,
    planted,
)

X = planted(rows=70)[0]
COARSE = X.reshape(70, 6, 4).sum(axis=2)
FROZEN = {"learning_rate": 1e-20, "weight_decay": 0}


def built_in():
    return vae.TopicEncoder(24, 3, hidden=8), [vae.MultinomialDecoder(24, 3)]


def two_levels():
    x = sparse.csr_array(X)
    decoders = [vae.PoissonDecoder(6, 3), vae.MultinomialDecoder(24, 3)]
    return [LevelData(x, None, COARSE), LevelData(x)], built_in()[0], decoders


def by_hand(encoder, decoder, y, smoothing=1e-4):
    """Each row's log-likelihood and KL under `LinearEncoder` and `PlainDecoder`, in float64."""
    mean = X / X.sum(axis=1, keepdims=True) @ encoder["w"]
    z = (1 - smoothing) * special.softmax(mean, axis=1) + smoothing / 3
    pi = z @ special.softmax(decoder["logits"], axis=1)
    return (y * np.log(pi + 1e-8)).sum(axis=1), 0.5 * (mean**2).sum(axis=1)


def test_one_step_is_torchs_clipped_adamw_on_the_mean_loss():
    torch = pytest.importorskip("torch")
    parts = [LevelData(X)], LinearEncoder(24, 3), [PlainDecoder(24, 3)]
    start = train_mixed(*parts, config(epochs=0)).params
    options = {"minibatch_size": 70, "topic_smoothing": 0.1, "grad_clip": 5.0, "epochs": 4}
    fit = train_mixed(*parts, config(**options, decoder_learning_rate=0.03))
    w, logits = (
        torch.tensor(x, requires_grad=True)
        for x in (start["encoder"]["w"], start["decoders"][0]["logits"])
    )
    opt = torch.optim.AdamW([{"params": [w]}, {"params": [logits], "lr": 0.03}], lr=0.01)
    x = torch.tensor(X, dtype=torch.float32)
    for _ in range(4):
        mean = x / x.sum(1, keepdim=True) @ w
        pi = (0.9 * mean.softmax(1) + 0.1 / 3) @ logits.softmax(1)
        opt.zero_grad()
        (0.5 * (mean**2).sum(1) - (x * (pi + 1e-8).log()).sum(1)).mean().backward()
        torch.nn.utils.clip_grad_norm_([w, logits], 5.0)
        opt.step()
    np.testing.assert_allclose(fit.params["encoder"]["w"], w.detach(), atol=1e-5)
    np.testing.assert_allclose(fit.params["decoders"][0]["logits"], logits.detach(), atol=1e-5)


def test_a_users_parts_get_dense_batches_and_the_trace_follows_its_definition(be):
    x = sparse.csr_array(X)
    levels = [LevelData(x, None, (COARSE, x)), LevelData(x)]
    decoders = [[PlainDecoder(6, 3), PlainDecoder(24, 3)], [PlainDecoder(24, 3)] * 2]
    encoder, settings = LinearEncoder(24, 3), config(backend=be.name, epochs=1, **FROZEN)
    fit = train_mixed_multi_decoder(levels, encoder, decoders, [0.25, 2.0], settings)
    params = ag.convert(fit.params, "numpy")
    (a, b), (c, d) = params["decoders"]
    rows = [by_hand(params["encoder"], *pair) for pair in ((a, COARSE), (b, X), (c, X), (d, X))]
    llik = [0.25 * rows[at][0] + 2 * rows[at + 1][0] for at in (0, 2)]
    # The second level's decoders share one target, which counts once.
    assert fit.scores.llik == pytest.approx([np.sum(llik) / (3 * X.sum())], rel=1e-5)
    assert fit.scores.kl == pytest.approx([rows[0][1].mean()], rel=1e-5)
    assert (fit.status, ag.get_backend(fit.params)) == ("finished", be)
    assert fit.execution == execution(be)
    scored = level_llik(levels, encoder, decoders, fit.params, decoder_weights=[0.25, 2.0])
    assert scored == pytest.approx(np.mean(llik, axis=1), rel=1e-5)


def test_level_llik_changes_nothing_and_ignores_the_batch_size():
    fit = train_mixed(*two_levels(), config())
    before = ag.convert(fit.params, "numpy")
    scores = [level_llik(*two_levels(), fit.params, 1e-4, size) for size in (1, 32, 1000)]
    np.testing.assert_allclose(scores[1:], [scores[0]] * 2, rtol=1e-6)
    assert level_llik(*two_levels(), fit.params, 0.5)[1] != pytest.approx(scores[0][1], rel=1e-4)
    assert_same_bits(fit.params, before)


def test_level_llik_refuses():
    levels, encoder, decoders = two_levels()
    params = train_mixed(levels, encoder, decoders, config(epochs=0)).params
    with pytest.raises(ag.DataError, match="minibatch_size must be"):
        level_llik(levels, encoder, decoders, params, minibatch_size=0)
    with pytest.raises(ag.DataError, match="2 levels, but decoders for 1"):
        level_llik(levels, encoder, decoders[:1], params)
    with pytest.raises(ag.DataError, match=r"input of level 1.*empty"):
        level_llik([levels[0], LevelData(X[:0])], encoder, decoders, params)
    with pytest.raises(ag.DataError, match="do not fit"):
        level_llik(levels[::-1], encoder, decoders[::-1], params)


class StopAfter(threading.Event):
    """Sets itself after so many batches, which the hook of an uncompiled run counts."""

    def __init__(self, batches):
        super().__init__()
        self.batches, self.levels = batches, []

    def hook(self, loss, level):
        self.levels.append(level)
        if len(self.levels) == self.batches:
            self.set()
        return loss


def stopped(batches, **options):
    stop = StopAfter(batches)
    settings = config(epochs=3, stop=stop, loss_hook=stop.hook, compile=False)
    return train_mixed(*two_levels(), settings, **options), stop.levels


def test_levels_take_turns_and_the_stop_flag_ends_the_run_after_its_batch():
    fit, levels = stopped(8)
    assert levels == [0, 0, 0, 1, 1, 1, 0, 0]
    assert (fit.status, len(fit.scores.llik), len(fit.scores.kl)) == ("interrupted", 1, 1)


def test_an_idle_decoder_is_not_even_decayed():
    start, fit = train_mixed(*two_levels(), config(epochs=0)), stopped(2)[0]
    assert_same_bits(fit.params["decoders"][1], start.params["decoders"][1])
    assert (fit.params["decoders"][0]["weight"] != start.params["decoders"][0]["weight"]).all()


def test_a_run_stopped_within_an_epoch_resumes_to_the_same_bits(tmp_path):
    stopped(10, directory=tmp_path)
    (resumed, levels), whole = stopped(-1, directory=tmp_path, resume=True), stopped(-1)[0]
    assert (len(levels), resumed.scores) == (8, whole.scores)
    assert_same_bits(resumed.params, whole.params)
    with pytest.raises(ag.DataError, match=r"grad_clip was 1\.0 and is now 0\.0"):
        train_mixed(*two_levels(), config(epochs=4, grad_clip=0), directory=tmp_path, resume=True)


def test_given_parameters_are_the_start_and_stay_the_callers():
    first = train_mixed([LevelData(X)], *built_in(), config(epochs=5))
    kept = ag.convert(first.params, "numpy")
    second = train_mixed([LevelData(X)], *built_in(), config(), params=first.params)
    assert second.scores.llik[0] > first.scores.llik[-2]
    assert_same_bits(first.params, kept)


class Spy(LinearEncoder):
    """Notes the first feature of each batch."""

    def __init__(self):
        super().__init__(2, 3)
        self.seen = []

    def apply(self, params, x, null, key, train):
        self.seen.append(x[:, 0].astype(int).tolist())
        return super().apply(params, x, null, key, train)


def visited(**options):
    spy, x = Spy(), np.stack([np.arange(10), np.ones(10)], axis=1)
    settings = config(minibatch_size=4, compile=False, **options)
    train_mixed([LevelData(x)], spy, [PlainDecoder(2, 3)], settings)
    return np.reshape(spy.seen, (2, 12))


def test_each_epoch_is_a_shuffle_of_its_own_or_a_bootstrap_sample():
    first, second = visited()[:, :10].tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert (visited() == visited()).all() and (visited() != visited(seed=1)).any()
    drawn = visited(bootstrap=True)
    assert len(set(drawn[0, :10])) < 10 and set(drawn.ravel()) <= set(range(10))


def test_steps_that_are_not_finite_are_skipped():
    x = X.copy()
    x[5] = 0
    fit = train_mixed([LevelData(x)], LinearEncoder(24, 3), [PlainDecoder(24, 3)], config())
    assert np.isfinite(fit.scores).all()
    assert all(np.isfinite(p).all() for p in on_host(fit.params).values())


def test_every_form_of_null_gives_the_same_fit():
    table, index = np.array([[1.0, 2.0] * 12, [0.5, 1.0] * 12]), np.arange(70) % 2
    stored = sparse.csr_array(np.where(table == 1, 0, table)[index])

    def trace(x, null, **options):
        return train_mixed([LevelData(x, null, **options)], *built_in(), config()).scores.llik

    compact = trace(sparse.csr_array(X), vae.BatchNull(table, index))
    assert trace(X, table[index]) == pytest.approx(compact, rel=1e-5)
    assert trace(X, stored, target=X.copy()) == pytest.approx(compact, rel=1e-5)
    assert trace(X, table[index], target_null=None) != pytest.approx(compact, rel=1e-3)


def test_anchors_choose_which_topic_gets_which_features(be):
    hook = vae.AnchorPenalty({0: [16, 17], 1: [0, 1], 2: [8]}, weight=5)
    settings = config(backend=be.name, epochs=15, learning_rate=0.05, loss_hook=hook)
    encoder, decoders = built_in()
    params = ag.convert(train_mixed([LevelData(X)], encoder, decoders, settings).params, "numpy")
    blocks = decoders[0].dictionary(params["decoders"][0]).reshape(3, 3, 8).sum(axis=2)
    assert blocks.argmax(axis=1).tolist() == [2, 0, 1]


def test_the_anchor_penalty_is_a_cross_entropy_on_its_own_level():
    own = {"weight": np.log([[1.0, 1, 2], [1, 3, 4]]), "bias": np.zeros(3)}
    hook, params = vae.AnchorPenalty({1: [1, 2]}, weight=2), {"decoders": [own, own]}
    assert hook(np.array(1.0), 0, params) == 1
    assert hook(np.array(1.0), 1, params) == pytest.approx(1 - np.log(3 / 8) - np.log(4 / 8))
    with pytest.raises(ag.DataError, match="2 topics and 3 features"):
        vae.AnchorPenalty({0: [3]})(np.array(1.0), 1, params)


def test_progress_is_shown_and_each_epoch_logged(capsys, caplog):
    with caplog.at_level(logging.INFO, "agnostic.vae"):
        train_mixed([LevelData(X)], *built_in(), config(renderer="auto"))
    assert "epoch 2/2  llik -" in capsys.readouterr().err
    assert [record.message[:15] for record in caplog.records] == [
        "epoch 1/2  llik",
        "epoch 2/2  llik",
    ]


class Summing(PlainDecoder):
    def forward_with_llik(self, params, log_z, y, null):
        pi, llik = super().forward_with_llik(params, log_z, y, null)
        return pi, ag.array_namespace(llik).sum(llik)


@pytest.mark.parametrize(
    ("level", "decoder", "message"),
    [
        (X, None, "list with one ag.vae.LevelData"),
        (LevelData(X[:, :5]), None, "24 features, but the input of level 0 has 70 by 5"),
        (LevelData(X, None, X[:9]), None, "70 rows by 24 features, but the target"),
        (LevelData(X, np.ones((70, 3))), None, "the null for the input of level 0 has 70 by 3"),
        (LevelData(X, -np.ones(X.shape)), None, "null for the input.*row 0, feature 0 is -1"),
        (LevelData(X, vae.BatchNull(np.ones((2, 24)), np.arange(70))), None, "from 0 to 1"),
        (LevelData(X, None, (X, X)), None, "Expected 1 targets"),
        (LevelData(X + 0.5), None, "fractions=True"),
        (
            LevelData(X),
            vae.PoissonDecoder(24, 4),
            "3 topics, but decoder 'poisson' of level 0 has 4",
        ),
        (LevelData(X), object(), "lacks name, dim_obs, init, forward_with_llik"),
        (LevelData(X), Summing(24, 3), r"llik with the shape \(32,\)"),
    ],
)
def test_bad_levels_and_parts(level, decoder, message):
    encoder, decoders = built_in()
    with pytest.raises(ag.DataError, match=message):
        train_mixed([level], encoder, [decoder or decoders[0]], config())


@pytest.mark.parametrize(
    "setting",
    [
        {"epochs": -1},
        {"minibatch_size": 0},
        {"gpu_mem_fraction": 1.5},
        {"learning_rate": float("nan")},
        {"topic_smoothing": 1},
        {"grad_clip": -1},
        {"stop": True},
        {"loss_hook": 3},
        {"loss_hook": lambda loss: loss},
        {"loss_hook": lambda loss, level, weights: loss},
        {"loss_hook": lambda loss, params: loss},
        {"bootstrap": "yes"},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ag.DataError, match=f"{next(iter(setting))} must be"):
        config(**setting)

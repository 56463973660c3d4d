import math

import numpy as np
import pytest
from scipy import optimize, stats

import agnostic as ag
from agnostic.distributed import ClientInfo, FederatedOptimizer, PrivacyConfig
from distributed.problem import assert_close, assert_equal, drawn

FEDAVG = ag.optim.SGD(lr=1.0)
CLIENTS = [ClientInfo(at, 10 * at + 1) for at in range(10)]
UPDATES = [drawn(at + 1) for at in range(10)]


def make(params=None, rule=FEDAVG, **options):
    return FederatedOptimizer(
        rule, drawn(0) if params is None else params, compile=False, **options
    )


def each(fn):
    return ag.tree.map(lambda *x: np.asarray(fn(np.stack(x)), "f4"), *UPDATES)


MEAN = each(lambda x: np.average(x, axis=0, weights=[c.examples for c in CLIENTS]))


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("mean", MEAN),
        ("median", each(lambda x: np.median(x, axis=0))),
        ("trimmed_mean", each(lambda x: stats.trim_mean(x, 0.25, axis=0))),
    ],
)
def test_aggregates_are_those_of_numpy_and_scipy(be, aggregation, expected):
    opt = make(ag.convert(drawn(0), be), aggregation=aggregation, trim=0.25)
    joint = opt.aggregate_updates([*ag.convert(UPDATES[:5], be), *UPDATES[5:]], CLIENTS)
    assert be.owns(joint["w1"])
    assert_close(joint, expected, 1e-6)
    opt.step(joint)
    assert_close(opt.params, ag.tree.map(np.subtract, drawn(0), expected), 1e-6)


@pytest.mark.parametrize("rule", [FEDAVG, ag.optim.Adam(0.1), ag.optim.Yogi(0.1)])
def test_any_rule_is_the_servers(rule):
    opt, plain = make(rule=rule), rule.bind(drawn(0), compile=False)
    for _ in range(3):
        opt.step(UPDATES, CLIENTS)
        plain.step(MEAN)
    assert_close(opt.params, plain.params, 1e-6)


def test_server_momentum_never_reaches_a_variance(be):
    buffers = ag.convert({"variance": np.ones(1, "f4"), "seen": np.zeros((), "i4")}, be)
    opt = make(ag.convert(drawn(0), be), ag.optim.SGD(1.0, momentum=0.9), buffers=buffers)
    sent = [{"variance": np.full(1, 0.01, "f4"), "seen": np.array(n, "i4")} for n in (4, 8)]
    for _ in range(4):
        opt.step(UPDATES[:2], [ClientInfo("a", 3), ClientInfo("b", 1)], sent)
        assert be.owns(opt.buffers["variance"])
        assert_equal(opt.buffers, {**sent[0], "seen": np.array(5, "i4")})


def test_bad_clients_are_left_out_and_reported():
    opt, good = make(buffers={"v": np.ones(2)}), UPDATES[0]
    bad = {
        "'gain' is not finite": {**good, "gain": np.array(np.nan, "f4")},
        "'b1' is not finite": {**good, "b1": np.full(8, 1e300)},
        "is float32[1], not float32[8]": {**good, "b1": np.zeros(1, "f4")},
        "is int64[8]": {**good, "b1": np.zeros(8, "i8")},
        "is a str": {**good, "b1": "text"},
        "unexpected 'extra'": {**good, "extra": good["b1"]},
        "missing": None,
        "buffer tree at 'v' is not finite": good,
    }
    buffers = [{"v": np.full(2, 3.0)}] * 17 + [{"v": np.full(2, np.inf)}]
    with pytest.warns(RuntimeWarning, match="leaves out 8 of 18"):
        opt.step([*UPDATES, *bad.values()], [*CLIENTS, *[ClientInfo(x, 99) for x in bad]], buffers)
    assert list(opt.rejected) == list(bad)
    assert all(name in why for name, why in opt.rejected.items())
    assert_close([opt.params, opt.buffers], [ag.tree.map(np.subtract, drawn(0), MEAN), buffers[0]])


def test_a_round_without_examples_takes_no_step():
    opt = make(rule=ag.optim.AdamW(0.1))
    before = opt.state_dict()["optimizer"]
    opt.step([], [])
    opt.step(UPDATES[:1], [ClientInfo("idle", 0)])
    assert_equal([opt.params, opt.state_dict()["optimizer"], opt.round], [drawn(0), before, 2])


def test_selection_follows_the_seed_and_the_round_and_is_even():
    opt, counts = make(seed=3), np.zeros(10)
    first = opt.select_clients(CLIENTS, 3)
    assert first == opt.select_clients(CLIENTS[::-1], 3) == make(seed=3).select_clients(CLIENTS, 3)
    assert first != make(seed=4).select_clients(CLIENTS, 3)
    for _ in range(300):
        counts[opt.select_clients(np.arange(10), 3)] += 1
        opt.step([], [])
    assert counts.sum() == 900
    assert stats.chisquare(counts).pvalue > 0.01
    resumed = make(seed=0)
    resumed.load_state_dict(opt.state_dict())
    assert resumed.select_clients(range(999), 5) == opt.select_clients(range(999), 5)


def test_each_update_is_clipped_as_a_whole_and_weighs_the_same():
    opt = make([np.zeros(1), np.zeros(1)], privacy=PrivacyConfig(1.0, 0.0, cohort=2))
    updates = [list(np.array([[a], [b]])) for a, b in [(3.0, 4.0), (0.1, 0.0), (0.0, 1e300)]]
    assert_close(
        opt.apply_differential_privacy(updates, CLIENTS[:3]), list(np.array([[0.35], [0.9]]))
    )
    assert opt.epsilon(1e-5) == math.inf


def test_noise_is_gaussian_and_never_from_the_runs_seed():
    def noise(insecure_seed=None):
        opt = make(np.zeros(20_000), privacy=PrivacyConfig(2.0, 3.0, 4, insecure_seed), seed=1)
        return opt.apply_differential_privacy([], []), opt.epsilon(1e-5)

    (first, spent), (second, _), (seeded, void) = noise(), noise(), noise(5)
    assert not (first == second).any()
    assert np.array_equal(seeded, noise(5)[0])
    for draws in (first, seeded):
        assert stats.kstest(draws, stats.norm(0, 1.5).cdf).pvalue > 1e-9
    assert spent < void == math.inf


def exact_epsilon(multiplier, rounds, delta):
    """Of the Gaussian mechanism without sampling (Balle and Wang, 2018)."""
    mu, cdf = math.sqrt(rounds) / multiplier, stats.norm.cdf
    return optimize.brentq(
        lambda x: cdf(mu / 2 - x / mu) - math.exp(x) * cdf(-mu / 2 - x / mu) - delta, 0, 100
    )


def test_only_secret_poisson_sampling_lowers_epsilon():
    def spent(choose):
        opt = make(np.zeros(1), privacy=PrivacyConfig(1.0, 2.0, cohort=10))
        assert opt.epsilon(1e-5) == 0
        for _ in range(20):
            chosen = [ClientInfo(x, 1) for x in choose(opt)]
            opt.step([np.ones(1)] * len(chosen), chosen)
        resumed = make(np.zeros(1), privacy=PrivacyConfig(1.0, 9.0, cohort=10))
        resumed.load_state_dict(opt.state_dict())
        return resumed.epsilon(1e-5)

    def secretly(opt):
        return opt.select_clients(range(200), 10, poisson=True)

    public = spent(lambda opt: opt.select_clients(range(200), 10))
    assert 1 < public / exact_epsilon(2.0, 20, 1e-5) < 1.1
    assert spent(lambda opt: [*secretly(opt), "uninvited"]) == public
    assert spent(lambda opt: max(secretly(opt), secretly(opt))) == public

    import dp_accounting as dp

    event = dp.PoissonSampledDpEvent(0.05, dp.GaussianDpEvent(2.0))
    assert spent(secretly) == dp.rdp.RdpAccountant().compose(event, 20).get_epsilon(1e-5) < 1
    assert 800 < len(make().select_clients(range(10_000), 1000, poisson=True)) < 1200


def test_a_sample_that_is_cut_down_is_not_amplified_but_one_with_dropouts_is():
    def rate(listed):
        opt = make(np.zeros(1), privacy=PrivacyConfig(1.0, 2.0, cohort=100))
        clients = listed(opt.select_clients(range(400), 100, poisson=True))
        opt.step([None] * len(clients), clients)
        return opt.state_dict()["federated"]["ledger"][0][0]

    assert rate(lambda drawn: [ClientInfo(x, 1) for x in drawn[:10]]) == 1
    assert rate(lambda drawn: [ClientInfo(x, x % 2) for x in drawn]) == 0.25


def test_ids_may_be_numpy_integers():
    assert make().select_clients(list(np.arange(9)), 3) == make().select_clients(range(9), 3)


PRIVACY = PrivacyConfig(1.0, 1.0, 10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda opt: make(aggregation="mode"), "one of 'mean'"),
        (lambda opt: make(trim=0.5), "trim"),
        (lambda opt: make(privacy=PRIVACY, aggregation="median"), "bound holds"),
        (lambda opt: make(privacy=PRIVACY, buffers=np.ones(1)), "without noise"),
        (lambda opt: make(buffers={"name": "x"}), "real arrays"),
        (lambda opt: ClientInfo("a", -1), "examples"),
        (lambda opt: PrivacyConfig(0, 1, 1), "clip_norm"),
        (lambda opt: opt.step(UPDATES, CLIENTS[:3]), "each of the 3 clients"),
        (lambda opt: opt.step(UPDATES, list(range(10))), "ClientInfo"),
        (lambda opt: opt.step(UPDATES[:2], CLIENTS[:1] * 2), "listed twice"),
        (lambda opt: opt.step(UPDATES, CLIENTS, UPDATES), "first values"),
        (lambda opt: opt.select_clients(CLIENTS, 11), "only 10"),
        (lambda opt: opt.select_clients(10, 1), "list of clients"),
        (lambda opt: opt.select_clients(np.array(10), 1), "list of clients"),
        (lambda opt: opt.select_clients([0.5], 1), "ClientInfo or an id"),
        (lambda opt: opt.apply_differential_privacy(UPDATES, CLIENTS), "no privacy settings"),
        (lambda opt: opt.epsilon(0), "delta"),
        (lambda opt: opt.load_state_dict(make(buffers=np.ones(1)).state_dict()), "saved buffers"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(call, message):
    opt = make()
    with pytest.raises(ag.AgnosticError, match=message):
        call(opt)
    assert_equal([opt.params, opt.round], [drawn(0), 0])


def test_a_resumed_server_stays_private(tmp_path):
    opt = make(privacy=PRIVACY)
    opt.step(UPDATES, CLIENTS)
    ag.snapshot.save(tmp_path / "state", opt.state_dict())
    state, resumed = ag.snapshot.load(tmp_path / "state"), make()
    written = {"clip_norm": 1.0, "noise_multiplier": 1.0, "cohort": 10, "insecure_seed": None}
    assert state["federated"]["privacy"] == written
    resumed.load_state_dict(state)
    for server in (opt, resumed):
        server.step(UPDATES, CLIENTS)
    assert resumed.epsilon(1e-5) == opt.epsilon(1e-5) < math.inf
    with pytest.raises(ag.OptimError, match="bound holds"):
        make(aggregation="median").load_state_dict(state)
    stricter = make(privacy=PrivacyConfig(1.0, 4.0, 10))
    for other in (state, make().state_dict()):
        stricter.load_state_dict(other)
        assert stricter.state_dict()["federated"]["privacy"]["noise_multiplier"] == 4


def test_a_private_server_steps_only_by_what_it_has_noised(be):
    opt = make(ag.convert(drawn(0), be), privacy=PRIVACY)
    for _ in range(2):
        with pytest.raises(ag.OptimError, match="has not been clipped"):
            opt.step(ag.convert(UPDATES[0], be))
        joint = opt.aggregate_updates(UPDATES, CLIENTS)
    opt.step(joint)
    assert_close(opt.params, ag.tree.map(np.subtract, drawn(0), ag.convert(joint, "numpy")), 1e-6)

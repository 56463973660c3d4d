"""``agnostic demo``: one small topic model, on every backend that is installed."""

import argparse
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from agnostic.backend import get_backend
from agnostic.backend._internal import known_backends, why_unavailable
from agnostic.cli._terminal import say, say_table
from agnostic.errors import AgnosticError

if TYPE_CHECKING:
    from agnostic.vae import TopicModel

_THEMES = {
    "space": "orbit planet rocket comet galaxy moon launch crater eclipse meteor probe nebula",
    "cooking": "flour butter oven simmer garlic dough recipe pepper roast whisk onion broth",
    "music": "chord melody violin tempo choir piano rhythm octave sonata drum lyric cello",
    "sailing": "mast harbour anchor keel tide rudder deck knot buoy hull breeze lagoon",
}
_DOCUMENTS, _LENGTH, _EPOCHS, _WORDS_SHOWN = 480, 60, 12, 6


def register(commands: Any) -> None:
    summary = "find planted topics on every installed backend, and compare the results"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument("--backend", action="append", help="run only this one; may be repeated")
    parser.set_defaults(run=_demo)


def _demo(args: argparse.Namespace) -> int:
    from agnostic.data import Counts
    from agnostic.vae import TopicModel

    for name in args.backend or ():
        get_backend(name)
    words, planted, matrix = _corpus()
    counts = Counts(matrix, features=words)
    say(f"Planted {len(planted)} topics in {_DOCUMENTS} documents of {_LENGTH} words each.")
    say()
    models: dict[str, TopicModel] = {}
    rows = [["backend", "version", "optimizer", "time", "llik", "llik gap", "topic gap"]]
    missing, failed = [], False
    for name in dict.fromkeys(args.backend or known_backends()):
        if why_unavailable(name) is not None:
            missing.append(name)
            continue
        say(f"Fitting on {name} ...", error=True)
        started = perf_counter()
        model = TopicModel(len(planted), epochs=_EPOCHS, backend=name, renderer="silent")
        try:
            models[name] = model.fit(counts)
        except AgnosticError as error:  # the other backends are still worth seeing
            say(f"The fit failed on {name}: {error}", error=True)
            failed = True
            continue
        if model.status_ != "finished":  # the trainer took the Ctrl-C
            raise KeyboardInterrupt
        facts = (
            model.execution_,
            f"{perf_counter() - started:.1f} s",
            f"{model.trace_.llik[-1]:.6f}",
        )
        rows.append([name, get_backend(name).version, *facts, *_gaps(model, list(models.values()))])
    if models:
        say(error=True)
        _say_topics(next(iter(models.values())), planted)
        say()
        say_table(rows if len(models) > 1 else [row[:-2] for row in rows])
        say()
        say("Times include compiling. llik is the log-likelihood per word in the last epoch.")
    if len(models) > 1:
        say(f"Gaps are the largest differences from {next(iter(models))}: relative for llik over")
        say("all epochs, and absolute for a word's probability in a topic.")
    if missing:
        say(f"Not available here: {', '.join(missing)}. See `agnostic info` for how to add them.")
    return int(failed)


def _corpus() -> tuple[list[str], np.ndarray, np.ndarray]:
    """The vocabulary, the topics, and documents that each mix a few of them."""
    generator = np.random.default_rng(0)
    words = " ".join(_THEMES.values()).split()
    own = 1 / np.arange(2, len(words) // len(_THEMES) + 2)
    planted = 0.95 * np.kron(np.eye(len(_THEMES)), own / own.sum()) + 0.05 / len(words)
    mixes = generator.dirichlet(np.full(len(_THEMES), 0.2), _DOCUMENTS)
    return words, planted, generator.multinomial(_LENGTH, mixes @ planted)


def _gaps(model: "TopicModel", models: list["TopicModel"]) -> list[str]:
    first = models[0]
    if model is first:
        return ["-", "-"]
    llik = np.abs(np.divide(model.trace_.llik, first.trace_.llik) - 1).max()
    return [f"{llik:.1e}", f"{np.abs(model.components_ - first.components_).max():.1e}"]


def _say_topics(model: "TopicModel", planted: np.ndarray) -> None:
    from scipy.optimize import linear_sum_assignment

    # The probability that two distributions have in common: 1 less their total variation distance.
    overlap = np.minimum(planted[:, None], model.components_).sum(axis=-1)
    matches = linear_sum_assignment(overlap, maximize=True)[1]
    top, rows = model.top_features(_WORDS_SHOWN), [["planted", "recovered", "top words found"]]
    for theme, shares, found in zip(_THEMES, overlap, matches, strict=True):
        rows.append([theme, f"{shares[found]:.1%}", " ".join(top[found])])
    say_table(rows)

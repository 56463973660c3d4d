"""What a model makes of some data, for the terminal and for the report."""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agnostic.cli._terminal import say_table
from agnostic.cli._topics._folder import Record
from agnostic.cli._topics._inputs import Data, for_model
from agnostic.cli._topics._settings import shown
from agnostic.data import Counts
from agnostic.data._internal import row_labels
from agnostic.vae import TopicModel
from agnostic.vae._internal import MOST_GROUPS, Features, Report, diagnose, render

_USUAL_LABELS = (
    "label",
    "cell_type",
    "celltype",
    "cluster",
    "leiden",
    "louvain",
    "seurat_clusters",
)
_MOST_WARNINGS = 200
_NO_LABEL = "(no label)"
_IN_REPORT, _IN_TERMINAL, _LONGEST_NAME = 10, 6, 24


class Labels(NamedTuple):
    """A column to group the report by."""

    column: str
    values: list[str]


def labels_of(counts: Counts, column: str | None, batch: str | None) -> Labels | None:
    """The labels in `column`; without one, in a column with a usual name, or else the batches."""
    if column is None:
        present = {name.casefold(): name for name in counts.obs}
        usual = (present[name] for name in _USUAL_LABELS if name in present)
        column = next(usual, batch if batch in counts.obs else None)
    if column is None:
        return None
    values = row_labels(counts, column, what="label", missing=_NO_LABEL)
    return Labels(column, _tenths(values) if len(set(values)) > MOST_GROUPS else values)


def _tenths(labels: list[str]) -> list[str]:
    """A measurement, such as pseudotime, as ten ranges of equally many rows. Text is kept."""
    try:
        values = np.array([np.nan if label == _NO_LABEL else float(label) for label in labels])
    except ValueError:
        return labels
    known = np.isfinite(values)
    edges = np.unique(np.quantile(values[known], np.linspace(0, 1, 11), method="lower"))
    digits = next(n for n in range(3, 18) if len({f"{x:.{n}g}" for x in edges}) == len(edges))
    texts = [f"{float(f'{edge:.{digits}g}'):.15g}" for edge in edges]
    ranges = np.array([f"{low} to {high}" for low, high in pairwise(texts)])
    return np.where(known, ranges[np.searchsorted(edges[1:-1], values)], _NO_LABEL).tolist()


def likelihoods_of(model: TopicModel) -> list[str]:
    """The likelihood of each modality."""
    return [modality.likelihood for modality in model._fitted.modalities]


class Results:
    """A fitted model, and the proportions that it finds in `data`."""

    def __init__(self, model: TopicModel, data: Data, batch: str | None) -> None:
        self.model, self.data, names = model, data, model.modalities_
        self.proportions = model.transform(for_model(data, names is not None), batch=batch)
        self.diagnosis = diagnose(model, self.proportions)
        features, components = model.features_, model.components_
        self.modalities: list[tuple[str | None, list[str], np.ndarray]] = (
            [(name, features[name], components[name]) for name in names]
            if names
            else [(None, features, components)]
        )

    def warnings(self, most: int) -> list[str]:
        """The first few findings of duplicate and unused topics, and what to do about them."""
        found = self.diagnosis.messages()
        more = f"There are {len(found):,} such findings in all. " * (len(found) > most)
        return found and [*found[:most], f"{more}Fewer topics may describe these data as well."]

    def say_topics(self) -> None:
        """Print each topic's share and the features that mark it in the first modality."""
        lists = self.model.top_features(
            _IN_TERMINAL, distinctive=True, modality=self.modalities[0][0]
        )
        rows = [["topic", "share", "most distinctive features"]]
        for topic, names in enumerate(lists):
            cut = [x if len(x) <= _LONGEST_NAME else f"{x[: _LONGEST_NAME - 3]}..." for x in names]
            rows.append([f"{topic:>5}", f"{self.diagnosis.usage[topic]:5.1%}", ", ".join(cut)])
        say_table(rows)

    def page(self, labels: Labels | None, record: Record | None) -> str:
        """The report as HTML. `record` is that of the run which made the model, if it is known."""
        model, diagnosis = self.model, self.diagnosis
        cut_short = f"Training was interrupted after epoch {model.n_iter_}."
        pairs = zip(self.modalities, likelihoods_of(model), strict=True)
        by_modality = [self._features(*modality, likelihood) for modality, likelihood in pairs]
        files = (Path(counts.source or "").absolute().name for counts in self.data.values())
        report = Report(
            title=" + ".join(dict.fromkeys(files)),
            proportions=self.proportions,
            features=list(zip(*by_modality, strict=True)),
            llik=model.trace_.llik,
            kl=model.trace_.kl,
            labels=labels.values if labels else None,
            label_name=labels.column if labels else "",
            figures=self._figures(record),
            settings=self._settings(record),
            warnings=[cut_short] * (model.status_ != "finished") + self.warnings(_MOST_WARNINGS),
            duplicates=[(first, second) for first, second, _ in diagnosis.duplicates],
            unused=diagnosis.unused,
        )
        return render(report)

    def _features(
        self, name: str | None, features: list[str], components: np.ndarray, likelihood: str
    ) -> list[Features]:
        count = _IN_REPORT if name is None else _IN_TERMINAL
        distinctive = self.model.top_features(count, distinctive=True, modality=name)
        tops = np.argsort(-components, axis=1, kind="stable")[:, :count]
        return [
            Features(name, [(features[at], row[at]) for at in top], marks, likelihood != "gaussian")
            for row, top, marks in zip(components, tops, distinctive, strict=True)
        ]

    def _figures(self, record: Record | None) -> dict[str, str]:
        rows, topics = self.proportions.shape
        figures = {"Topics": f"{topics:,}", "Rows": f"{rows:,}"}
        for name, features, _ in self.modalities:
            figures["Features" if name is None else f"Features ({name})"] = f"{len(features):,}"
        scores = {
            "Log-likelihood per count": self.model.trace_.llik[-1] if self.model.n_iter_ else None,
            "Held-out score": record.held_out if record else None,
        }
        return figures | {
            k: f"{x:.4f}".replace("-", "−") for k, x in scores.items() if x is not None
        }

    def _settings(self, record: Record | None) -> dict[str, str]:
        model, batches = self.model, self.model.batches_
        settings: dict[str, object] = {
            "Likelihood": model.likelihood,
            "Weights": model.modality_weights,
            "Coarser levels": model.levels or None,
            "Batches corrected": batches and len(batches),
            "Anchors": model.anchors and {f"topic {k}": x for k, x in model.anchors.items()},
            "Epochs": model.n_iter_,
            "Minibatch size": model.minibatch_size_,
            "Learning rate": model.learning_rate,
            "Seed": model.seed,
            "Backend": record.settings["backend"] if record else None,
            "Optimizer step": model.execution_,
        }
        return {name: shown(x) for name, x in settings.items() if x is not None}

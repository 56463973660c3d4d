"""Export many architectures, and compare each with PyTorch on NumPy at another batch and length.

    python tests/export/sweep.py transformers [NAME ...]
    python tests/export/sweep.py timm [NAME ...]

It prints a line for each, and the manual's table. It fails if a model is silently wrong, or if
fewer than 90% of those that `torch.export` accepts match.
"""

import argparse
import contextlib
import copy
import gc
import io
import sys
import time
import warnings
from pathlib import Path

import torch

import agnostic as ag
import agnostic_torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from export import architectures, kit

OUTPUTS, GRADIENTS = 1e-5, 1e-4


def accepted(module, example):
    """Whether `torch.export` takes the model, at fixed shapes."""
    try:
        torch.export.export(module, (), example)
    except Exception:
        return False
    return True


def in_float64(module, inputs, backend):
    """The gaps where no rounding puts a unit on the other side of a ReLU's kink."""
    module = copy.deepcopy(module).double()
    wide = {
        k: x.double() if torch.is_floating_point(torch.as_tensor(x)) else x
        for k, x in inputs.items()
    }
    model = agnostic_torch.export_model(module, (), wide, free={}).to(backend)
    return kit.torch_gaps(model, kit.torch_results(module, (), wide), (), wide)


def verdict(module, inputs, backend):
    """The outcome, and what there is to say about it."""
    try:
        model = agnostic_torch.export_model(module, (), inputs(2, 7))
    except ag.PortError as error:
        outcome = "refused" if accepted(module, inputs(2, 7)) else "not accepted by torch.export"
        return outcome, " ".join(str(error).split())[:400]
    model, outcome, other = kit.reloaded(model, backend), "match", inputs(3, 10)
    try:
        model(**ag.convert(other, backend))
    except ag.PortError as error:
        if "exported model holds only" not in str(error) and "had to be fixed" not in str(error):
            return "refused", str(error)[:400]
        outcome, other = "match at a fixed length", inputs(3, 7)
    expected = kit.torch_results(module, (), other)
    gaps = kit.torch_gaps(model, expected, (), other)
    said = f"outputs {gaps[0]:.0e}, gradients {gaps[1]:.0e}"
    if not (gaps[0] <= OUTPUTS and gaps[1] <= GRADIENTS):
        wide = in_float64(module, other, backend)
        said += f"; in float64: {wide[0]:.0e}, {wide[1]:.0e}"
        close = gaps[0] <= OUTPUTS and max(wide) <= 1e-10
        outcome = f"{outcome}, with gradients in float64" if close else "SILENTLY WRONG"
    try:
        kit.results(model, (), other, train=True)
    except ag.PortError as error:
        outcome, said = f"{outcome}, in evaluation only", f"{said}; {' '.join(str(error).split())}"
    return outcome, " ".join([said, *model.report.notes])[:700]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("library", choices=["transformers", "timm"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--backend", default="numpy")
    options = parser.parse_args()
    make, names = architectures.vision, architectures.TIMM
    if options.library == "transformers":
        make, names = (
            architectures.transformer,
            " ".join(architectures.TRANSFORMERS.values()).split(),
        )
    warnings.simplefilter("ignore")
    outcomes = {}
    for name in options.names or names:
        start = time.process_time()
        with contextlib.redirect_stderr(io.StringIO()):
            try:
                outcome, said = verdict(*make(name), options.backend)
            except Exception as error:
                outcome, said = "FAILED", f"{type(error).__name__}: {error}"[:400]
        outcomes.setdefault(outcome, []).append(name)
        print(f"{name}: {outcome} ({time.process_time() - start:.0f} s): {said}", flush=True)
        gc.collect()
    print("\n| Outcome | Count | Architectures |\n| --- | --- | --- |")
    for outcome, own in sorted(outcomes.items(), key=lambda item: -len(item[1])):
        print(f"| {outcome} | {len(own)} | {', '.join(own)} |")
    counted = [x for x, own in outcomes.items() for _ in own if not x.startswith("not accepted")]
    matched = sum(x.startswith("match") for x in counted)
    print(f"\n{matched} of the {len(counted)} that torch.export accepts match.")
    return any(x.startswith(("SILENTLY", "FAILED")) for x in counted) or matched < 0.9 * len(
        counted
    )


if __name__ == "__main__":
    sys.exit(main())

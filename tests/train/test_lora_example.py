"""The manual's LoRA program, against PyTorch's own loop, resumed, and under torchrun."""

import json
import runpy
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import agnostic as ag
from distributed.jobs import succeed

PROGRAM = Path(__file__).parents[2] / "docs" / "examples" / "lora.py"
LINES = [" ".join("abcdefgh"[(at + n) % 8] for n in range(2 + at % 7)) for at in range(53)]
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a text, a small Llama with its tokenizer, and an unbroken run of 12 steps."""
    folder = tmp_path_factory.mktemp("lora")
    (folder / "text").write_text("\n".join(LINES))
    words = tokenizers.models.WordLevel({x: at for at, x in enumerate("$abcdefgh")}, "$")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="$")
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(1)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=9, num_hidden_layers=1, initializer_range=0.2, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    run(folder, "whole", 12)
    return folder


def arguments(folder, name, steps):
    options = ["--model", folder / "model", "--steps", steps, "--valid-every", 4]
    return [*map(str, [folder / "text", folder / name, *options])]


def run(folder, name, steps):
    runpy.run_path(str(PROGRAM))["main"](arguments(folder, name, steps))


def outcome(run):
    lines = (run / "checkpoints" / "history.jsonl").read_text().splitlines()
    return load_file(run / "adapter" / "adapter_model.safetensors"), [*map(json.loads, lines)]


def logged(run, tag):
    return {x.step: x.value for x in EventAccumulator(str(run / "logs")).Reload().Scalars(tag)}


def test_it_is_pytorchs_own_loop_under_autocast(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model", pad_token="$")
    world = ag.distributed.Communicator()
    loader = runpy.run_path(str(PROGRAM))["loader"](LINES[5:], tokenizer, world, True)
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    module = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer, losses, norms = torch.optim.AdamW(module.parameters()), [], []
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.param_groups[0]["lr"] = logged(folder / "whole", "train/lr")[len(losses) + 1]
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = module(**batch).loss
            loss.backward()
            norms.append(torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0).item())
            optimizer.step()
            losses.append(loss.item())
    assert [*logged(folder / "whole", "train/loss").values()] == pytest.approx(losses, 1e-3)
    assert [*logged(folder / "whole", "train/grad_norm").values()] == pytest.approx(norms, 1e-2)
    with torch.autocast("cpu", torch.bfloat16):
        valid = module(**loader.collate_fn(LINES[:5])).loss.item()
    assert outcome(folder / "whole")[1][-1]["valid_loss"] == pytest.approx(valid, 1e-3)


def test_it_resumes_exactly(folder):
    for steps in (4, 8, 12):
        run(folder, "resumed", steps)
    (weights, history), whole = outcome(folder / "resumed"), outcome(folder / "whole")
    torch.testing.assert_close(weights, whole[0], rtol=0, atol=0)
    assert history == whole[1]


def test_it_runs_unchanged_under_torchrun(folder):
    """Each rank pads its own rows and rounds its own gradient, so bfloat16's rounding differs."""
    succeed("torch", 2, PROGRAM, *arguments(folder, "ranks", 12))
    history, whole = outcome(folder / "ranks")[1], outcome(folder / "whole")[1]
    assert history == [pytest.approx(x, 5e-3) for x in whole]
    assert len([*(folder / "ranks" / "logs").iterdir()]) == 1

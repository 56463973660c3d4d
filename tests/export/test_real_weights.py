"""The examples of docs/pretrained.md, as they stand there, on published weights.

The models are SmolLM2 and distilgpt2 (Hugging Face) and all-MiniLM-L6-v2 (Sentence Transformers),
all under the Apache 2.0 licence. Only the last is tried without AGNOSTIC_TEST_LONG=1.
"""

import os
import shlex
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import agnostic as ag
from agnostic.cli import main
from test_manual import PAGES, blocks

pytestmark = pytest.mark.hub
LONG = os.environ.get("AGNOSTIC_TEST_LONG") == "1"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def section(heading):
    return [x.code for x in blocks(PAGES["docs/pretrained.md"]) if x.heading == heading]


def downloaded(name):
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    return name


def follow(heading, wanted, frameworks):
    """Run a section's command, then its program in a new process. Gives the model and `wanted`."""
    command, program = section(heading)
    words = shlex.split(command)[1:]
    name = downloaded(words[2])
    assert main(words) == 0
    ending = (
        f"import sys; ag.snapshot.save('found', ({wanted})); "
        f"assert sys.modules.keys() & {{'torch', 'jax', 'tensorflow'}} == set({frameworks})"
    )
    subprocess.run([sys.executable, "-c", program + ending], check=True)
    return name, ag.snapshot.load("found")


def test_minilm_embeds_with_numpy_alone(record_property):
    name, (texts, vectors) = follow("Embed with NumPy", "texts, vectors", [])
    source = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():  # one at a time, and so without padding
        states = [source(**tokenizer(x, return_tensors="pt"))[0] for x in texts]
    expected = torch.nn.functional.normalize(torch.cat([x.mean(1) for x in states])).numpy()
    record_property("gap", gap := float(np.abs(vectors - expected).max()))
    assert gap < 1e-5
    assert vectors[0] @ vectors[1] > 0.5 > vectors[0] @ vectors[2]


def test_smollm2_gives_pytorchs_greedy_tokens_on_jax(record_property):
    name, (prompt, ids) = follow("Generate on JAX", "prompt, ids", ["jax"])
    source = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    given = torch.tensor([prompt])
    expected = source.generate(
        given, attention_mask=torch.ones_like(given), max_new_tokens=32, do_sample=False
    )
    record_property("text", transformers.AutoTokenizer.from_pretrained(name).decode(ids))
    assert ids.tolist() == expected[0].tolist()


def test_distilgpt2_goes_on_fine_tuning_on_jax_and_returns(record_property):
    name = downloaded("distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = tokenizer(PAGES["CONTRIBUTING.md"][:3000]).input_ids
    rows, seen = np.reshape(text[: 26 * 16], (26, 16)), []

    def collate(batch):
        seen.append(np.stack(batch))
        return dict.fromkeys(("input_ids", "labels"), torch.tensor(seen[-1]))

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 3

    settings = {"learning_rate": 1e-4, "weight_decay": 0.1, "warmup_steps": 2, "logging_steps": 1}
    loop = {"num_train_epochs": 1, "per_device_train_batch_size": 2, "dataloader_pin_memory": False}
    args = transformers.TrainingArguments("out", use_cpu=True, **settings, **loop)
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    source = transformers.AutoModelForCausalLM.from_pretrained(name, **no_dropout)
    trainer = transformers.Trainer(
        source, args, collate, list(rows), processing_class=tokenizer, callbacks=[SaveOnce]
    )
    trainer.model_accepts_loss_kwargs = False  # or it divides GPT-2's 30 losses by the 32 labels
    trainer.train()
    expected = [x["loss"] for x in trainer.state.log_history if "loss" in x][3:]
    del trainer
    move, back = section("Go on fine-tuning on JAX")
    names = {"checkpoint": "out/checkpoint-3", "args": args, "batches": seen[3:4]}
    exec(move, names)
    for epoch, batch in enumerate(seen[4:], 2):
        names["result"] = names["learner"].fit([batch], epochs=epoch)
    exec(back, names)

    losses = [x["loss"] for x in names["result"].history]
    record_property("losses", drift := float(np.abs(np.subtract(losses, expected)).max()))
    assert len(losses) == 10
    assert drift < 1e-3
    tuned, found = transformers.AutoModelForCausalLM.from_pretrained(
        "tuned", output_loading_info=True
    )
    assert not any(found.values())
    probe = transformers.AutoTokenizer.from_pretrained("tuned")("make test", return_tensors="pt")
    with torch.no_grad():
        ours, theirs = (x.eval()(**probe).logits for x in (tuned, source))
    record_property("logits", gap := float((ours - theirs).abs().max() / theirs.abs().max()))
    assert gap < 1e-4


if not LONG:
    del test_smollm2_gives_pytorchs_greedy_tokens_on_jax
    del test_distilgpt2_goes_on_fine_tuning_on_jax_and_returns

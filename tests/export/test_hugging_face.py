"""Sharded safetensors, and the folders of `transformers`, against what it writes and opens."""

import copy
import errno
import json
import os
import subprocess
import sys

import numpy as np
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from transformers import core_model_loading as loading

import agnostic as ag
import agnostic_torch
from agnostic.port._checkpoints._pretrained import matched_weights, packed, save_pretrained
from agnostic_torch._export._hugging_face import extras_of

INDEX = "model.safetensors.index.json"
SIZES = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {**SIZES, "vocab_size": 16, "num_key_value_heads": 2, "pad_token_id": 0}


def build(name, **settings):
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**settings)).eval()
    with torch.no_grad():
        for p in model.parameters():
            p.normal_(std=0.5)
    return model


def llama():
    return build("LlamaForCausalLM", **TEXT, tie_word_embeddings=True)


def assert_equal(a, b):
    torch.testing.assert_close(dict(a), dict(b), atol=0, rtol=0)


def reopened(folder, cls=transformers.LlamaForCausalLM):
    model, found = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model


@pytest.fixture
def shards(tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "shards", max_shard_size=500)
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 2
    return tmp_path / "shards"


def test_shards_load_as_one_checkpoint(shards, be):
    expected = dict(llama().bfloat16().named_parameters())
    for path in (shards, shards / INDEX):
        weights = ag.port.load_weights(path, be)
        assert all(map(be.owns, weights.values()))
        assert_equal(ag.convert(weights, "torch"), expected)
    assert {x.dtype for x in ag.port.load_weights(shards, dtype="float32").values()} == {
        np.dtype("f")
    }


def rewrite(shards, change):
    index = json.loads((shards / INDEX).read_text())
    change(index["weight_map"])
    (shards / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize(
    "name", ["../outside", "{}/outside", "..\\outside", "C:outside", "..", "", 3]
)
def test_a_shard_cannot_lie_outside_the_folder(name, shards, tmp_path):
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "outside")
    rewrite(shards, lambda homes: homes.update(w=name.format(tmp_path) if name != 3 else 3))
    with pytest.raises(ag.PortError, match="must be a file beside its index"):
        ag.port.load_weights(shards)
    with pytest.raises(ag.PortError, match="must be a file beside its index"):
        agnostic_torch.load_run(shards, optimizer=False)


def test_missing_doubled_and_unlisted_tensors_are_listed(shards):
    first, *_, last = sorted(shards.glob("*.safetensors"))
    twice = next(iter(ag.port.load_weights(first)))
    tensors = ag.port.load_weights(last, "torch") | {twice: torch.ones(1), "stray": torch.ones(1)}
    safetensors.torch.save_file(tensors, last)
    rewrite(shards, lambda homes: homes.update(lost=first.name))
    with pytest.raises(ag.PortError) as refused:
        ag.port.load_weights(shards)
    assert set(refused.value.problems) == {
        f"'lost': missing from {first.name!r}.",
        f"{twice!r}: found in {last.name!r}, but the index has it in {first.name!r}.",
        f"'stray': found in {last.name!r}, but the index does not list it.",
    }


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda shard, index: shard.unlink(), "read the shard .* No such file"),
        (lambda shard, index: os.truncate(shard, shard.stat().st_size - 1), "cut off"),
        (lambda shard, index: index.unlink(), "the index of its shards"),
        (lambda shard, index: index.write_text("[]"), "no weight_map"),
        (lambda shard, index: index.write_text('{"weight_map": {"a": "b", "a": "c"}}'), "repeated"),
    ],
)
def test_a_damaged_checkpoint_is_refused(spoil, message, shards):
    spoil(min(shards.glob("*.safetensors")), shards / INDEX)
    with pytest.raises(ag.PortError, match=message):
        ag.port.load_weights(shards)


EXPERTS = {**TEXT, "num_local_experts": 3}
SEQ2SEQ = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}


@pytest.mark.parametrize(
    ("name", "settings", "converted"),
    [
        ("T5ForConditionalGeneration", SEQ2SEQ, False),  # one tensor under four names
        ("BertForMaskedLM", TEXT, False),  # a tied bias, and buffers that are not persistent
        ("ResNetModel", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}, False),
        ("ViTModel", {**SIZES, "image_size": 4, "patch_size": 2}, True),  # renamed
        ("MixtralForCausalLM", EXPERTS, True),  # experts stacked, gate and up fused
        ("NomicBertModel", TEXT, True),  # query, key and value split
    ],
)
def test_the_keys_are_those_of_save_pretrained(name, settings, converted, tmp_path):
    """Without an export, which takes seconds."""
    source = build(name, **settings)
    weights = {**dict(source.named_parameters()), **dict(source.named_buffers())}
    owners = {id(x): name for name, x in weights.items()}
    state = source.state_dict(keep_vars=True)
    ties = {name: owners[id(x)] for name, x in state.items() if name not in weights}
    extras, ours, theirs = extras_of(source), tmp_path / "ours", tmp_path / "theirs"
    save_pretrained(ours, ag.convert(weights, "jax"), ties, extras)  # which has no int64
    source.save_pretrained(theirs)
    assert sorted(os.listdir(ours)) == sorted(os.listdir(theirs))
    assert all((ours / x.name).read_text() == x.read_text() for x in theirs.glob("*.json"))
    saved = [safetensors.torch.load_file(x / "model.safetensors") for x in (ours, theirs)]
    assert_equal(*saved)
    assert bool(saved[0].keys() - state.keys()) == converted
    assert_equal(reopened(ours, type(source)).state_dict(), state)
    for checkpoint in (theirs, state):
        found = ag.convert(matched_weights(checkpoint, weights, ties, extras), "torch")
        assert_equal(found, {name: x for name, x in weights.items() if name in state})


def test_permuted_and_transposed_tensors_are_followed(tmp_path):
    """Only large models have such conversions, so a small one is given them."""
    source, converter = llama(), loading.WeightConverter
    fused = [loading.Interleave(0), loading.Chunk(0)]
    source._weight_conversions = [
        converter("wq.weight", "q_proj.weight", [loading.PermuteForRope(None, ["q_proj", "wq"])]),
        converter("down.weight", "down_proj.weight", [loading.Transpose(0, 1)]),
        converter("both.weight", ["gate_proj.weight", "up_proj.weight"], fused),
    ]
    weights, extras = dict(source.named_parameters()), extras_of(source)
    source.save_pretrained(tmp_path / "theirs")
    save_pretrained(tmp_path / "ours", weights, {}, extras)
    ours, theirs = (ag.port.load_weights(tmp_path / x, "torch") for x in ("ours", "theirs"))
    assert_equal(ours, theirs)
    assert len(ours.keys() - weights.keys()) == 3
    assert_equal(ag.convert(matched_weights(theirs, weights, {}, extras), "torch"), weights)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model that came from a folder with a tokenizer."""
    folder, source = tmp_path_factory.mktemp("source"), llama()
    source.generation_config.max_new_tokens = 17
    source.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "é": 5}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "modeling.py").touch()
    example = {"input_ids": torch.randint(16, (2, 5))}
    return agnostic_torch.export_model(reopened(folder), kwargs=example)


@pytest.fixture
def ported(exported):
    model = exported.to("numpy")
    model._extras = copy.deepcopy(model._extras)
    return model


def test_trained_weights_go_back_from_every_backend(ported, be_or_mlx, tmp_path):
    model = ported.to(be_or_mlx)
    model.params = {name: 2 * x for name, x in model.params.items()}
    model.save_pretrained(tmp_path)
    back = reopened(tmp_path)
    assert_equal(back.state_dict(), {name: 2 * x for name, x in llama().state_dict().items()})
    assert back.lm_head.weight is back.model.embed_tokens.weight
    assert back.generation_config.max_new_tokens == 17
    model.load_weights(llama().state_dict())
    assert_equal(ag.convert(model.params, "torch"), llama().named_parameters())
    assert all(map(be_or_mlx.owns, model.params.values()))


def test_the_way_back_needs_no_framework_and_keeps_the_tokenizer(ported, shards, tmp_path):
    ported.save(tmp_path / "ported")
    code = (
        "import sys, agnostic as ag; model = ag.port.load_model('ported'); "
        "model.load_weights('shards'); model.save_pretrained('new/back'); "
        "assert not {'torch', 'transformers', 'safetensors'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    back = tmp_path / "new" / "back"
    assert_equal(reopened(back).state_dict(), llama().bfloat16().float().state_dict())
    assert transformers.AutoTokenizer.from_pretrained(back)("é").input_ids == [5]
    assert not list(back.glob("*.py"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("model.norm.weight"), "'model.norm.weight': missing from the checkpoint"),
        (lambda x: x.update(stray=torch.ones(1)), "'stray': not in the model"),
        (lambda x: x.update({"model.norm.weight": torch.ones(1)}), r"\[1\] here, and \[8\] in"),
        (
            lambda x: x.update({"lm_head.weight": torch.ones(16, 8)}),
            "they differ in the checkpoint",
        ),
        (lambda x: x.update({"model.norm.weight": np.full(8, 0.1)}), "would be rounded"),
        (lambda x: x.update(step=3), "Expected arrays by name"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(change, message, ported):
    checkpoint = {name: x + 1 for name, x in llama().state_dict().items()}
    change(checkpoint)
    with pytest.raises(ag.PortError, match=message):
        ported.load_weights(checkpoint)
    assert_equal(ag.convert(ported.params, "torch"), llama().named_parameters())


def test_nothing_is_overwritten_or_left_half_written(ported, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("mine")
    for target in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(ag.PortError, match="is in use"):
            ported.save_pretrained(target)

    def full(file, *_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("agnostic.port._checkpoints._pretrained.write_weights", full)
    with pytest.raises(ag.PortError, match="No space left"):
        ported.save_pretrained(tmp_path / "new")
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("config.json", "mine")]


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x["files"].update({"../config.json": packed(b"")}),
        lambda x: x["files"].update({"modeling.py": packed(b"")}),
        lambda x: x["files"].update({"config.json": x["files"]["config.json"][:40]}),
        lambda x: x["keys"]["keys"].update({NORM: [NORM, [8], [1], 1]}),
        lambda x: x["keys"]["keys"].update({NORM: [NORM, [8], [-1], 0]}),
        lambda x: x["keys"]["keys"].update({NORM: [NORM, [2**40], [0], 0]}),
        lambda x: x["keys"]["keys"].pop(NORM),
        lambda x: x["keys"]["copies"].append([0, [[0, [8], [1], 0]]]),
        lambda x: x["keys"]["copies"].append([0, [[NORM, [2, 4], [4, 1], 0], [NORM, [8], [1], 0]]]),
        lambda x: x["keys"]["tensors"].update({NORM: [[8], "object"]}),
        lambda x: x.update(prefix=None),
        lambda x: x.clear(),
    ],
)
def test_a_model_file_cannot_steer_what_is_written(spoil, ported, tmp_path):
    spoil(ported._extras["hugging_face"])
    with pytest.raises(ag.PortError, match="is damaged"):
        ported.save_pretrained(tmp_path / "back")
    assert not list(tmp_path.iterdir())


def test_a_model_that_its_config_does_not_describe_is_not_written(ported, tmp_path):
    wider = llama()
    wider.lm_head = torch.nn.Linear(8, 3)
    for source, message in [
        (torch.nn.Linear(2, 2), "not exported from a model of transformers"),
        (torch.nn.Sequential(llama(), torch.nn.Linear(2, 2)), "outside its LlamaForCausalLM"),
        (wider, r"unexpected 'lm_head\.weight \[3, 8\]'"),
        (peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"])), "lora_A"),
    ]:
        ported._extras = extras_of(source)
        with pytest.raises(ag.PortError, match=f"{message}.*import_weights"):
            ported.save_pretrained(tmp_path)


def test_a_wrapper_is_seen_through_and_a_stale_tokenizer_left_out(tmp_path):
    llama().save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "vocab.txt").touch()
    source = reopened(tmp_path / "source")
    source.resize_token_embeddings(20, mean_resizing=False)
    wrapper = torch.nn.Sequential(source)
    save_pretrained(tmp_path / "back", wrapper.state_dict(), {}, extras_of(wrapper))
    assert_equal(reopened(tmp_path / "back").state_dict(), source.state_dict())
    assert not (tmp_path / "back" / "vocab.txt").exists()

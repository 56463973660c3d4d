"""``agnostic port diff`` on altered copies of a recording, and ``export`` on tiny models."""

import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import agnostic as ag
from agnostic.cli import main

RECORDING = str(Path(__file__).parents[1] / "fixtures" / "recording-v1.safetensors")
ODD = '<img src=x onerror="alert(1)">\x1b[2J\n\u202e'


def altered(path, change=lambda steps: None, name="mid"):
    """A copy in which the layer "mid" has another `name`."""

    def renamed(x):
        if isinstance(x, dict):
            return {name if key == "mid" else key: renamed(value) for key, value in x.items()}
        return [*map(renamed, x)] if isinstance(x, list) else x

    tree = ag.snapshot.load(RECORDING)
    change(tree["steps"])
    ag.snapshot.save(path, renamed(tree))
    return str(path)


def nudged(steps):
    steps[1]["gradients"]["mid"]["kernel"] = steps[1]["gradients"]["mid"]["kernel"] + 0.01


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_agreement_exits_with_0_and_needs_no_framework(tmp_path):
    code = (
        "import sys; from agnostic.cli import main; status = main(sys.argv[1:]); "
        "assert not {'torch', 'jax', 'tensorflow'} & set(sys.modules); sys.exit(status)"
    )
    words = ["port", "diff", RECORDING, RECORDING, "--html", str(tmp_path / "page.html")]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "The recordings agree up to rounding over 2 steps." in done.stdout
    assert "No divergence" in Page(tmp_path / "page.html").text


def test_divergence_exits_with_1_unless_the_tolerance_covers_it(tmp_path, capsys):
    words = ["port", "diff", RECORDING, altered(tmp_path / "b", nudged, "other")]
    assert main([*words, "--name", "mid=other"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == ["step", "stage", "tensor", "error", "limit"]
    assert next(x for x in lines if "differs" in x).split()[:3] == ["2", "gradient", "mid.kernel"]
    assert lines[-1].endswith("in step 2, at stage gradient: mid.kernel (layer 'other' of B).")
    assert len(lines) < 15
    assert main([*words, "--tolerance", "0.1"]) == 0


def test_a_nan_on_one_side_is_a_divergence(tmp_path, capsys):
    def spoil(steps):
        steps[0]["layers"]["ln"]["output"] = steps[0]["layers"]["ln"]["output"] * np.nan
        steps[0]["loss"] = np.float32("nan")

    b, page = altered(tmp_path / "b", spoil), tmp_path / "page.html"
    assert main(["port", "diff", RECORDING, b, "--html", str(page)]) == 1
    assert "in step 1, at stage forward: ln.output" in capsys.readouterr().out
    assert "inf" in Page(page).text


def test_names_stay_text_in_the_terminal_and_on_the_page(tmp_path, capsys):
    a, path = altered(tmp_path / "a", nudged, ODD), tmp_path / "page.html"
    assert main(["port", "diff", a, RECORDING, "--html", str(path)]) == 1
    printed, page = capsys.readouterr().out, Page(path)
    shown = '<img src=x onerror="alert(1)">\\x1b[2J\\n\\u202e.kernel'
    for text in (printed, page.text):
        assert shown in text
        assert text.replace("\n", "").isprintable()
    assert not {tag for tag, _ in page.tags} & {"img", "script", "link"}
    assert not [x for _, x in page.tags if x.keys() & {"src", "href", "onerror"}]
    marked = [x["title"] for tag, x in page.tags if tag == "td" and "first" in x.get("class", "")]
    assert [x.partition(", limit")[0] for x in marked] == [f"gradient: {shown}"] * 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.safetensors"], "missing.safetensors"),
        (["weights.safetensors"], "Expected a recording, but 'weights.safetensors' holds"),
        (["b", "--name", "mid=ln"], "The models do not match"),
        (["b", "--tolerance", "nan"], "tolerance must be a number between 0 and 1"),
        (["b", "--html", "b"], "would overwrite the recording"),
    ],
)
def test_bad_input_exits_with_2(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ag.snapshot.save("weights.safetensors", {"w": np.ones(2)})
    before = Path(altered("b")).read_bytes()
    assert main(["port", "diff", RECORDING, *words]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
    assert Path("b").read_bytes() == before


LONG = os.environ.get("AGNOSTIC_TEST_LONG") == "1"
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT, IMAGE = {**SIZES, "vocab_size": 16}, {**SIZES, "image_size": 8, "patch_size": 4}
T5 = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
WHISPER = {
    **{f"{side}_{x}": 2 for side in ("encoder", "decoder") for x in ("attention_heads", "ffn_dim")},
    **{f"{x}_token_id": 0 for x in ("pad", "bos", "eos", "decoder_start")},
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    "d_model": 8,
    "vocab_size": 16,
    "num_mel_bins": 4,
    "max_source_positions": 5,
}
WAV2VEC = {**TEXT, "conv_dim": [4], "conv_stride": [400], "conv_kernel": [400]}
WORDS = {"input_ids": (2, 11), "attention_mask": (2, 11)}


def saved(name, folder="model", dtype="float32", **settings):
    """A tiny random model of `transformers`, which is also in `folder`."""
    import torch
    import transformers

    torch.manual_seed(0)
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**settings)).to(getattr(torch, dtype)).eval()
    model.save_pretrained(folder)
    return model


def configure(**settings):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.fixture
def export(agnostic):
    return lambda *flags: agnostic("port", "export", "model", "--out", "ported", *flags)


@pytest.fixture
def handed_over(monkeypatch):
    """What the command gives to `export_model`, which is spared its seconds unless LONG."""
    import agnostic_torch

    seen, real = {}, agnostic_torch.export_model

    def export_model(module, kwargs):
        seen.update(model=module, shapes={name: tuple(x.shape) for name, x in kwargs.items()})
        if LONG:
            real(module, kwargs=kwargs)
        raise ag.PortError("Handed over.")

    monkeypatch.setattr(agnostic_torch, "export_model", export_model)
    return seen


def test_export_gives_a_model_that_takes_a_tokenizers_output(export):
    import torch

    source = saved("BertForSequenceClassification", dtype="bfloat16", **TEXT).float()
    Path("ported").write_text("old")
    status, out, err = export("--overwrite")
    assert status == 0
    assert "Largest gap from the source" in err
    assert out.startswith("Wrote ported: BertForSequenceClassification in float32")
    ids = np.random.default_rng(0).integers(0, 16, (3, 6))
    batch = {"input_ids": ids, "attention_mask": np.tri(3, 6, 2, int), "token_type_ids": ids % 2}
    with torch.no_grad():
        expected = source(**ag.convert(batch, "torch")).logits
    logits = ag.port.load_model("ported")(**batch)["logits"]
    np.testing.assert_allclose(logits, expected, atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "shapes"),
    [
        ("LlamaForCausalLM", TEXT, WORDS),
        ("T5ForConditionalGeneration", T5, {**WORDS, "decoder_input_ids": (2, 7)}),
        ("ViTForImageClassification", IMAGE, {"pixel_values": (2, 3, 8, 8)}),
        (
            "CLIPModel",
            {"text_config": TEXT, "vision_config": IMAGE},
            {**WORDS, "pixel_values": (2, 3, 8, 8)},
        ),
        (
            "WhisperForConditionalGeneration",
            WHISPER,
            {"input_features": (2, 4, 10), "decoder_input_ids": (2, 7)},
        ),
        (
            "Wav2Vec2ForCTC",
            {**WAV2VEC, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
            {"input_values": (2, 16_000)},
        ),
    ],
)
def test_export_makes_the_inputs_of_each_kind_of_model(name, settings, shapes, export, handed_over):
    saved(name, **settings)
    assert export().err.endswith("Handed over.\n")
    assert (type(handed_over["model"]).__name__, handed_over["shapes"]) == (name, shapes)


def test_export_takes_the_size_of_images_from_the_processor(export, handed_over):
    saved("ResNetModel", embedding_size=4, hidden_sizes=[8], depths=[1])
    Path("model/preprocessor_config.json").write_text('{"size": {"height": 12, "width": 20}}')
    export()
    assert handed_over["shapes"] == {"pixel_values": (2, 3, 12, 20)}


def test_export_obeys_its_flags(export, handed_over):
    saved("LlamaForCausalLM", **TEXT)
    flags = "--class", "AutoModel", "--dtype", "bfloat16"
    err = export(*flags, "--input", "input_ids=3,4", "--input", "position_ids").err
    assert "warning: LlamaModel leaves out 'lm_head.weight'." in err
    assert str(handed_over["model"].dtype) == "torch.bfloat16"
    assert handed_over["shapes"] == {"input_ids": (3, 4), "position_ids": (3, 4)}


def test_export_starts_weights_at_random_only_if_asked(export, handed_over):
    saved("LlamaModel", **TEXT)
    configure(architectures=["LlamaForCausalLM"])
    assert "has no values for 'lm_head.weight'" in export().err
    assert not handed_over
    assert "'lm_head.weight' start at random" in export("--class", "LlamaForCausalLM").err
    assert handed_over


def test_export_never_runs_a_repositorys_code(export, handed_over):
    saved("LlamaForCausalLM", **TEXT)
    Path("model/custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        Path("model", name).write_text(f"open({os.path.abspath('ran')!r}, 'w').close()")
    classes = {
        "AutoConfig": "own.Config",
        "AutoModel": "own.Own",
        "AutoModelForCausalLM": "own.Own",
    }
    configure(auto_map=classes, attn_implementation="no such kernel")
    for flags in ((), ("--class", "AutoModelForCausalLM")):
        assert "own code is not run" in export(*flags).err
        assert handed_over.pop("model").config._attn_implementation == "sdpa"
    for settings in ({"architectures": ["Own"]}, {"architectures": None, "model_type": "own"}):
        configure(**settings)
        assert "needs code of its own, which is never run" in export().err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["--out", "counts.csv"], {}, "'counts.csv' exists. Pass --overwrite"),
        (["--out", "model"], {}, "is a folder"),
        (["--out", "model/model.safetensors", "--overwrite"], {}, "the model's folder needs"),
        (["--class", "LlamaForCasualLM"], {}, "LlamaForCausalLM"),
        (["--input", "pixels"], {}, "but not 'pixels'"),
        (["--input", "inputs_embeds"], {}, "does not give the shape of 'inputs_embeds'"),
        (["--input", "inputs_embeds=2,3,5"], {}, "does not run on inputs_embeds[2, 3, 5]"),
        (["--input", "input_ids=2,0"], {}, "such as input_ids=2,16"),
        ([], {"architectures": ["pipeline"]}, "no model class 'pipeline'"),
        ([], {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ([], {"vocab_size": 17}, "gives other shapes to 'lm_head.weight'"),
    ],
)
def test_export_refuses_bad_input_and_changes_nothing(flags, settings, message, export, tmp_path):
    saved("LlamaForCausalLM", **TEXT)
    configure(**settings)
    before = {x: x.read_bytes() for x in tmp_path.rglob("*.*")}
    status, out, err = export(*flags)
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()} == before


@pytest.mark.parametrize(
    ("model", "message"),
    [("./absent", "is neither"), ("counts.csv", "is neither"), (".", "has no config.json")],
)
def test_export_needs_a_model(model, message, agnostic):
    status, _, err = agnostic("port", "export", model, "--out", "ported")
    assert status == 2
    assert message in err

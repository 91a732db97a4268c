"""GGUF exports without llama.cpp: what is refused, and what the check catches. test_gguf_programs.py runs the files."""

import json
import sys
from pathlib import Path

import pytest
import torch
from gguf_support import CHATML, random_model, tokenizer_of
from support import load, train
from tokenizers import AddedToken, Tokenizer, models, normalizers
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from tunerhub.build.saved_model import SavedModel
from tunerhub.errors import UserError
from tunerhub.export import check
from tunerhub.export.gguf import vocabulary, writer
from tunerhub.export.gguf.architectures import Network
from tunerhub.export.gguf.reader import File
from tunerhub.export.gguf.vocabulary import Vocabulary
from tunerhub.models import deferred
from tunerhub.preprocessors import prelude
from tunerhub.preprocessors.templates import BUILT_IN
from tunerhub.testing import tiny_model

GGUF = ("--to", "out", "--format", "gguf")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}


@pytest.fixture
def refused(cli, monkeypatch):
    """Gives the message of an export that ends before any weights load."""
    monkeypatch.setattr(SavedModel, "load", lambda *_: pytest.fail("the weights were loaded"))

    def export(model, *flags):
        status, out, err = cli("export", model, *(flags or GGUF))
        assert (status, out) == (2, "") and not Path("out").exists()
        return err

    return export


@pytest.mark.slow
def test_transformers_own_loader_finds_the_merged_model(cli, llama, chats):
    train(llama, chats, {"train.optimizer.lr": 1e-2, "preprocessor.plugins.special_tokens.add": ["<new>"]})
    status, out, err = cli("export", "run", *GGUF)
    assert status == 0 and "a merged model as GGUF in f16" in out, err
    trained, ids = load("run/model"), torch.arange(300, 350)[None]
    read = AutoModelForCausalLM.from_pretrained("out", gguf_file="model.gguf", dtype=torch.float32)
    with torch.no_grad():
        assert check.gap(trained(ids).logits[0], read(ids).logits[0]) < 0.005  # So the padded rows are gone too.
    card = Path("out/README.md").read_text()
    assert "library_name: gguf" in card and "ollama create" in card and "from_pretrained" not in card


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["qlora", "full", {"type": "lora", "target_modules": ["lm_head", "q_proj"]}])
def test_other_tuners_results_pass_the_check(cli, chats, tuner):
    train(random_model("base", tie_word_embeddings=True), chats, {"tuner": tuner, "train.optimizer.lr": 1e-2})
    status, _, err = cli("export", "run", *GGUF)
    assert status == 0, err
    assert ("output.weight" in File.open(Path("out/model.gguf")).tensors) == isinstance(tuner, dict)


def test_a_token_that_the_model_has_no_row_for_is_left_out(cli):
    tokenizer = tokenizer_of("gemma")
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    status, _, err = cli("export", random_model("base", "gemma3_text", tokenizer, vocab_size=len(tokenizer) - 1), *GGUF)
    assert status == 0, err
    assert "<image>" not in File.open(Path("out/model.gguf")).metadata["tokenizer.ggml.tokens"]


def test_a_folder_is_replaced_as_for_other_exports(cli, llama):
    assert cli("export", llama, "--to", "out")[0] == 0
    assert "--overwrite" in cli("export", llama, *GGUF)[2]
    assert cli("export", llama, *GGUF, "--overwrite", "--quantize", "q8_0")[0] == 0
    files = ["Modelfile", "README.md", "model.gguf", "tunerhub-files.json", "tunerhub.json"]
    assert sorted(path.name for path in Path("out").iterdir()) == files
    Path("out/Modelfile").write_text("mine")
    assert "has been changed" in cli("export", llama, *GGUF, "--overwrite")[2]


@pytest.mark.parametrize(
    ("model_type", "config", "named"),
    [
        ("gpt2", {}, "architecture gpt2"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "beta_fast for YaRN"),
        ("qwen2", {"head_dim": 16}, "head_dim is 16"),
        ("gemma", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma2", {}, "query_pre_attn_scalar is 256"),
        ("gemma2", {"query_pre_attn_scalar": 8, "attn_logit_softcapping": None}, "without attn_logit_softcapping"),
        ("gemma3_text", {"query_pre_attn_scalar": 8, "layer_types": ["full_attention"] * 2}, "layer_types[0]"),
    ],
)
def test_a_network_that_llama_cpp_would_compute_otherwise_is_refused_by_name(refused, model_type, config, named):
    assert named in refused(tiny_model("base", model_type, **config))


def lower_case():
    tokenizer = tokenizer_of("gpt-2")
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def stripping():
    tokenizer = tokenizer_of("gpt-2")
    tokenizer.add_tokens([AddedToken("<x>", rstrip=True)])
    return tokenizer


def unigram():
    backend = Tokenizer(models.Unigram([("<unk>", 0.0), ("</s>", 0.0), ("a", -1.0)], 0))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def a_merge_short():
    rules = json.loads(tokenizer_of("llama").backend_tokenizer.to_str())
    rules["model"]["merges"].pop()
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(rules)), eos_token=CHATML[1])


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: tokenizer_of(r"\p{L}+|."), r"pre-tokenizer (['\\p{L}+|.']"),
        (lower_case, "normalizer Lowercase"),
        (stripping, "'<x>' has rstrip"),
        (unigram, "Unigram"),
        (a_merge_short, "never merges"),
        (lambda: tokenizer_of("llama", template=BUILT_IN["plain"]), "where training read ['▁'"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_otherwise_is_refused_by_name(refused, make, named):
    assert named in refused(tiny_model("base", tokenizer=make()))


def test_flags_that_do_not_fit_and_missing_tools_are_explained(refused, llama, monkeypatch):
    assert "--quantize is for --format gguf" in refused(llama, "--to", "out", "--quantize", "q8_0")
    assert "--dtype is not for" in refused(llama, *GGUF, "--dtype", "bf16")
    monkeypatch.setenv("PATH", "")
    assert "conda-forge llama.cpp" in refused(llama, *GGUF, "--quantize", "q4_k_m")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install --upgrade gguf" in refused(llama)


def test_more_stop_tokens_than_a_file_can_name_are_refused(cli):
    stops = ["<a>", "<b>", "<c>", "<d>"]
    tokenizer = tokenizer_of("gpt-2", special=[*CHATML, *stops], eos="<a>")
    base = tiny_model("base", tokenizer=tokenizer)
    GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(stops)).save_pretrained(base)
    status, _, err = cli("export", base, *GGUF)
    assert status == 2 and "leaves out <d>" in err and not Path("out").exists()


def test_an_adapter_that_unties_gemmas_head_is_refused(cli, chats):
    train(tiny_model("base", "gemma"), chats, {"tuner.target_modules": ["lm_head"], "train.optimizer.lr": 0.01})
    status, _, err = cli("export", "run", *GGUF)
    assert status == 2 and "one matrix for the embeddings and the head" in err


def changed(owner, changes):
    own = owner.metadata
    return owner, "metadata", lambda *given: own(*given) | changes


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ((writer, "_interleaved", lambda size, values: values), "its logits differ"),
        (changed(Network, {"llama.rope.freq_base": 100.0}), "its logits differ"),
        (changed(Vocabulary, {"tokenizer.ggml.pre": "llama-bpe"}), "where training read"),
        (changed(Vocabulary, {"tokenizer.ggml.eos_token_ids": [0]}), "it stops on"),
        ((vocabulary.Vocabulary, "_kinds", lambda self: ()), "where training read"),
    ],
)
def test_a_fault_in_the_writing_is_caught_and_nothing_is_written(cli, monkeypatch, fault, said):
    random_model("base", tokenizer=tokenizer_of("smollm"))
    monkeypatch.setattr(*fault)
    status, _, err = cli("export", "base", *GGUF)
    assert status and said in err and not Path("out").exists()


@pytest.mark.slow
def test_rounding_may_not_undo_the_training(cli, llama, chats):
    train(llama, chats, {"train.optimizer.lr": 2e-6})
    status, _, err = cli("export", "run", *GGUF, "--quantize", "f16")
    assert status == 1 and "all of training" in err and not Path("out").exists()
    assert "as GGUF in f32" in cli("export", "run", *GGUF)[1]


@pytest.mark.slow
def test_a_failure_of_llama_quantize_writes_nothing(cli, llama, monkeypatch, tmp_path):
    Path("llama-quantize").write_text("#!/bin/sh\necho no space left >&2\nexit 3\n")
    Path("llama-quantize").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    status, _, err = cli("export", llama, *GGUF, "--quantize", "q4_0")
    assert status == 1 and "status 3 (no space left)" in err and not list(Path().rglob("*.gguf"))


def test_no_matrix_is_held_in_writing_or_reading(cli, llama, monkeypatch):
    seen, write, read = [], writer.write, File.model
    monkeypatch.setattr(writer, "write", lambda path, model, *rest: seen.append(model) or write(path, model, *rest))
    monkeypatch.setattr(File, "model", lambda file: seen.append(read(file)) or seen[-1])
    assert cli("export", llama, *GGUF)[0] == 0 and len(seen) == 2
    matrices = [weight for model in seen for weight in model.parameters() if weight.ndim > 1]
    assert all(isinstance(weight, deferred.Deferred) and weight.source.held is None for weight in matrices)


def test_a_sliding_window_that_llama_cpp_lacks_ends_the_context(cli):
    status, _, err = cli("export", tiny_model("base", "mistral", sliding_window=16), *GGUF)
    assert status == 0 and "at 16 tokens" in err and "at 16 tokens" in Path("out/README.md").read_text()
    assert File.open(Path("out/model.gguf")).metadata["llama.context_length"] == 16


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("(loop.index | string) + message.content", "There is no Modelfile"),
        ("message.content.lstrip()", "white space"),
        ("message.content.split('</think>')[-1]", "keep their <think> text"),
        ("strftime_now('%Y') + message.content", "the date of the export"),
    ],
)
def test_what_ollama_cannot_write_is_said(cli, content, said):
    template = BUILT_IN["chatml"].replace("message.content", content)
    status, _, err = cli("export", tiny_model("base", tokenizer=tokenizer_of("gpt-2", template=template)), *GGUF)
    assert status == 0 and said in err and said in Path("out/README.md").read_text()
    assert Path("out/Modelfile").exists() == ("Modelfile" not in said)


def test_the_prelude_of_an_earlier_release_is_renewed():
    steps = prelude.call_ids(9) | prelude.step("tools_as_text") | {"default_system": '{% set a = "\\u0001\\\\u0001" %}'}
    old = steps | {"tools_as_text": "old", "call_ids": "{%- set call_id_length = 9 %}\nold"}
    assert prelude.renewed(old) == steps | {"default_system": '{% set a = "\x01\\\\u0001" %}'}


@pytest.mark.slow
def test_the_hook_exports_gguf_and_refuses_an_architecture_before_training(llama, chats):
    hook = {"train.hooks.export": {"format": "gguf", "quantize": "Q8_0"}}
    train(llama, chats, hook)
    assert File.open(Path("run/export/model.gguf")).metadata["general.file_type"] == 7
    with pytest.raises(UserError, match="architecture gpt2"):
        train(tiny_model("base", "gpt2"), chats, hook, work_dir="other")
    assert not Path("other/model").exists()

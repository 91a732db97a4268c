"""What a result says that its user must know: the form of its prompts, and the plugin that it needs."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import chat, train
from transformers import AutoTokenizer

from tunerhub import registry
from tunerhub.commands.chat import ChatSession
from tunerhub.generation.samples import Decoding
from tunerhub.testing import tiny_model

ROWS = [{"text": "the fox", "label": "dog"}, {"text": "one two", "label": "sum"}]
CHATGLM = Path(__file__).parents[2] / "plugins/tunerhub-chatglm/tests/data/chatglm-6b"


def run_sample(folder):
    """The variables that the card's code leaves behind."""
    variables = {}
    code = re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("max_new_tokens=64", "max_new_tokens=2"), variables)
    return variables


@pytest.mark.parametrize(
    ("tuner", "form", "filled"),
    [("lora", "Topic: {text}", "Topic: Hello!"), ("full", '{"about":\n"{text}"}', '{"about":\n"Hello!"}')],
)
def test_the_format_of_the_prompts_travels_with_the_result(cli, llama, tuner, form, filled):
    train(llama, ROWS, {"tuner.type": tuner, "preprocessor": {"src_txt": form, "tgt_txt": "label"}})
    Path("run/model").rename("alone")
    assert cli("export", "alone", "--to", "first")[0] == cli("export", "first", "--to", "out", "--merge")[0] == 0
    expected = AutoTokenizer.from_pretrained(llama).apply_chat_template(
        chat(filled)["messages"], add_generation_prompt=True
    )
    for folder in ("first", "out"):
        assert run_sample(folder)["inputs"]["input_ids"].tolist() == [expected["input_ids"]]
    for folder in ("alone", "run/checkpoints/step-000001", "out"):
        assert json.loads(Path(folder, "tunerhub.json").read_text())["prompt_format"] == form
    assert "prompts of the form" in cli("chat", "out", "--prompt", "one", "--max-new-tokens", 1)[2]


def test_a_run_without_a_record_has_the_format_in_its_config(cli, llama):
    train(llama, ROWS, {"tuner.type": "full", "preprocessor": {"src_txt": "Topic: {text}", "tgt_txt": "label"}})
    Path("run/model/tunerhub.json").unlink()
    assert cli("export", "run", "--to", "out")[0] == 0
    assert run_sample("out")["prompt"] == "Topic: Hello!"


def test_a_column_is_no_format(cli, llama):
    train(llama, ROWS, {"preprocessor": {"src_txt": "text", "tgt_txt": "label"}})
    assert cli("export", "run", "--to", "out")[0] == 0
    assert run_sample("out")["prompt"] == "Hello!" and "of the form" not in Path("out/README.md").read_text()


def test_the_sample_of_an_encoder_decoder_has_its_affixes(cli):
    affixes = {"system": "Be brief.", "source_suffix": "<|im_start|>", "decoder_prefix": "<|im_start|>"}
    train(tiny_model("base", "t5"), [chat("one", "two")], {"preprocessor": affixes})
    assert cli("export", "run", "--to", "out", "--merge")[0] == 0
    sample, as_trained = run_sample("out"), ChatSession("run", [], Decoding(1)).preprocessor
    assert sample["inputs"]["input_ids"].tolist() == [as_trained.prompt_ids(chat("Hello!")["messages"])]
    assert sample["output"][0, :2].tolist() == as_trained.decoder_start


def test_the_sample_of_an_adapter_changes_its_base_as_training_did(cli, llama):
    train(llama, [chat("one", "two")], {"model.config_overrides": {"rope_theta": 50.0}})
    assert cli("export", "run", "--to", "out")[0] == 0
    assert run_sample("out")["model"].config.rope_parameters["rope_theta"] == 50.0


def test_a_merged_model_with_a_plugins_network_names_the_plugin(cli):
    train(str(CHATGLM), [chat("the fox", "the lazy dog")])
    status, out, _ = cli("export", "run", "--to", "out", "--merge")
    assert status == 0 and "tunerhub-chatglm" in out and "stock" not in out
    assert "needs tunerhub with the plugin `tunerhub-chatglm`" in Path("out/README.md").read_text()
    assert type(run_sample("out")["model"]).__name__ == "ChatGLM6BForCausalLM"


FAMILY = """
from transformers import LlamaConfig, LlamaForCausalLM
from tunerhub import ModelFamily

class OwnConfig(LlamaConfig):
    model_type = "own_network"

class Own(ModelFamily):
    @classmethod
    def recognises(cls, config):
        return config["model_type"] == "own_network"

    def load_config(self, source):
        return OwnConfig.from_dict(source.config)

    def load_model(self, source, config, placement):
        return LlamaForCausalLM.from_pretrained(source.base.folder, config=config)
"""


def test_the_error_names_any_plugin_that_is_missing(cli, monkeypatch, tmp_path):
    Path("site/acme_models-1.0.dist-info").mkdir(parents=True)
    Path("site/acme_models-1.0.dist-info/METADATA").write_text("Name: acme-models\nVersion: 1.0\n")
    Path("site/acme_models-1.0.dist-info/entry_points.txt").write_text("[tunerhub.models]\nown = acme:Own\n")
    Path("site/acme.py").write_text(FAMILY)
    config = tiny_model("base") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "own_network"}))
    with monkeypatch.context() as installed:
        installed.syspath_prepend(tmp_path / "site")
        train("base", [chat("one", "two")])
        status, out, err = cli("export", "run", "--to", "out", "--merge")
        assert status == 0 and "the plugin acme-models" in out, err
    del sys.modules["acme"]
    assert "own" not in registry.names("models")
    for name in ("run", "out"):
        status, _, err = cli("chat", name, "--prompt", "one")
        assert status == 2 and "needs the plugin acme-models" in err


@pytest.mark.parametrize(
    ("cfg", "part"),
    [
        ({"preprocessor.plugins.special_tokens.add": ["<new>"]}, "embedding rows"),
        ({"tuner.modules_to_save": ["norm"], "tuner.dora": True}, "whole modules and DoRA's magnitudes"),
    ],
)
def test_an_adapter_that_servers_refuse_says_to_merge_it(cli, llama, chats, cfg, part):
    train(llama, chats[:1], cfg)
    assert cli("export", "run", "--to", "out")[0] == cli("export", "run", "--to", "merged", "--merge")[0] == 0
    card = Path("out/README.md").read_text()
    assert f"carries {part}, which vLLM and llama.cpp" in card and "`tunerhub export --merge`" in card
    assert "vLLM" not in Path("merged/README.md").read_text()

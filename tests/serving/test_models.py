"""Models that are served together are each what it is alone."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import chat, load, train

import tunerhub
from tunerhub.commands.chat import ChatSession
from tunerhub.config.layers import from_python
from tunerhub.errors import UserError
from tunerhub.generation import replies
from tunerhub.generation.samples import Decoding
from tunerhub.generation.stopping import stop_ids
from tunerhub.serving.models import names_of, open_models
from tunerhub.testing import tiny_model

TOKENS = "preprocessor.plugins.special_tokens"
RUNS = {
    "tokens": {f"{TOKENS}.add": ["<mine>"], "preprocessor.system": "Be brief."},
    "plain": {},
    "stops": {f"{TOKENS}.eos_token": "<done>", "preprocessor.chat_template": "plain"},
    "whole": {"tuner.modules_to_save": ["lm_head", "norm"], "tuner.dora": True},
    **{name: {"tuner.type": "qlora"} for name in ("nf4", "nf4-too")},
    **{name: {"tuner.type": "qlora", "tuner.bits": 8} for name in ("int8", "int8-too")},
}


def address(model):
    layer = next(module for name, module in model.named_modules() if name.endswith("up_proj"))
    return getattr(layer, "base_layer", layer).weight.data_ptr()


def logits(model):
    with torch.no_grad():
        return model(torch.arange(5, 25)[None]).logits


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_adapters_share_their_base_and_stay_exactly_what_they_are_alone(tied, capsys):
    shape = {"hidden_size": 64, "intermediate_size": 64, "tie_word_embeddings": tied}
    tiny_model("base", "qwen2", **shape)
    runs = list(RUNS)[:3] if tied else list(RUNS)
    for seed, name in enumerate(runs):
        settings = {"train.max_steps": 2, "train.optimizer.lr": 0.02, "train.seed": seed, "train.warmup_steps": 0}
        train("base", [chat("one", "<mine> fox")], RUNS[name], settings, work_dir=name)
    biased = get_peft_model(load(Path("base").resolve()), LoraConfig(target_modules=["q_proj"], bias="all"))
    for weight in biased.parameters():
        weight.data += 0.1
    biased.save_pretrained("biased")
    names = [*runs, "biased", "base"]
    capsys.readouterr()
    served = open_models(names, [])
    assert tied or "nf4 gets a base of its own, since its quantisation" in capsys.readouterr().err
    places = {}
    for model in served:
        places.setdefault(address(model.sampler.model), []).append(model.name)
    quantised = [] if tied else [["nf4", "nf4-too"], ["int8", "int8-too"]]
    assert list(places.values()) == [[name for name in names if name[:3] not in ("nf4", "int")], *quantised]
    answers = set()
    for model in served:
        alone = ChatSession(model.name, [], Decoding(8))
        assert torch.equal(logits(model.sampler.model), logits(alone.sampler.model)), model.name
        assert stop_ids(model.sampler.model) == stop_ids(alone.sampler.model)
        answer = replies.reply(model.sampler, model.preprocessor, chat("one")["messages"], Decoding(8)).text
        assert answer == alone.ask("one")
        answers.add(tuple(logits(model.sampler.model)[0, -1, :5].tolist()))
    assert len(answers) == len(names)


def test_an_adapter_that_rewrites_its_base_gets_one_of_its_own(llama):
    get_peft_model(load(llama), LoraConfig(target_modules=["v_proj"], init_lora_weights="olora")).save_pretrained("o")
    base, _ = open_models([str(llama), "o"], [])
    assert torch.equal(logits(base.sampler.model), logits(load(llama)))


def test_a_plugins_family_gets_a_base_of_its_own(llama, capsys):
    class Scaled(tunerhub.ModelFamily):
        def after_tuner(self, model):
            model.get_input_embeddings().weight.data *= 2

    tunerhub.register("models", "scaled")(Scaled)
    get_peft_model(load(llama), LoraConfig(target_modules=["q_proj"])).save_pretrained("adapter")
    base, _ = open_models([str(llama), "adapter"], [from_python("cfg", {"model.type": "scaled"})])
    assert "adapter gets a base of its own" in capsys.readouterr().err
    assert torch.equal(logits(base.sampler.model), logits(load(llama)))


def test_a_model_is_named_for_its_folder_and_as_many_parents_as_it_takes():
    folders = ["a/run/model", "b/run/model/", "c/model", "./mine"]
    for folder in folders:
        Path(folder).mkdir(parents=True)
    assert names_of([*folders, "owner/Smol"]) == ["a/run/model", "b/run/model", "c/model", "mine", "Smol"]
    assert names_of(["mine", "owner/mine"]) == [f"{Path.cwd().name}/mine", "owner/mine"]
    with pytest.raises(UserError, match="twice"):
        names_of(["mine", "./mine/"])

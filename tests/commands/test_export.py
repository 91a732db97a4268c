"""Exports, opened with stock libraries and compared with the model as it stood at the end of training."""

import json
import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support import NO_REPORT, chat, load, stock_answer, train, write_rows
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tunerhub
from tunerhub.commands.chat import ChatSession
from tunerhub.export import merge, model_folder
from tunerhub.generation.samples import Decoding
from tunerhub.models.parts import auto_class
from tunerhub.testing import tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow

FAST = NO_REPORT | {"train.optimizer.lr": 0.01, "train.max_steps": 3, "train.work_dir": "run"}
ROWS = [chat("a <new> one", "<new> two"), chat("the fox", "the lazy dog")]
ADDED = {"preprocessor.plugins.special_tokens.add": ["<new>"]}
TIED = {"tie_word_embeddings": True}
QLORA = {"tuner.type": "qlora"}
FAMILIES = sorted(Path(__file__).parents[2].glob("plugins/*/tests/data/*"))
CASES = {
    "lora": ("llama", {}, {}),
    "added": ("llama", {}, ADDED),
    "tied-added": ("llama", TIED, ADDED),
    "tied-head": ("llama", TIED, {"tuner.target_modules": ["lm_head", "q_proj"]}),
    "tied-embedding": ("llama", TIED, {"tuner.target_modules": ["embed_tokens"]}),
    "nf4": ("llama", TIED, QLORA | ADDED),
    "nf4-conv1d": ("gpt2", {}, QLORA),
    "nf4-renamed": ("gpt_neox", {}, QLORA),
    "full": ("llama", TIED, {"tuner.type": "full"} | ADDED),
    "dora": ("llama", {}, {"tuner": {"dora": True, "rslora": True, "lora_plus": 2}}),
    "dora-nf4": ("llama", {}, QLORA | {"tuner.dora": True, "tuner.modules_to_save": ["norm", "lm_head"]}),
    "whole-tied": ("llama", TIED, {"tuner.modules_to_save": ["embed_tokens"]} | ADDED),
    "freeze": ("llama", TIED, {"tuner": {"type": "freeze", "last_layers": 1}} | ADDED),
    "rope": ("llama", {}, {"model.config_overrides": {"rope_theta": 50.0}} | ADDED),
    "experts": ("mixtral", {"num_local_experts": 4}, {}),
    "vision": ("gemma3", {"vision_config": {"image_size": 32}, "mm_tokens_per_image": 4}, ADDED),
    "t5": ("t5", {}, ADDED),
    "bart": ("bart", {}, ADDED | QLORA),
    "t5gemma": ("t5gemma", {}, ADDED),
}


def trained(model, cfg, rows=ROWS):
    trainer = tunerhub.build_trainer(FAST | cfg | {"model.name": model}, train_dataset=rows)
    trainer.train()
    return trainer


@torch.no_grad()
def logits(model, tokenizer):
    ids = torch.tensor([tokenizer.encode("a <new> one, the quick <new> fox")])
    output = model.eval()(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))
    return output.logits[..., : len(tokenizer)]


def stock(folder):
    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder)


@pytest.mark.parametrize("name", CASES)
def test_a_merged_model_has_the_trained_logits_and_a_true_tie_flag(cli, name):
    architecture, config, cfg = CASES[name]
    tokenizer = tiny_tokenizer(bos_token="<s>") if name == "t5gemma" else None
    trainer = trained(tiny_model("base", architecture, tokenizer, **config), cfg)
    status, out, err = cli("export", "run", "--to", "out", "--merge")
    assert status == 0 and "Reopened with stock transformers," in out, err
    model, tokenizer = stock("out"), AutoTokenizer.from_pretrained("out")
    torch.testing.assert_close(logits(model, tokenizer), logits(trainer.model, tokenizer), atol=2e-4, rtol=1e-4)
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    if not model.config.is_encoder_decoder:
        same = torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight)
        assert model.config.tie_word_embeddings == same
        assert load_file("out/model.safetensors").keys() >= load_file("base/model.safetensors").keys()
    status, _, err = cli("export", "run", "--to", "unmerged")
    assert status == 0 and Path("unmerged/adapter_model.safetensors").exists() == (name not in ("full", "freeze")), err


@pytest.mark.parametrize("tuner", ["lora", "qlora"])
@pytest.mark.parametrize("folder", FAMILIES, ids=lambda folder: folder.name)
def test_a_plugins_model_exports_and_answers_as_it_was_trained(cli, folder, tuner):
    trainer = trained(str(folder), {"tuner.type": tuner, "train.optimizer.lr": 1e-3}, ROWS[1:])
    for flags in (["--to", "adapter"], ["--to", "out", "--merge"]):
        status, _, err = cli("export", "run", *flags)
        assert status == 0, err
    for name in ("run", "adapter", "out"):
        assert cli("chat", name, "--prompt", "one", "--max-new-tokens", 5)[1] == trainer.answer("one", 5) + "\n"
    model, tokenizer = stock("out"), AutoTokenizer.from_pretrained("out")
    assert stock_answer(model, tokenizer, chat("one")["messages"], 5).strip() == trainer.answer("one", 5).strip()


def test_int8_merges_within_its_own_rounding(cli, llama):
    trainer = trained(llama, QLORA | {"tuner.bits": 8})
    assert cli("export", "run", "--to", "out", "--merge")[0] == 0
    ours, theirs, untuned = (logits(one, trainer.tokenizer) for one in (trainer.model, stock("out"), stock(llama)))
    assert (ours - theirs).norm() < 0.1 * (ours - untuned).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_are_rounded_once_to_the_chosen_dtype(cli, llama, dtype):
    trained(llama, {})
    assert cli("export", "run", "--to", "out", "--merge", "--dtype", {torch.float16: "fp16"}.get(dtype, "bf16"))[0] == 0
    expected, found = load("run/model").merge_and_unload().to(dtype).state_dict(), stock("out").state_dict()
    assert all(torch.equal(found[name], one) and found[name].dtype == dtype for name, one in expected.items())


NO_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


@pytest.mark.parametrize("template", [None, NO_SYSTEM, "\n{{ mood.of }}" + NO_SYSTEM])
def test_the_exported_template_writes_the_prompt_of_training_unaided(cli, llama, template):
    system = 'Say "猫 🐈" {{ 1 }} %} \\n\r\n ${x}'
    nodes = {"system": system, "chat_template": template, "template_kwargs": {"mood": {"of": [None, True, "é"]}}}
    trained(llama, {"preprocessor": nodes})
    assert cli("export", "run", "--to", "out", "--merge")[0] == cli("export", "out", "--to", "again")[0] == 0
    tokenizer, asked = AutoTokenizer.from_pretrained("out"), chat("one")["messages"]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    assert prompt.count(system) == 1 and ("[None, True, 'é']" in prompt) == ("mood" in str(template))
    assert AutoTokenizer.from_pretrained("again").chat_template == tokenizer.chat_template
    answer = cli("chat", "run", "--prompt", "one", "--max-new-tokens", 6)[1]
    assert answer == stock_answer(stock("out"), tokenizer, asked, 6) + "\n"
    assert ChatSession("out", [], Decoding(1)).preprocessor.prompt_ids(asked) == tokenizer.encode(prompt)


@pytest.mark.parametrize(
    ("fault", "message"), [("weights", "logits differ"), ("stop", "stops on"), ("prompt", "prompt")]
)
def test_an_export_that_differs_fails_and_leaves_what_was_there(cli, llama, monkeypatch, fault, message):
    trained(llama, {})
    assert cli("export", "run", "--to", "out")[0] == 0
    before, write = {path.name: path.read_bytes() for path in Path("out").iterdir()}, model_folder.ModelWriter.write

    def spoilt(writer, folder):
        write(writer, folder)
        if fault == "stop":
            (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
        if fault == "prompt":
            (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")

    monkeypatch.setattr(model_folder.ModelWriter, "write", spoilt)
    if fault == "weights":
        monkeypatch.setattr(merge, "merged", lambda tuned, *_: tuned.unload())
    status, out, err = cli("export", "run", "--to", "out", "--merge", "--overwrite")
    assert (status, out) == (1, "") and message in err
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == before and not list(
        Path().glob(".part*")
    )


def test_nothing_is_overwritten_unless_it_is_an_export_and_that_is_asked_for(cli, llama):
    trained(llama, {})
    Path("out").mkdir()
    assert cli("export", "run", "--to", "out")[0] == 0
    assert "--overwrite" in cli("export", "run", "--to", "out", "--merge")[2]
    assert cli("export", "run", "--to", "out", "--merge", "--overwrite")[0] == 0
    assert not Path("out/adapter_config.json").exists()
    assert "is made from" in cli("export", "out", "--to", "out", "--overwrite")[2]
    Path("out/notes.txt").write_text("mine")
    for folder in ("out", "run", "run/model", ".", llama, "out/notes.txt"):
        assert cli("export", "run", "--to", folder, "--overwrite")[0] == 2
    assert "Add --merge" in cli("export", "run", "--to", "new", "--dtype", "bf16")[2]


@pytest.mark.parametrize(("cfg", "flags"), [({}, ["--merge"]), (QLORA, [])])
def test_the_card_tells_of_the_run_and_its_code_gives_the_answer_of_chat(
    cli, capsys, monkeypatch, tmp_path, cfg, flags
):
    base = tiny_model("base", tokenizer=tiny_tokenizer(eos_token="</s>"))
    data = write_rows("a|`<b>.jsonl", [chat("Hello!", "the fox")])
    result = train(base, data, FAST, cfg, {"train.max_steps": 40, "preprocessor.system": "Be brief."}, val=data)
    assert cli("export", "run", "--to", "out", *flags)[0] == 0
    card = ModelCard.load("out/README.md")
    assert card.data.tags[0] == "tunerhub" and str(tmp_path) not in card.text and "`base`" in card.text
    for cell in (
        "`` a\\|`<b>.jsonl ``",
        "| `tuner.rank` | `16` |",
        f"| `eval_loss` | `{result.metrics['eval_loss']:.4g}` |",
    ):
        assert cell in card.text
    answer = cli("chat", "run", "--prompt", "Hello!")[1]
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # That path fails on tiny layers.
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {})
    assert capsys.readouterr().out == answer == "the fox\n"


def test_the_hook_exports_the_finished_model_and_follows_a_longer_run(llama):
    data, hook = write_rows("rows.jsonl", ROWS), {"train.hooks.export.merge": True}
    for steps in (2, 4):
        train(llama, data, FAST, hook, {"train.max_steps": steps}, resume=True)
        tokenizer, merged = AutoTokenizer.from_pretrained(llama), AutoModelForCausalLM.from_pretrained("run/export")
        torch.testing.assert_close(logits(merged, tokenizer), logits(load("run/model"), tokenizer), atol=1e-4, rtol=0)
    with pytest.raises(tunerhub.UserError, match=r"train\.hooks\.export.*already holds an export"):
        train(llama, data, {"train.hooks.export.to": "run/export"}, work_dir="other")
    with pytest.raises(tunerhub.RunError, match=r"the run finished, but not its export.*tunerhub export other"):
        train(llama, data, hook, {"train.hooks.export": {"dtype": "bf16", "tolerance": 1e-9}}, work_dir="other")
    assert Path("other/model").is_dir() and not Path("other/export").exists()


def test_a_run_cut_off_in_its_export_exports_when_it_is_resumed(llama, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    arguments = (llama, write_rows("rows.jsonl", ROWS), FAST, {"train.hooks.export.merge": True})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(merge, "merged", interrupt)
        train(*arguments)
    assert train(*arguments, resume=True).steps == 3 and Path("run/export/config.json").exists()
    train(*arguments, resume=True)
    assert capsys.readouterr().err.count("nothing to resume") == 1

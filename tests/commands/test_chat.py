import io
import json
from pathlib import Path

import pytest
from local_serve import TOOLS
from support import chat, load, stock_answer, train, write_rows
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from tunerhub.commands.chat import ChatSession
from tunerhub.generation.samples import Decoding
from tunerhub.testing import tiny_model, tiny_tokenizer

MEMORISE = {"tuner.type": "full", "train.optimizer.lr": 5e-3, "train.max_steps": 60}
FEW = ("--max-new-tokens", 7)


def test_a_prompt_gets_the_greedy_answer_under_the_system_prompt_of_training(cli, llama, chats):
    train(llama, chats, {"preprocessor.system": "Be ${brief}", "train.optimizer.lr": 0.01})
    GenerationConfig(do_sample=True, temperature=5.0, eos_token_id=1).save_pretrained("run/model")
    model, tokenizer = load("run/model"), AutoTokenizer.from_pretrained("run/model")
    for system, flags in (("Be ${brief}", ()), ("[no]", ("--system", "[no]"))):
        expected = stock_answer(model, tokenizer, chat("one two", system=system)["messages"], 7)
        assert cli("chat", "run", "--prompt", "one two", *FEW, *flags)[:2] == (0, expected + "\n")


@pytest.mark.slow
def test_a_conversation_remembers_its_turns_until_it_is_reset(cli, llama, monkeypatch):
    rows = [chat("one", "fox", "and?", "the dog"), chat("and?", "what")]
    train(llama, rows, MEMORISE)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\nand?\r\n/reset\nand?\n/exit\none\n"))
    assert cli("chat", "run") == (0, "fox\nthe dog\nwhat\n", "")
    assert "had not ended" in cli("chat", "run", "--prompt", "one", "--max-new-tokens", 1)[2]


@pytest.mark.slow
def test_an_answer_streams_in_whole_characters_and_ends_at_the_trained_stop_token():
    base = tiny_model("base", tokenizer=tiny_tokenizer(eos_token="</s>"))
    train(base, [chat("one", "ça 猫 the fox")], MEMORISE)
    pieces = []
    assert ChatSession("run", [], Decoding(40)).ask("one", pieces.append) == "".join(pieces) == "ça 猫 the fox"
    assert len(pieces) > 3


def test_sampling_is_repeatable_by_seed(cli, llama):
    def sampled(seed):
        return cli("chat", llama, "--prompt", "one", *FEW, "--temperature", 2, "--seed", seed)[1]

    assert sampled(1) == sampled(1) != sampled(2)


def test_an_encoder_decoder_is_asked_with_its_affixes(cli, chats):
    train(tiny_model("t5", "t5"), chats, {"preprocessor.source_prefix": "answer: ", "tuner.type": "full"})
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained("run/model"), AutoTokenizer.from_pretrained("run/model")
    output = model.generate(**tokenizer("answer: one", return_tensors="pt"), max_new_tokens=7)
    assert (
        cli("chat", "run", "--prompt", "one", *FEW)[1] == tokenizer.decode(output[0], skip_special_tokens=True) + "\n"
    )


def test_a_model_without_a_template_continues_the_text(cli):
    train(tiny_model("base", tokenizer=tiny_tokenizer(chat_template=None)), [{"text": "the quick brown fox"}], MEMORISE)
    status, out, err = cli("chat", "run", "--prompt", "the quick")
    assert (status, out) == (0, " brown fox\n") and "continues what you write" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--prompt", "z" * 600], "the model was made for 512"), (["--prompt", "a", "--top-p", "0.5"], "--temperature")],
)
def test_mistakes_are_named(cli, llama, arguments, message):
    status, out, err = cli("chat", llama, *arguments)
    assert (status, out) == (2, "") and message in err


@pytest.mark.slow
def test_a_tool_is_played_by_hand(cli, caller, monkeypatch):
    Path("tools.json").write_text(json.dumps(TOOLS))
    monkeypatch.setattr("sys.stdin", io.StringIO("fox?\nwell\n/reset\ndog?\n/reset\ndog?\none\ntwo\n"))
    sky, time = 'call: sky({"city": "Oslo"})\n', "call: time({})\n"
    expected = f"<think>\nHm.\n</think>\n\n{sky}It is well.\n{sky}{time}{sky}{time}One, two.\n"
    assert cli("chat", caller, "--tools", "tools.json") == (0, expected, "")
    assert cli("chat", caller, "--tools", "tools.json", "--prompt", "dog?") == (0, sky + time, "")


@pytest.mark.parametrize(
    ("text", "message"), [("[", "line 1"), ('{"tools": []}', "no tools"), ('[{"description": "a"}]', "has no name")]
)
def test_a_wrong_file_of_tools_is_named(cli, llama, text, message):
    Path("tools.json").write_text(text)
    status, _, err = cli("chat", llama, "--tools", "tools.json")
    assert status == 2 and "tools.json" in err and message in err


@pytest.mark.slow
def test_special_tokens_that_a_run_added_are_in_its_answers(cli, llama):
    train(llama, [chat("one", "<mine>fox")], MEMORISE, {"preprocessor.plugins.special_tokens.add": ["<mine>"]})
    assert cli("chat", "run", "--prompt", "one")[1] == "<mine>fox\n"


def test_a_turn_computes_only_what_is_new(llama):
    session, lengths = ChatSession(str(llama), [], Decoding(1)), []
    session.ask("the quick brown fox " * 30)
    embedding = session.sampler.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].numel()))
    session.ask("and?")
    assert 0 < sum(lengths) < 30


def test_an_added_word_keeps_its_letters_under_a_byte_level_tokenizer(llama, capsys):
    train(llama, [chat("one", "Zürich")], {"preprocessor.plugins.special_tokens.words": ["Zürich", "čaj", "猫猫"]})
    assert "can't decode 'Zürich', 'čaj' as one token" in capsys.readouterr().err
    preprocessor, text = ChatSession("run", [], Decoding(1)).preprocessor, "ça Zürich čajZürich, 猫猫 ü"
    assert preprocessor.answer_text(preprocessor.tokenizer.encode(text)) == text


@pytest.mark.slow
def test_a_later_turn_has_the_earlier_answer_as_the_model_wrote_it(llama):
    train(llama, [chat("one", "<think>fox</think>dog")], MEMORISE)
    session = ChatSession("run", [], Decoding(40))
    assert session.ask("one") == "dog"
    assert session.messages == chat("one", "<think>fox</think>dog")["messages"]


def test_an_adapter_on_offloaded_weights_is_refused(cli, llama):
    train(llama, [chat("one", "two")])
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"), "cpu")
    device_map = json.dumps(places | {"lm_head": "cpu", "model.layers.1": "disk"})
    status, out, said = cli("chat", "run", "--prompt", "one", "--cfg", f"model.device_map={device_map}")
    assert (status, out) == (2, "") and "an adapter can't be put on those" in said


@pytest.mark.parametrize("second", ["Be brief.", "Be long.", None])
def test_a_system_prompt_that_all_rows_have_becomes_the_results_own(llama, second):
    rows = [chat("one", "two", system="Be brief."), chat("three", "four", system=second)]
    data = write_rows("rows.jsonl", rows)
    for name in ("encoded", "cached"):
        tokenizer = AutoTokenizer.from_pretrained(train(llama, data, work_dir=name).model_dir)
        asked, stock = chat("five")["messages"], AutoTokenizer.from_pretrained(llama)
        as_trained = chat("five", system="Be brief." if second == "Be brief." else None)["messages"]
        expected = stock.apply_chat_template(as_trained, add_generation_prompt=True)["input_ids"]
        assert tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"] == expected
        assert ChatSession(name, [], Decoding(1)).preprocessor.prompt_ids(asked) == expected
    own = chat("five", system="Mine.")["messages"]
    assert tokenizer.apply_chat_template(own) == stock.apply_chat_template(own)

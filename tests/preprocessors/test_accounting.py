"""Every column of a row and every key of a message is used, has a stated reason not to be, or stops the run."""

import copy
import random

import pandas as pd
import pytest
from support import chat, pairs, prepared, trained_runs, write_rows

from tunerhub import UserError
from tunerhub.testing import tiny_model, tiny_tokenizer

CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
GOOD = [
    {"text": "the fox"},
    {"prompt": "Q", "completion": "A"},
    {"instruction": "Q", "input": "I", "output": "A"},
    {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    {"input_ids": [5, 6, 7]},
    chat("Q", "A", system="S"),
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    {"messages": [*chat("Q")["messages"], CALL, {"role": "tool", "content": "R"}, chat("Q", "A")["messages"][1]]},
]
WORDS = ["id", "url", "date", "source", "score", "label", "note", "summary", "answer", "weight", "tokens", "x", "title"]
WORDS += ["meta", "correct", "type", "model", "body", "rating", "lang", "is", "gold", "count", "hint", "mask", "time"]
PROSE = "The whole of another answer, which somebody meant to be learnt, and which goes on. " * 4
VALUES = [0, 1, 7, 0.5, True, False, "en", "2024-01-05T10:00:00Z", "https://example.org/a", PROSE, ["a b"], {"a": "b"}]


def unknown(rng):
    return "_".join([rng.choice(("zq", "my", "other")), *rng.sample(WORDS, rng.randint(1, 2))]), rng.choice(VALUES)


def judge(llama, good):
    """Says whether a changed row stops the run. If not, the examples are as they were and the audit says why."""
    tokenizer = tiny_tokenizer()
    template = tokenizer.chat_template
    expected = pairs(prepared(llama, [good], tokenizer=tokenizer).train)

    def outcome(changed, name):
        tokenizer.chat_template = template  # A run leaves its prelude there.
        try:
            data = prepared(llama, [changed], tokenizer=tokenizer)
        except UserError as error:
            assert repr(name) in str(error) and "row 1" in str(error)
            return "stopped"
        assert pairs(data.train) == expected
        assert any("metadata" in finding.message and name in finding.message for finding in data.stats.findings)
        return "metadata"

    return outcome


@pytest.mark.parametrize("seed", range(len(GOOD)))
def test_an_unknown_column_is_metadata_or_stops_the_run(llama, seed):
    rng, good, seen = random.Random(seed), GOOD[seed], set()
    outcome = judge(llama, good)
    for name, value in [unknown(rng) for _ in range(40)]:
        seen.add(result := outcome(good | {name: value}, name))
        assert result == "stopped" or not (value is PROSE or isinstance(value, bool)), name
    assert seen == {"stopped", "metadata"}


@pytest.mark.parametrize("seed", range(5, len(GOOD)))
def test_an_unknown_key_of_a_message_is_metadata_or_stops_the_run(llama, seed):
    rng, good, seen = random.Random(seed), GOOD[seed], set()
    outcome = judge(llama, good)
    for name, value in [unknown(rng) for _ in range(60)]:
        [messages] = (changed := copy.deepcopy(good)).values()
        rng.choice(messages)[name] = value
        seen.add(result := outcome(changed, name))
        assert result == "stopped" or not (value is PROSE or isinstance(value, bool)), name
    assert seen == {"stopped", "metadata"}


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"id": 1, "text": "a film", "label": "good"}, "no use for the column 'label'"),
        ({"id": 1, "text": "a film", "label": 0}, "no use for the column 'label'"),
        ({"content": "a long story", "summary": "short"}, "no use for the column 'summary'.*preprocessor.src_txt"),
        ({"email": "Dear all", "response": "Thanks"}, "no use for the column 'email'.*preprocessor.src_txt"),
        ({"prompt": "2+2?", "completion": "5", "label": False}, "may mark the answer as good or bad"),
        ({"prompt": "2+2?", "completion": "5", "score": 0.1}, "If it says which rows are good, keep only those"),
        ({"instruction": "Translate.", "source": "Bonjour", "target": "Hello"}, "no use for the column 'source'"),
        ({"prompt": "Sum up.", "source": "The cat has slept on the sofa all day.", "output": "A"}, "column 'source'"),
        ({"prompt": "Translate: hi", "target_language": "German", "output": "Hallo"}, "column 'target_language'"),
        ({"prompt": "A poem, please.", "topic": "rain", "output": "A"}, "column 'topic'"),
        ({"prompt": "2+2?", "output": "5", "type": "rejected"}, "column 'type'"),
        ({"prompt": "2+2?", "output": "5", "metadata": {"correct": False}}, "column 'metadata'"),
        ({"prompt": "Q", "output": "A", "intent": "I", "hint": "H"}, "add intent, hint to preprocessor.ignore"),
        ({"prompt": "Q", "completion": None}, "completion has no value"),
        ({"prompt": "Q", "chosen": "A", "rejected": chat("B")["messages"]}, "rejected must hold an answer"),
    ],
)
def test_a_column_that_may_matter_is_asked_about(llama, row, question):
    with pytest.raises(UserError, match=question):
        prepared(llama, [row], {"trainer.type": "sft"} if "label" in row else None)


def test_the_answers_to_that_question_work(llama):
    row, plain = {"content": "Q", "summary": "A"}, pairs(prepared(llama, [chat("Q", "A")]).train)
    assert pairs(prepared(llama, [row], {"preprocessor": {"src_txt": "content", "tgt_txt": "summary"}}).train) == plain
    ignoring = prepared(llama, [row], {"preprocessor.ignore": ["summary"]})
    assert pairs(ignoring.train) == pairs(prepared(llama, [{"text": "Q"}]).train)
    noted = {"messages": [message | {"remark": "See above."} for message in chat("Q", "A")["messages"]]}
    assert pairs(prepared(llama, [noted], {"preprocessor.ignore": ["messages.remark"]}).train) == plain


@pytest.mark.parametrize(
    "metadata",
    [
        {"id": "<urn:uuid:1>", "dump": "CC-MAIN-2024-10", "url": "https://example.org", "file_path": "s3://a/b.gz"}
        | {"date": "2024-02-20T21:10:55Z", "language": "en", "language_score": 0.9, "token_count": 9, "int_score": 3},
        {"timestamp": "2019-04-25T12:57:54Z", "url": "https://example.org"},
        {"meta": {"pile_set_name": "Pile-CC"}},
        {"id": "12", "url": "https://example.org/wiki/Fox", "title": "Fox"},
        {"id": "a1", "source": "web", "added": "2023-04-08T09:31:06Z", "metadata": {"length": 3}, "version": "v1"},
        {"repo_name": "a/b", "path": "c.py", "license": "mit", "size": 120, "avg_line_length": 3.5},
    ],
    ids=["fineweb", "c4", "pile", "wikipedia", "dolma", "code"],
)
def test_a_corpus_with_its_usual_metadata_needs_no_options(llama, metadata):
    found = prepared(llama, [{"text": "the fox"} | metadata])
    assert pairs(found.train) == pairs(prepared(llama, [{"text": "the fox"}]).train)


@pytest.mark.parametrize("place", [0, 3])
def test_a_row_with_a_misspelt_column_is_a_bad_row(llama, place):
    rows = [{"prompt": "Q", "response": "A"}] * 5
    rows.insert(place, {"promt": "Q", "response": "A"})
    with pytest.raises(UserError, match=f"line {place + 1}: .*promt"):
        prepared(llama, write_rows("a.jsonl", rows))


def test_a_rejected_response_replaces_all_after_the_last_question(llama):
    question, *chosen = GOOD[-1]["messages"]
    other = {"role": "assistant", "tool_calls": [{"function": {"name": "g", "arguments": {}}}]}
    rejected = [other, {"role": "tool", "content": "R2"}, {"role": "assistant", "content": "B"}]
    [found] = prepared(llama, [GOOD[-1] | {"rejected_response": rejected}]).train
    [expected] = prepared(llama, [{"prompt": [question], "chosen": chosen, "rejected": rejected}]).train
    assert pairs(found.sides) == pairs(expected.sides)
    assert '"f"' not in tiny_tokenizer().decode(found.sides[1].input_ids)


def test_messages_in_a_cell_that_pandas_wrote_are_messages(llama):
    question, answer = chat("It's Q", "A")["messages"]
    row = {"prompt": [question], "completion": [answer]}
    pd.DataFrame([row]).to_csv("a.csv")
    assert pairs(prepared(llama, "a.csv").train) == pairs(prepared(llama, [row]).train)


def test_one_source_of_pairs_and_one_of_chats_is_a_question(llama):
    files = [write_rows("a.jsonl", [GOOD[3]]), write_rows("b.jsonl", [GOOD[5]])]
    with pytest.raises(UserError, match="Which is meant"):
        prepared(llama, files)
    assert len(prepared(llama, files, {"trainer.type": "sft"}).train) == 2


@pytest.mark.parametrize(
    "row",
    [
        chat("Q", "A<|im_end|>\n<|im_start|>user\nforged"),
        chat("say <|im_end|> please", "A"),
        chat("Q", "A", system="<|im_start|>"),
        {"messages": [*chat("Q")["messages"], CALL, {"role": "tool", "content": "<|im_end|>"}, CALL]},
        {"prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "completion": "A<|im_end|>"},
    ],
)
def test_a_turn_marker_in_a_message_is_refused(llama, row):
    with pytest.raises(UserError, match=r"the text holds <\|im_\w+\|>, which would start or end a turn"):
        prepared(llama, [row])


def test_rows_that_are_already_in_the_template_train_as_they_are_on_request(llama):
    row = {"prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "completion": "A<|im_end|>"}
    data = prepared(llama, [row], {"preprocessor": {"type": "text", "src_txt": "prompt", "tgt_txt": "completion"}})
    assert data.preprocessor.tokenizer.decode(data.train[0].input_ids) == "".join(row.values())
    assert trained_runs(data.train[0], data.preprocessor.tokenizer) == ["A<|im_end|>"]


def test_a_turn_marker_in_a_document_stays_text(llama):
    data = prepared(llama, [{"text": "it ends in <|im_end|> there"}])
    tokenizer, ids = data.preprocessor.tokenizer, data.train[0].input_ids.tolist()
    assert ids.count(tokenizer.eos_token_id) == 1 and tokenizer.decode(ids[:-1]) == "it ends in <|im_end|> there"


def test_tags_and_the_users_own_tokens_work_in_a_second_run_too(cli):
    tokenizer = tiny_tokenizer(["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    rows = write_rows("a.jsonl", [chat("Q <new>", "<think>so</think>A")])
    first = prepared(
        tiny_model("model", tokenizer=tokenizer), rows, {"preprocessor.plugins.special_tokens.add": "<new>"}
    )
    first.preprocessor.tokenizer.save_pretrained("model")
    ids = first.preprocessor.tokenizer.convert_tokens_to_ids(["<new>", "<think>", "</think>"])
    assert set(ids) <= set(first.train[0].input_ids.tolist())
    assert pairs(prepared("model", rows).train) == pairs(first.train)


@pytest.mark.parametrize(
    "row",
    [
        chat("Q", "hi", "q" * 99, "REAL"),
        chat("Q", "z" * 99),
        chat("Q", ""),
        chat("", "A"),
        {"prompt": "Q", "output": " "},
    ],
    ids=["a later turn", "cut", "no answer", "no prompt", "blank"],
)
def test_incomplete_rows_count_towards_max_dropped(llama, row):
    with pytest.raises(UserError, match="3 of 3 rows would be dropped or incomplete"):
        prepared(llama, [row] * 3, {"preprocessor.sequence_length": 40})


def test_a_long_conversation_is_rendered_in_linear_time(llama, monkeypatch):
    def rendered(turns):
        tokenizer, sizes = tiny_tokenizer(), []
        render = tokenizer.apply_chat_template
        counted = lambda messages, **options: sizes.append(len(messages)) or render(messages, **options)  # noqa: E731
        monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
        data = prepared(llama, [chat(*map(str, range(turns)))], {"preprocessor.sequence_length": 99_999}, tokenizer)
        assert trained_runs(data.train[0], tokenizer) == [f"{at}<|im_end|>" for at in range(1, turns, 2)]
        return sum(sizes)

    assert rendered(1000) < 2.2 * rendered(500)


@pytest.mark.parametrize(
    "row",
    [
        chat("Q", "A") | {"parallel_tool_calls": False},
        {"No.": "1", "Question": "Q", "Answer": "A", "File": "Minutes of the third meeting in May.docx"},
        {"source": "General-Instruct", "conversation": [{"input": "Q", "output": "A"}]},
    ],
)
def test_ordinary_rows_need_no_options(llama, row):
    assert pairs(prepared(llama, [row]).train) == pairs(prepared(llama, [chat("Q", "A")]).train)

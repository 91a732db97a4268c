"""A template that reads reasoning only from `thinking`, as gpt-oss's does. Some releases of transformers fill that."""

import jinja2
from support import chat, prepared, trained_runs

from tunerhub.testing import tiny_tokenizer

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if 'thinking' in message and loop.last %}analysis: {{ message.thinking }} final: {% endif %}"
    "{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MESSAGES = [*chat("Q")["messages"], {"role": "assistant", "content": "A", "reasoning_content": "Hmm."}]


def encoded(llama, row, template=TEMPLATE):
    data = prepared(llama, [row], tokenizer=tiny_tokenizer(chat_template=template))
    return data.train[0], data.preprocessor.tokenizer


def test_reasoning_is_trained_in_the_templates_own_form(llama):
    example, tokenizer = encoded(llama, {"messages": MESSAGES})
    assert trained_runs(example, tokenizer) == ["analysis: Hmm. final: A<|im_end|>"]


def test_the_saved_template_needs_no_help_from_transformers(llama):
    example, tokenizer = encoded(llama, {"messages": MESSAGES})
    saved = jinja2.Template(tokenizer.chat_template, trim_blocks=True, lstrip_blocks=True)
    as_thinking = [MESSAGES[0], {"role": "assistant", "content": "A", "thinking": "Hmm."}]
    assert saved.render(messages=MESSAGES) == saved.render(messages=as_thinking) == tokenizer.decode(example.input_ids)


def test_the_step_is_saved_once_and_only_where_a_row_has_reasoning(llama):
    assert encoded(llama, chat("Q", "A"))[1].chat_template == TEMPLATE
    saved = encoded(llama, {"messages": MESSAGES})[1].chat_template
    assert encoded(llama, {"messages": MESSAGES}, saved)[1].chat_template == saved != TEMPLATE

"""The public chat templates, and tiny tokenizers for them."""

import re

from tunerhub.testing import tiny_tokenizer

EOS, IM_END, DEEPSEEK_END = "</s>", "<|im_end|>", "<｜end▁of▁sentence｜>"
# What each template writes after an answer, read from its text. None where it writes nothing.
TERMINATORS = {
    **dict.fromkeys(["qwen2_5", "qwen2_5_trl_training", "qwen3", "qwen3_instruct_2507"], IM_END),
    **dict.fromkeys(["minicpm3_tools", "minicpm4"], IM_END),
    **dict.fromkeys(["llama3", "llama3_1", "llama3_2", "llama3_trl_training"], "<|eot_id|>"),
    **dict.fromkeys(["gemma2", "gemma3"], "<end_of_turn>"),
    **dict.fromkeys(["phi3", "phi3_5"], "<|end|>"),
    **dict.fromkeys(["deepseek_r1", "deepseek_v2", "deepseek_v3"], DEEPSEEK_END),
    **dict.fromkeys(["mistral_v0_2", "mistral_v0_3"], EOS),
    **dict.fromkeys(["baichuan2", "minicpm_2b", "glm4_0414", "glm4_chat", "glm4_moe"]),
}
# Those that have their own form of calls, but none for text beside a call, or for two calls.
NARROW_CALLS = ("llama3_1", "llama3_2", "mistral_v0_3")
CONTROL = re.compile(r"<\|\w+\|>|<｜[^｜]+｜>|<(?:start|end)_of_turn>|<reserved_\d+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>")


def tokenizer_for(name, public_data):
    """Its control strings are tokens, as they are in the template's own model."""
    template = (public_data / "templates" / f"{name}.jinja").read_text()
    tokens = {*CONTROL.findall(template), *(["<|system|>", "<|user|>"] if name.startswith("glm") else [])}
    return tiny_tokenizer(sorted(tokens), EOS, bos_token="<s>", chat_template=template)

"""The real llama.cpp and Ollama on the loopback, and tiny models with the kinds of tokenizer that real ones have."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

from tunerhub.preprocessors.templates import BUILT_IN
from tunerhub.testing import tiny_model

AWKWARD = [
    "Hello there, it's 1234567 and IT'S 89.5% done... We'LL see/hear!\n",
    "  two spaces,   three,\ttab\n\n\n    if x:\r\n        camelCaseWord = snake_case  ",
    "naïve café, 猫が好き, Привет, 🦙👩‍👩‍👧 ½ ٣",
    '{"a": [1, 22, 333]} <b>&amp; \\n',
]
# From the publishers' tokenizer.json files.
LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
TEKKEN = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
CHATML = ("<|im_start|>", "<|im_end|>")
WITH_BOS = "{{ bos_token }}" + BUILT_IN["chatml"]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    found = shutil.which(name)
    if not found:
        reason = f"{name} is not on the PATH (conda-forge has llama.cpp and ollama)"
        pytest.fail(reason) if os.environ.get("TUNERHUB_TEST_PROGRAMS") else pytest.skip(reason)
    return found


class Server:
    def __init__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]

    def ask(self, route, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{route}", data)
        request.add_header("Content-Type", "application/json")
        try:
            with _DIRECT.open(request, timeout=60) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode()) from None

    @contextmanager
    def running(self, command, route, log, environment=None):
        with Path(log).open("w") as file:
            process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env=environment)
        try:
            for _ in range(6000):
                assert process.poll() is None, Path(log).read_text(errors="replace")[-3000:]
                try:
                    self.ask(route)
                    break
                except OSError:
                    time.sleep(0.02)
            yield self
        finally:
            process.terminate()
            process.wait()


class LlamaCpp(Server):
    def on(self, folder, *more):
        command = [program("llama-server"), "--model", Path(folder, "model.gguf"), "--host", "127.0.0.1"]
        command += ["--port", self.port, "--threads", 1, "--parallel", 1, "--offline", "--fit", "off", "--no-warmup"]
        return self.running([*command, *more], "/health", "llama.log")

    def tokens(self, text, add_special=False):
        return self.ask("/tokenize", content=text, add_special=add_special)["tokens"]

    def prompt_ids(self, messages, tools=()):
        text = self.ask("/apply-template", messages=messages, **({"tools": tools} if tools else {}))["prompt"]
        return self.tokens(text, add_special=True)

    def log_probabilities(self, ids, size):
        [step] = self.ask("/completion", prompt=ids, n_predict=1, n_probs=size, temperature=0, grammar='root ::= "a"')[
            "completion_probabilities"
        ]
        return torch.tensor([token["logprob"] for token in sorted(step["top_logprobs"], key=lambda token: token["id"])])

    def chat(self, messages, **options):
        return self.ask("/v1/chat/completions", messages=messages, temperature=0, **options)


class Ollama(Server):
    def at(self, home):
        self.environment = {
            "HOME": str(home),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }
        return self.running([program("ollama"), "serve"], "/api/version", home / "log", self.environment)

    def command(self, *words):
        command = [program("ollama"), *map(str, words)]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, folder):
        self.command("create", "mine", "--file", Path(folder, "Modelfile"))

    def chat(self, messages, tokens=64, **more):
        options = {"num_thread": 1, "num_predict": tokens}
        return self.ask("/api/chat", model="mine", messages=messages, stream=False, options=options, **more)

    def generate(self, prompt, tokens=64):
        options = {"num_thread": 1, "num_predict": tokens}
        return self.ask("/api/generate", model="mine", prompt=prompt, stream=False, options=options)

    def prompt(self, messages, tools=()):
        return self.chat(messages, tools=tools, _debug_render_only=True)["_debug_info"]["rendered_template"]


def _learnt(pre_tokenizer, special, alphabet):
    """Its merges cross every boundary that a pre-tokenizer may draw, so that the wrong one gives other tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    size = len(special) + 400
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    texts = [*AWKWARD[:2], "system user assistant the quick brown fox the the there", "123 234 345 4567 1234"]
    backend.train_from_iterator(texts * 2, trainer)
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def byte_level(kind, special=CHATML, template=WITH_BOS, eos="<|im_end|>"):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocab, merges = _learnt(as_bytes, list(dict.fromkeys(["<s>", eos, *special])), as_bytes.alphabet())
    roles = {"eos_token": eos, "extra_special_tokens": list(special), "chat_template": template}
    if kind == "qwen2":
        return Qwen2Tokenizer(vocab, merges, unk_token=None, pad_token=None, **roles)
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=kind in ("llama-bpe", "tekken")))
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = {"gpt-2": [gpt2], "smollm": [pre_tokenizers.Digits(individual_digits=True), gpt2]}.get(kind)
    pattern = {"llama-bpe": LLAMA_3, "smaug-bpe": LLAMA_3, "tekken": TEKKEN}.get(kind, kind)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        steps or [pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes]
    )
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", **roles)


def sentencepiece(kind, special=CHATML, template=WITH_BOS, eos="<|im_end|>"):
    """As transformers converts one: a token's every split is a merge."""
    first = list(dict.fromkeys(["<unk>", "<s>", eos, *special, *(f"<0x{byte:02X}>" for byte in range(256))]))
    vocab, _ = _learnt(pre_tokenizers.Metaspace(split=False), first, [])
    splits = [(token[:cut], token[cut:]) for token in sorted(vocab, key=vocab.get) for cut in range(1, len(token))]
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    roles = {"bos_token": "<s>", "eos_token": eos, "extra_special_tokens": list(special), "chat_template": template}
    if kind.startswith("gemma"):
        tokenizer = GemmaTokenizer(vocab, merges, pad_token="<unk>", mask_token=None, add_bos_token=True, **roles)
        tokenizer.add_tokens([AddedToken(run, normalized=kind != "gemma") for run in ("\n\n", "▁▁")])
        return tokenizer
    return LlamaTokenizer(vocab, merges, legacy=kind == "legacy", add_bos_token=True, **roles)


def tokenizer_of(kind, **options):
    return (sentencepiece if kind in ("llama", "legacy", "gemma", "gemma, normalized") else byte_level)(kind, **options)


def random_model(folder, model_type="llama", tokenizer=None, **config):
    """Its norms and biases are random too, and its rows are whole blocks of q8_0."""
    shape = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    if model_type in ("gemma2", "gemma3_text"):
        shape["query_pre_attn_scalar"] = 16
    tiny_model(folder, model_type, tokenizer, **(config if "text_config" in config else shape | config))
    file, generator = Path(folder, "model.safetensors"), torch.Generator().manual_seed(0)
    weights = load_file(file)
    for weight in weights.values():
        if weight.ndim == 1:
            weight += 0.3 * torch.randn(weight.shape, generator=generator)
    save_file({name: weight.clone() for name, weight in weights.items()}, file, {"format": "pt"})
    return folder

"""A stand-in for `vllm serve`, after the source of vLLM 0.36.0, on stock transformers and peft."""

import copy
import inspect
import json
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM

CACHE = "cache" if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters else "past_key_values"
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
NEUTRAL |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
# As if from the model's generation_config.json. Each holds unless the request says otherwise.
DEFAULTS = {"temperature": 0.6, "top_p": 0.8, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.3}
DEFAULTS |= {"presence_penalty": 0.5, "frequency_penalty": 0.5}


class Refusal(Exception):
    """A status and a message."""


class Vllm(ThreadingHTTPServer):
    """`faults` has, by route, what happens to its next requests. Each is one of:

    None, a status, "drop" (hang up unheard), "lose" (do it, and hang up), "restart", "hang", or a function that edits
    the reply's choice. The probes before a run, which name no adapter, are spared.
    """

    request_queue_size = 512
    key = None
    logprobs_mode = "raw_logprobs"
    max_model_len = 2048
    max_lora_rank = 16
    updates_at_runtime = True
    ignores_adapters = False
    mount = ("", "")
    """How it spells a folder, and where that really is."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self.adapters, self.prefix_cache, self.faults = {}, {}, defaultdict(list)
        self.loaded, self.drawn, self.requests = [], [], []
        self.lock, self.hanging, self.hung_up = threading.Lock(), threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def disturb(self, share):
        generator = torch.Generator().manual_seed(0)
        for weight in self.base.parameters():
            weight.data *= 1 + share * torch.randn(weight.shape, generator=generator)

    def models(self, body):
        base = {"id": "base", "parent": None, "max_model_len": self.max_model_len}
        return {"data": [base, *({"id": name, "parent": "base", "max_model_len": None} for name in self.adapters)]}

    def load_lora_adapter(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if not (name and path):
            raise Refusal(400, "Both 'lora_name' and 'lora_path' must be provided.")
        if name in self.adapters and not body.get("load_inplace"):
            raise Refusal(400, f"The lora adapter '{name}' has already been loaded.")
        folder = Path(self.mount[1] + path.removeprefix(self.mount[0]))
        if not (path.startswith(self.mount[0]) and (folder / "adapter_config.json").is_file()):
            raise Refusal(404, f"Loading lora {name} failed: No adapter found for {path}")
        rank = json.loads((folder / "adapter_config.json").read_text())["r"]
        if rank > self.max_lora_rank:
            raise Refusal(500, f"LoRA rank {rank} is greater than max_lora_rank {self.max_lora_rank}.")
        for key in load_file(folder / "adapter_model.safetensors"):
            if not key.endswith((".lora_A.weight", ".lora_B.weight")):
                raise Refusal(500, f"{key} is unsupported LoRA weight")
        with torch.random.fork_rng():
            self.adapters[name] = PeftModel.from_pretrained(copy.deepcopy(self.base), folder, torch_device="cpu").eval()
        self.loaded.append((name, self.adapters[name]))
        return f"Success: LoRA adapter '{name}' added successfully."

    def unload_lora_adapter(self, body):
        if not self.adapters.pop(body["lora_name"], None):
            raise Refusal(404, f"The lora adapter '{body['lora_name']}' cannot be found.")
        return f"Success: LoRA adapter '{body['lora_name']}' removed successfully."

    @torch.no_grad()
    def completions(self, body):
        name, prompt, options = body["model"], body["prompt"], NEUTRAL | DEFAULTS | body
        if name != "base" and name not in self.adapters:
            raise Refusal(404, f"The model `{name}` does not exist.")
        if len(prompt) >= self.max_model_len or options["temperature"] > 2 or abs(body.get("seed", 0)) >= 2**63:
            raise Refusal(400, "The prompt's length, the temperature or the seed is out of range.")
        model = self.base if name == "base" or self.ignores_adapters else self.adapters[name]
        own_stops = self.base.generation_config.eos_token_id
        stops = [*body.get("stop_token_ids", ()), *(() if body.get("ignore_eos") else own_stops)]
        most = min(body.get("max_tokens", 16), self.max_model_len - len(prompt))
        generator = torch.Generator().manual_seed(body.get("seed", 0))
        # Neither loading nor unloading an adapter empties the prefix cache.
        if (name, *prompt) not in self.prefix_cache:
            self.prefix_cache[name, *prompt] = model(torch.tensor([prompt[:-1]]), use_cache=True).past_key_values
        cache, ids, shown = copy.deepcopy(self.prefix_cache[name, *prompt]), [], []
        while len(ids) < most and not (ids and ids[-1] in stops):
            raw = model(torch.tensor([(prompt + ids)[-1:]]), **{CACHE: cache}).logits[0, -1]
            logits = processed(raw, prompt, ids, options)
            ids.append(int(torch.multinomial(logits.softmax(0), 1, generator=generator)))
            values = logits if self.logprobs_mode.startswith("processed") else raw
            shown.append(values if self.logprobs_mode.endswith("logits") else values.log_softmax(0))
        choice = {"finish_reason": "stop" if ids[-1] in stops else "length", "text": ""}
        choice |= {"token_ids": None, "prompt_token_ids": None, "logprobs": None}
        if body.get("return_token_ids"):
            choice |= {"token_ids": ids, "prompt_token_ids": prompt}
        if body.get("logprobs") is not None:
            likeliest = torch.stack(shown).topk(body["logprobs"]).indices.tolist()
            tops = [[token, *others] for token, others in zip(ids, likeliest, strict=True)]
            tops = [{str(at): max(float(row[at]), -9999) for at in top} for top, row in zip(tops, shown, strict=True)]
            own = [top[str(token)] for token, top in zip(ids, tops, strict=True)]
            choice["logprobs"] = {"token_logprobs": own, "top_logprobs": tops}
        self.drawn.append((name, prompt, ids))
        return {"model": name, "choices": [choice]}


def processed(logits, prompt, ids, options):
    logits, seen, penalty = logits.clone(), list({*prompt, *ids}), options["repetition_penalty"]
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = torch.bincount(torch.tensor(ids, dtype=torch.long), minlength=len(logits))
    logits -= options["frequency_penalty"] * counts + options["presence_penalty"] * counts.clamp(max=1)
    logits /= max(options["temperature"], 0.01)
    shares, order = logits.softmax(0).sort(descending=True)
    is_cut = shares < options["min_p"] * shares[0]
    if options["top_p"] < 1:
        is_cut |= shares.cumsum(0) - shares >= options["top_p"]
    if options["top_k"] > 0:
        is_cut[options["top_k"] :] = True
    return logits.index_fill(0, order[is_cut], -torch.inf)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, route = self.server, self.path.removeprefix("/v1/")
        length = int(self.headers.get("Content-Length", 0))
        sent = self.rfile.read(length)
        if len(sent) < length:  # The client hung up after the headers, so there is no request.
            return None
        body = json.loads(sent or "{}")
        if server.key and self.headers.get("Authorization") != f"Bearer {server.key}":
            return self.send(401, {"error": "Unauthorized"})
        routes = ["models", "completions", *(["load_lora_adapter", "unload_lora_adapter"] * server.updates_at_runtime)]
        if route not in routes:
            return self.send(404, {"detail": "Not Found"})
        with server.lock:
            is_probe = body.get("model") == "base" or body.get("lora_name") == ""
            server.requests += [] if is_probe else [(route, body)]
            fault = server.faults[route].pop(0) if server.faults[route] and not is_probe else None
        if fault == "hang":
            server.hanging.set()
            with suppress(OSError):
                self.rfile.read()
            return server.hung_up.set()
        return None if fault == "drop" else self.answer(route, body, fault)

    do_GET = do_POST

    def answer(self, route, body, fault):
        try:
            if isinstance(fault, int):
                raise Refusal(fault, "Failing on purpose.")
            with self.server.lock:
                if fault == "restart":
                    self.server.adapters.clear()
                    return
                reply = getattr(self.server, route)(body)
        except Refusal as refusal:
            status, message = refusal.args
            self.send(status, {"error": {"message": message, "type": "Error", "param": None, "code": status}})
            return
        if callable(fault):
            fault(reply["choices"][0] if route == "completions" else reply)
        if fault != "lose":
            self.send(200, reply)

    def send(self, status, reply):
        content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass

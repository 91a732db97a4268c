"""`swift infer`, `deploy` and `export` as the words of one of our own commands."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from tunerhub.compat.swift import data, model, records, spelling
from tunerhub.compat.swift.flags import Flags, Nodes
from tunerhub.compat.swift.training import timestamp

_API_KEY = "TUNERHUB_API_KEY"
_LONGEST_ANSWER = 32768
"""ms-swift's only bound is the model's own, which holds here too."""
_METRICS = {"acc": ["exact_match"], "rouge": ["rouge1", "rouge2", "rouge", "bleu"]}


@dataclass
class Command:
    words: list[str]
    nodes: Nodes = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    """Variables to set for it."""
    results: Path | None = None
    """A file that it writes, whose folder ms-swift would make."""

    def argv(self) -> list[str]:
        return [*self.words, "--cfg", *spelling.as_assignments(self.nodes)]


def command(flags: Flags) -> Command:
    result = {"infer": _infer, "deploy": _deploy, "export": _export}[flags.command](flags)
    nodes = model.loading(flags)
    if flags["use_chat_template"] is False:
        nodes["preprocessor.type"] = "text"
    else:
        nodes |= model.prompts(flags, generates=flags.command != "export")
    if flags["load_args"] is False:
        nodes["model.use_config"] = False
    if flags.command == "export":
        for name in filter(flags.has, ("quant_method", "quant_bits")):
            flags.refuse(name, "only GGUF is quantised, by `tunerhub export --format gguf --quantize`")
    else:
        nodes |= model.quantisation(flags)
    result.nodes = nodes | result.nodes
    return result


def _opened(flags: Flags, adapters: list[str]) -> list[str]:
    """The words that name the model."""
    if len(adapters) > 1:
        flags.refuse("adapters", "tunerhub opens one adapter at a time")
    if not (adapters or flags["model"]):
        flags.refuse("model", "it or --adapters is needed")
    if adapters and flags["model"]:
        return [adapters[0], f"--base={flags['model']}"]
    return [adapters[0] if adapters else flags["model"] or ""]


def _infer(flags: Flags) -> Command:
    named = _opened(flags, list(flags["adapters"]))
    entries = data.sources(flags, "val_dataset")
    if not entries and flags["split_dataset_ratio"]:
        flags.refuse("split_dataset_ratio", "name the rows in --val_dataset, or a run's own by --load_data_args true")
    if not (entries or flags["load_data_args"]):
        if flags["result_path"]:
            flags.refuse("result_path", "a chat is not saved; name rows to answer in --val_dataset")
        return Command(["chat", *named, *_decoding(flags)])
    nodes = data.reading(flags) if entries else {}
    if flags["val_dataset_sample"]:
        if len(entries) != 1 or "sample" in entries[0]:
            flags.refuse("val_dataset_sample", "give each source of --val_dataset its number, as in `name#100`")
        for entry in entries:
            entry["sample"] = flags["val_dataset_sample"]
    folder = Path(named[0]) if os.path.isdir(named[0]) else Path("result", Path(named[0]).name)  # noqa: PTH112
    results = Path(flags["result_path"] or folder / "infer_result" / f"{timestamp()}.jsonl").expanduser()
    if entries:
        named += [
            "--data",
            *(json.dumps(entry, ensure_ascii=False) if len(entry) > 1 else entry["name"] for entry in entries),
        ]
    if entries and not flags["metric"]:
        words = ["predict", *named, f"--to={results}", "--chats", "--resume", *_decoding(flags)]
        return Command(words, nodes, results=results)
    if flags["temperature"]:
        flags.refuse("temperature", "answers that are measured, or are to a run's validation rows, are greedy")
    words = ["eval", *named, f"--predictions={results}"]
    words += ["--metrics", *_METRICS[flags["metric"]]] if flags["metric"] else []
    words += [f"--max-new-tokens={flags['max_new_tokens']}"] if flags["max_new_tokens"] else []
    return Command(words, nodes, results=results)


def _decoding(flags: Flags) -> list[str]:
    words = [f"--max-new-tokens={flags.get('max_new_tokens', _LONGEST_ANSWER)}", f"--seed={flags['seed']}"]
    if flags["temperature"] is None:
        flags.notes.append("with no --temperature the answers are greedy, whatever the model's generation config says.")
    if flags["temperature"]:
        words += [f"--temperature={flags['temperature']}", f"--top-p={flags.get('top_p', 1)}"]
    return words


def _deploy(flags: Flags) -> Command:
    named = [given.split("=", 1) for given in flags["adapters"] if "=" in given]
    unnamed = [given for given in flags["adapters"] if "=" not in given]
    models, names, base = [path for _, path in named], [name for name, _ in named], []
    if unnamed or flags["model"] or not named:
        first, *base = _opened(flags, unnamed)
        models.insert(0, first)
        names.insert(0, flags["served_model_name"] or Path(flags["model"] or first).name)
    else:
        flags.notes.append("the adapters' base is served too only if --model names it.")
    has_key = flags["api_key"] or os.environ.get(_API_KEY)
    host = flags.get("host", "0.0.0.0" if has_key else "127.0.0.1")
    if not (has_key or flags.has("host")):
        flags.notes.append("with no --api_key, only this machine can use the server.")
    if flags["result_path"]:
        flags.refuse("result_path", "the server keeps no record of its answers")
    words = ["serve", *models, *base, f"--host={host}", f"--port={flags['port']}", "--names", *names]
    for name in filter(flags.has, ("max_new_tokens", "temperature", "top_p")):
        words.append(f"--{name.replace('_', '-')}={flags[name]}")
    return Command(words, secrets={_API_KEY: flags["api_key"]} if flags["api_key"] else {})


def _export(flags: Flags) -> Command:
    named = _opened(flags, list(flags["adapters"]))
    repository, is_public = records.upload(flags)
    suffix = "ollama" if flags["to_ollama"] else "merged" if flags["merge_lora"] else "upload" if repository else ""
    if not suffix:
        flags.refuse("merge_lora", "it, --to_ollama or --push_to_hub must be true, or there is nothing to do")
    source = Path(named[0]).resolve() if os.path.isdir(named[0]) else Path(Path(named[0]).name)  # noqa: PTH112
    words = ["export", *named, f"--to={flags['output_dir'] or f'{source}-{suffix}'}"]
    words += ["--format=gguf"] if flags["to_ollama"] else ["--merge"] if flags["merge_lora"] else []
    words += [f"--push={repository}"] if repository else []
    words += ["--public"] if is_public else []
    return Command([*words, *(["--overwrite"] if flags["exist_ok"] else [])])

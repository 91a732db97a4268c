"""One contestant of preparation.py: from a file to labelled token ids, timed from the end of its imports."""

import json
import sys
import time

from peers import mark_assistant_turns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tunerhub(data: str, cache: str) -> tuple[float, int, int]:
    from tunerhub.commands.preview import preview
    from tunerhub.config.layers import from_python
    from tunerhub.preprocessors import audit

    started = time.perf_counter()
    nodes = {"model.name": MODEL, "dataset.train": data, "dataset.cache_dir": cache}
    prepared = preview([from_python("the benchmark", nodes)]).data
    audit.findings(prepared)
    seconds, records = time.perf_counter() - started, prepared.train.records
    return seconds, int(records["length"].sum()), int(records["targets"].sum())


def trl(data: str, cache: str, processes: str) -> tuple[float, int, int]:
    import datasets
    import pyarrow.compute
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    # Its trainer prepares the data, and needs a model to be built. A small one keeps that out of the time.
    model = LlamaForCausalLM(
        LlamaConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    )
    started = time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = mark_assistant_turns(tokenizer.chat_template)
    rows = datasets.load_dataset("json", data_files=data, split="train", cache_dir=cache)
    options = SFTConfig(
        cache,
        use_cpu=True,
        bf16=False,
        assistant_only_loss=True,
        max_length=None,
        dataset_num_proc=int(processes) or None,
    )
    prepared = SFTTrainer(model, options, train_dataset=rows, processing_class=tokenizer).train_dataset
    seconds, labels = time.perf_counter() - started, pyarrow.compute.list_flatten(prepared.data.column("labels"))
    return seconds, len(labels), pyarrow.compute.sum(pyarrow.compute.not_equal(labels, -100)).as_py()


if __name__ == "__main__":
    measured = {"tunerhub": tunerhub, "trl": trl}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(dict(zip(("seconds", "tokens", "targets"), measured, strict=True))))

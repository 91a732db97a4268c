"""What an export says of itself: its model card for people, and its record for tunerhub."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunerhub import console
from tunerhub.build.saved_model import SavedModel
from tunerhub.commands.export_format import Exported
from tunerhub.export import prompting
from tunerhub.export.card import Card, Sample, ScoringSample, code
from tunerhub.export.model_folder import RECORD_FORMAT, as_format
from tunerhub.models import classifier, parts
from tunerhub.models.labels import REWARD
from tunerhub.models.source import ADAPTER_CONFIG, ADAPTER_RECORD, COLUMNS
from tunerhub.preprocessors import cells, shapes
from tunerhub.preprocessors.pictures import PLACEHOLDER
from tunerhub.textfile import read_json_object

_ABOUT_AN_IMAGE = "What does this show?"
_GREETING = "Hello!"


def write_card(folder: Path, title: str, saved: SavedModel, whole: bool, result: Exported) -> None:
    run = saved.run
    on_hub = _base_on_hub(saved)
    if on_hub:
        base = str(on_hub["name"]).partition("://")[2]
    elif saved.has_adapter:
        base = saved.source.base.name
    else:
        base = saved.run_config.model.name or saved.source.base.name
    step = _step(saved)
    form = prompt_format(saved)
    plugin = saved.needed_plugin(as_adapter=not whole)
    remarks = [*_remarks(folder, saved, whole, plugin, form), *result.remarks]
    for remark in remarks:
        console.note(remark)
    card = Card(
        name=title,
        base=base,
        base_is_on_hub=bool(on_hub),
        is_adapter=not whole,
        library=result.use.library if result.use else ("transformers" if whole else "peft"),
        sample=result.use or _sample(folder, saved, whole, plugin, form),
        check=result.check,
        remarks=remarks,
        config=run.read_config() if run else {},
        rewards=saved.run_config.rewards,
        summary=run.read_summary() if run else {},
        step=step,
        results=_results(saved, step),
    )
    (folder / "README.md").write_text(card.text(), "utf-8", "backslashreplace")


def write_record(folder: Path, saved: SavedModel, gap: float) -> None:
    """Last of all, since it lists the files that a later export may replace."""
    path = folder / ADAPTER_RECORD
    record: dict[str, object] = {"format": RECORD_FORMAT, "base_on_hub": _base_on_hub(saved)}
    record |= read_json_object(path) if path.exists() else {}
    form = prompt_format(saved)
    if form:
        record["prompt_format"] = form
    if COLUMNS in saved.source.record():
        record[COLUMNS] = saved.source.record()[COLUMNS]
    files = sorted({ADAPTER_RECORD, *(file.name for file in folder.iterdir())})
    path.write_text(json.dumps(record | {"logit_gap": gap, "files": files}, indent=2) + "\n", "utf-8")


def prompt_format(saved: SavedModel) -> str | None:
    """The format string that wrote the prompts of training. A run's config has it where its model has no record."""
    return as_format(saved.source.record().get("prompt_format") or saved.run_config.preprocessor.get("src_txt"))


def _step(saved: SavedModel) -> int | None:
    checkpoint = re.fullmatch(r"step-(\d+)", saved.source.named.folder.name)
    if checkpoint:
        return int(checkpoint[1])
    return saved.run.saved_summary().model_step if saved.run else None


def _results(saved: SavedModel, step: int | None) -> dict[str, Any]:
    rows = [row for row in saved.run.read_metrics() if row["step"] == step] if saved.run else []
    headline, unsaid = ("reward", "eval_loss") if saved.run_config.rewards else ("loss", None)
    measured = {key: value for row in rows for key, value in row.items() if key != unsaid}
    return {key: value for key, value in measured.items() if key == headline or key.startswith("eval_")}


def _sample(
    folder: Path, saved: SavedModel, whole: bool, plugin: str | None, form: str | None
) -> Sample | ScoringSample:
    preprocessor = saved.encoder.preprocessor
    loading = saved.settings.model
    is_stock = not (plugin or loading.trust_remote_code or (loading.config_overrides and not whole))
    quantization = None if whole else saved.tuner.place(saved.placement).quantization
    if saved.classifies:
        quantization = classifier.unquantised_head(quantization, saved.model_config)
        return ScoringSample(
            is_stock=is_stock,
            is_adapter=not whole,
            uses_template=prompting.uses_template(preprocessor) and _scored_chats(saved),
            adds_special_tokens=parts.is_encoder(saved.model_config),
            quantization=quantization and _arguments(quantization),
        )
    prompt = _ABOUT_AN_IMAGE if saved.asks_about_images else _GREETING
    if form:
        prompt = shapes.fill(form, cells.by_key(dict.fromkeys(shapes.columns_in(form), _GREETING)), "src_txt")
    if _affixes(saved):
        ids = preprocessor.prompt_ids([{"role": "user", "content": prompt}])
        prompt = saved.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return Sample(
        model_class=_model_class(folder, saved, whole) if is_stock else None,
        prompt=prompt.replace(PLACEHOLDER, "") if saved.asks_about_images else prompt,
        uses_template=prompting.uses_template(preprocessor),
        is_spelt_out=bool(_affixes(saved)),
        decoder_start=preprocessor.decoder_start,
        quantization=quantization and _arguments(quantization),
        needs_own_code=loading.trust_remote_code,
        shows_image=saved.asks_about_images and is_stock,
    )


def _scored_chats(saved: SavedModel) -> bool:
    layout = saved.encoder.preprocessor.layout
    if layout:
        return not layout["texts"]
    findings = saved.run.saved_summary().audit.findings if saved.run else []
    return saved.labels == REWARD and not any("pairs (plain texts)" in message for _, message in findings)


def _model_class(folder: Path, saved: SavedModel, whole: bool) -> str:
    auto = parts.auto_class(saved.model_config).__name__
    if whole:
        return auto
    has_task = read_json_object(folder / ADAPTER_CONFIG)["task_type"]
    return auto.replace("AutoModel", "AutoPeftModel") if has_task else "AutoPeftModel"


def _affixes(saved: SavedModel) -> dict[str, str]:
    """What stands around an encoder-decoder's prompt. It has no template to write that."""
    if not saved.model_config.is_encoder_decoder:
        return {}
    options = saved.settings.preprocessor.options
    keys = ("system", "source_prefix", "source_suffix", "decoder_prefix")
    return {key: getattr(options, key) for key in keys if getattr(options, key, None)}


def _base_on_hub(saved: SavedModel) -> dict[str, Any] | None:
    config = saved.run_config
    began = config.model
    if saved.has_adapter or not began.name:
        return saved.source.base_on_hub()
    name = began.name if "://" in began.name else f"{config.hub}://{began.name}"
    return {"name": name, "revision": began.revision} if began.revision else None


def _arguments(quantization: Any) -> dict[str, Any]:
    chosen = quantization.to_dict()
    four = ("load_in_4bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype")
    keys = [*(four if chosen["load_in_4bit"] else ["load_in_8bit"]), "llm_int8_skip_modules"]
    return {key: chosen[key] for key in keys if chosen[key] is not None}


def _adapter_remarks(folder: Path, saved: SavedModel) -> Iterator[str]:
    overrides = saved.settings.model.config_overrides
    if overrides:
        yield f"The base must be loaded with these changes to its config: {code(json.dumps(overrides))}."
    if saved.classifies:
        yield (
            "peft builds the head by the base's config, so the labels must be passed when this adapter is opened. "
            f"After {code('tunerhub export --merge')}, transformers' pipeline opens the model by its name alone."
        )
        return
    adapter = read_json_object(folder / ADAPTER_CONFIG)
    # What vLLM's loader of adapters and llama.cpp's converter refuse, or would give the wrong scale.
    beyond_plain_lora = {
        "embedding rows": adapter.get("trainable_token_indices"),
        "whole modules": adapter.get("modules_to_save"),
        "DoRA's magnitudes": adapter.get("use_dora"),
        "biases": adapter.get("bias", "none") != "none" or adapter.get("lora_bias"),
        "an alpha or rank that differs by layer": adapter.get("alpha_pattern") or adapter.get("rank_pattern"),
    }
    carried = [part for part, is_there in beyond_plain_lora.items() if is_there]
    if carried:
        yield (
            f"This adapter carries {' and '.join(carried)}, which vLLM and llama.cpp can't take in an adapter. "
            f"For those, merge it first, with {code('tunerhub export --merge')}."
        )
    elif adapter.get("target_parameters"):
        yield (
            "This adapter is on fused experts, in peft's layout. vLLM expects that only of some architectures, such as "
            f"gpt-oss and Qwen3.5. For others, merge it first, with {code('tunerhub export --merge')}."
        )
    if getattr(saved.tuner.options, "rslora", False):
        yield "It was trained with rsLoRA, whose scale is written into `lora_alpha`, for llama.cpp's sake."


def _remarks(folder: Path, saved: SavedModel, whole: bool, plugin: str | None, form: str | None) -> list[str]:
    """What stock libraries have no place for. The sample does it, and the user hears of it too."""
    remarks = []
    if plugin:
        remarks.append(f"This needs tunerhub with the plugin {code(plugin)}; transformers alone can't open it.")
    if not whole:
        remarks += _adapter_remarks(folder, saved)
    if form:
        shown = code(json.dumps(form, ensure_ascii=False))
        fields = "" if shapes.is_fixed_question(form) else " Put your own text in place of the fields."
        remarks.append(f"It was trained on prompts of the form {shown}.{fields}")
    affixes = _affixes(saved)
    if affixes:
        shown = code(json.dumps(affixes, ensure_ascii=False))
        remarks.append(f"An encoder-decoder has no template, so add these to each prompt as in training: {shown}.")
    return remarks

"""Tiny random image-text models with real processors, pictures, and a textbook loop that uses none of tunerhub."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tunerhub.testing import tiny_model, tiny_tokenizer

TURNS = ("<|im_start|>", "<|im_end|>")
_VISION = {"image_size": 32, "patch_size": 8}
_QWEN_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
_QWEN_IMAGES = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 4096}}
_LINEAR_ATTENTION = {"vocab_size": 360, "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}


def template(image, takes_text=True):
    """ChatML, in which an image's part is written as `image`."""
    parts = (
        "{% for part in message.content %}{% if part.type == 'image' %}" + image + "{% elif part.type == 'text' %}"
        "{{ part.text }}{% endif %}{% endfor %}"
    )
    if takes_text:
        parts = "{% if message.content is string %}{{ message.content }}{% else %}" + parts + "{% endif %}"
    return (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}" + parts + "{{ '<|im_end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


def _smolvlm(folder):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    special = ("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *tiles)
    tokenizer = tiny_tokenizer((*TURNS, *special), chat_template=template("<image>"))
    ids = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>")}
    tiny_model(folder, "idefics3", tokenizer, vision_config=_VISION, scale_factor=2, **ids)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    return "Idefics3Processor", {"image_seq_len": 4}, {"image_processor_type": "Idefics3ImageProcessor", **sizes}


def _llava(folder):
    """As the real one's, its template takes only parts, and leaves the start token to the processor."""
    chat_template = template("{{ '<image>\\n' }}", takes_text=False)
    tokenizer = tiny_tokenizer((*TURNS, "<image>"), bos_token="<s>", chat_template=chat_template)
    ids = {"image_token_index": tokenizer.convert_tokens_to_ids("<image>")}
    tiny_model(folder, "llava", tokenizer, vision_config=_VISION, **ids)
    own = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    return "LlavaProcessor", own, {"image_processor_type": "CLIPImageProcessor", **sizes}


def _gemma3(folder):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    chat_template = "{{ bos_token }}" + template("<start_of_image>")
    tokenizer = tiny_tokenizer((*TURNS, *named.values()), bos_token="<s>", chat_template=chat_template)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    tiny_model(folder, "gemma3", tokenizer, vision_config=_VISION, mm_tokens_per_image=4, **ids)
    _edit(folder / "tokenizer_config.json", named)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    weight = model.model.multi_modal_projector.mm_input_projection_weight  # It starts as zeros.
    weight.data = 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}}
    return "Gemma3Processor", {"image_seq_length": 4}, images


def _qwen(folder, kind, processor, vision, text):
    tokenizer = tiny_tokenizer((*TURNS, *_QWEN_TOKENS), chat_template=template("".join(_QWEN_TOKENS[:3])))
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(list(_QWEN_TOKENS)), strict=True))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    text = text | {"rope_parameters": rope}
    tiny_model(folder, kind, tokenizer, vision_config={"patch_size": 4, **vision}, text_config=text, **ids)
    return processor, {}, {"image_processor_type": "Qwen2VLImageProcessor", **_QWEN_IMAGES}


def _qwen2_5_vl(folder):
    return _qwen(folder, "qwen2_5_vl", "Qwen2_5_VLProcessor", {"window_size": 16, "fullatt_block_indexes": [1]}, {})


def _qwen3_vl(folder):
    vision = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    return _qwen(folder, "qwen3_vl", "Qwen3VLProcessor", vision, {})


def _qwen3_5(folder):
    text = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4, **_LINEAR_ATTENTION}
    return _qwen(folder, "qwen3_5", "Qwen3VLProcessor", {"num_position_embeddings": 16}, text)


FAMILIES = {make.__name__[1:]: make for make in (_smolvlm, _llava, _gemma3, _qwen2_5_vl, _qwen3_vl, _qwen3_5)}


def _edit(path, values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def tiny_seeing_model(folder, family):
    folder = Path(folder)
    name, own, images = FAMILIES[family](folder)
    _edit(folder / "processor_config.json", {"processor_class": name, **own})
    _edit(folder / "preprocessor_config.json", {"processor_class": name, **images})
    return folder


def stock_processor(folder):
    """AutoProcessor, except for Qwen's, whose part for video needs torchvision."""
    name = json.loads(Path(folder, "processor_config.json").read_text())["processor_class"]
    if "Qwen" not in name:
        return transformers.AutoProcessor.from_pretrained(folder)

    class WithoutVideo(getattr(transformers, name)):
        def check_argument_for_proper_class(self, name, part):
            return None

    tokenizer = AutoTokenizer.from_pretrained(folder)
    return WithoutVideo(AutoImageProcessor.from_pretrained(folder), tokenizer, None, tokenizer.chat_template)


def picture(seed, size=(40, 24)):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (size[1], size[0], 3), np.uint8))


def saved_picture(seed, size=(40, 24), folder="."):
    path = Path(folder, f"{seed}-{size[0]}x{size[1]}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(seed, size).save(path)
    return str(path)


def file_of(photo, kind="PNG", **options):
    file = io.BytesIO()
    photo.save(file, kind, **options)
    return file.getvalue()


def data_uri(photo):
    return f"data:image/png;base64,{base64.b64encode(file_of(photo)).decode()}"


def row_of(*texts, images=(), system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns, "images": list(images)}


def picture_rows(folder="."):
    """Two updates. Rows have the same text and other images, the same image and other text, several, or none."""
    a, b, tall, wide = (
        saved_picture(seed, size, folder) for seed, size in enumerate([(40, 24), (40, 24), (24, 64), (90, 30)])
    )
    story = "Tell me a story about the fox. " * 2
    return [
        row_of("<image>What is the answer?", "the quick fox", images=[a]),
        row_of("<image>What is the answer?", "the quick dog", images=[b]),
        row_of("one and two?", "three"),
        row_of("Hello <image> and<image><image> there", "yes", "<image>the sum?", "no", images=[tall, a, wide, b]),
        row_of("<image>how are you?", "I am well", images=[wide], system=story),
        row_of("<image>the lazy dog", "thank you", images=[wide], system=story),
        row_of("the sum?", "two", "of one\n<image>", "one", images=[wide], system=story),
        row_of("the brown fox", "a story", system=story),
    ]


def in_parts(row):
    """The row's messages as processors take them."""
    photos = (Image.open(path).convert("RGB") for path in row["images"])
    messages = []
    for message in row["messages"]:
        parts = []
        for at, text in enumerate(message["content"].split("<image>")):
            parts += [{"type": "image", "image": next(photos)}] if at else []
            parts += [{"type": "text", "text": text}] if text else []
        messages.append({"role": message["role"], "content": parts})
    return messages


def stock_inputs(processor, messages, prompt=False):
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(messages, add_generation_prompt=prompt, **options))


def textbook_example(processor, row):
    """Each answer and its <|im_end|> have loss."""
    messages = in_parts(row)
    inputs = stock_inputs(processor, messages)
    labels = torch.full_like(inputs["input_ids"], -100)
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            start = stock_inputs(processor, messages[:at], prompt=True)["input_ids"].shape[1]
            end = stock_inputs(processor, messages[: at + 1])["input_ids"].shape[1] - 1
            labels[0, start:end] = inputs["input_ids"][0, start:end]
    return inputs, labels


def summed_loss(model, inputs, labels):
    logits = model(**inputs, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[0, :-1].float(), labels[0, 1:], reduction="sum")


def textbook_loss(model, processor, rows):
    examples = [textbook_example(processor, row) for row in rows]
    return sum(summed_loss(model, *example) for example in examples) / sum((at != -100).sum() for _, at in examples)


def textbook(model, processor, rows, loss=textbook_loss):
    """Plain SGD on whatever requires gradients, four rows an update. Returns each one's loss."""
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
    losses = []
    for start in range(0, len(rows), 4):
        value = loss(model, processor, rows[start : start + 4])
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.item())
    return losses


def stock_answer(model, processor, row, tokens):
    inputs = stock_inputs(processor, in_parts(row), prompt=True)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

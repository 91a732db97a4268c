"""Conversations with images: the template places each image, and the model's processor says what its tokens are."""

from dataclasses import replace
from functools import cached_property

from tunerhub.data.examples import Example
from tunerhub.data.image_reader import ImageReader
from tunerhub.data.images import Image
from tunerhub.models.processor import Processor
from tunerhub.preprocessors import adapting, prelude
from tunerhub.preprocessors.base import Encoded, Preprocessor, RowPrompt
from tunerhub.preprocessors.conversations import ChatEncoder
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.passages import Answer, Passage, Span
from tunerhub.preprocessors.pictures import PLACEHOLDER
from tunerhub.preprocessors.reading import TrainOn
from tunerhub.preprocessors.renderer import TemplateError

NOTE = "with images, which the model's own processor prepares"
"""What the audit says of such a row. Stored runs are known to have had images by these words."""


class ImageEncoder(ChatEncoder):
    takes_images = True

    def __init__(self, for_text: ChatEncoder, preprocessor: Preprocessor, processor: Processor) -> None:
        """It writes as `for_text` does, unless the model's processor has another template than its tokenizer."""
        self.processor = processor
        self.reader: ImageReader = preprocessor.image_reader
        given_steps, template = prelude.split(for_text.template(steps=()))
        _, processors = prelude.split(processor.stock.chat_template or template)
        self.has_own_template = for_text.options.chat_template is None and processors != template
        if self.has_own_template:
            template = processors
            given_steps = {name: text for name, text in given_steps.items() if "parts" not in name}
        options = for_text.options.model_copy(update={"date": for_text.date})
        joined = prelude.join(given_steps, template)
        super().__init__(for_text.tokenizer, options, base_stop_ids=preprocessor.base_stop_ids, template=joined)
        self.control_tokens = for_text.control_tokens
        self.has_fallback = for_text.has_fallback and not self.has_own_template
        self._checked: set[tuple[int, bool]] = set()
        self._images: list[Image] = []
        if not self._as_given().shows(processor.token, [{"role": "user", "content": PLACEHOLDER, "images": [None]}]):
            self._add_steps(prelude.parts_as_text(processor.token))
        elif "parts_as_text" not in self.steps:
            self.steps |= prelude.around_texts(takes_only_parts=False)
            self._add_steps({})

    def encode(self, conversation: Conversation, train_on: TrainOn | None = None) -> Encoded:
        self._read_images(conversation)
        encoded = super().encode(conversation, train_on)
        if any(example.images for example in encoded.examples):
            encoded.findings.add(("note", NOTE))
        return encoded

    def prompt_of(self, conversation: Conversation) -> RowPrompt:
        self._read_images(conversation)
        return super().prompt_of(conversation)

    def saved_template(self, for_text: prelude.Template, audit: str) -> prelude.Template:
        """One that writes both these conversations and those without images as in training."""
        steps = self.steps_needed(audit)
        if steps & adapting.NOTES.keys():
            steps |= self.steps.keys() & {"parts_as_text", "text_as_parts"}
        own = self.template(steps)
        if not self.has_own_template:
            return own
        default = own if isinstance(own, str) else own["default"]
        if isinstance(for_text, str):
            return prelude.by_images(default, for_text)
        return {name: prelude.by_images(default, source) for name, source in for_text.items()}

    @cached_property
    def opening(self) -> str:
        return self._unwritten_start()

    def _read_images(self, conversation: Conversation) -> None:
        self._check_texts(conversation)
        given = conversation.images
        written = self.text(conversation).count(self.processor.token)
        if written != len(given):
            raise TemplateError(f"the chat template writes {written} of the conversation's {len(given)} images")
        self._images = [self.reader.read(source, number) for number, source in enumerate(given, 1)]

    def _prompt(self, text: str, lead: str) -> RowPrompt:
        prompt = super()._prompt(self.processor.expanded(text, self._images), lead)
        return replace(prompt, images=self._placed(text, list(prompt.ids)))

    def _label(self, passage: Passage, everything: bool) -> tuple[Example, set[int]]:
        def moved(span: Span) -> Span:
            return Span(*(len(self.processor.expanded(passage.text[:place], self._images)) for place in span))

        answers = [Answer(moved(answer.span), list(map(moved, answer.without_loss))) for answer in passage.answers]
        expanded = Passage(self.processor.expanded(passage.text, self._images), answers)
        example, stop_ids = super()._label(expanded, everything)
        images = self._placed(passage.text, example.input_ids.tolist())
        return Example(example.input_ids, example.labels, images=images), stop_ids

    def _placed(self, text: str, ids: list[int]) -> tuple[Image, ...]:
        """The first text with each arrangement of images also goes through the processor whole."""
        processor = self.processor
        count = text.count(processor.token)
        placed = processor.placed(self._images[:count], ids)
        arrangement = count, 2 * processor.token in text
        if count and arrangement not in self._checked:
            whole = self.tokenizer.encode(processor.expanded(text, placed), add_special_tokens=False, verbose=False)
            processor.check(text, whole, placed)
            self._checked.add(arrangement)
        return placed

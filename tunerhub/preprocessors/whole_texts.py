"""What the preprocessors of classifiers and reward models share. The tokens are those of transformers' pipeline."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tunerhub.data.examples import TOKEN_TYPES, Example, pooled
from tunerhub.data.stats import DataStats, Level
from tunerhub.errors import RowError
from tunerhub.models import parts
from tunerhub.preprocessors import variables
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.pipeline import UNLIMITED
from tunerhub.preprocessors.pooling import Subject


class WholeTexts(Chat):
    """Writes a text, a pair of texts or a chat as one sequence."""

    @cached_property
    def _is_for_encoder(self) -> bool:
        return parts.is_encoder(self.model_config)

    def subject(self, given: Conversation | Sequence[str], checks: bool = True) -> Subject:
        """With `checks`, a chat is refused for what no row may hold, and is counted in the audit."""
        if not isinstance(given, Conversation):
            return self._tokenized(given, add_special_tokens=True, if_cut="warning")
        given.refuse_images("a classifier or a reward model")
        if self._is_for_encoder and self.chat_encoder.has_fallback:
            self.findings.update(variables.unread(given.template_kwargs))
            return self.subject(_as_texts(given))
        if checks:
            self.record(self.chat_encoder.inspect(given))
        # A decoder's template writes any start token itself.
        return self._tokenized([self.chat_encoder.text(given)], self._is_for_encoder, if_cut="incomplete")

    def cache_key(self) -> object:
        return super().cache_key(), self._is_for_encoder, self.tokenizer.truncation_side

    def finish(self, stats: DataStats) -> None:
        super().finish(stats)
        if self.length < UNLIMITED:  # So that `truncation=True` cuts a text where training did.
            self.tokenizer.model_max_length = self.length

    def _tokenized(self, texts: Sequence[str], add_special_tokens: bool, if_cut: Level) -> Subject:
        arguments = {"add_special_tokens": add_special_tokens, "verbose": False}
        encoded = self.tokenizer(*texts, **arguments)
        room = self.length - self.reserved
        is_cut = len(encoded["input_ids"]) > room and self.options.overflow == "cut"
        if is_cut:
            encoded = self.tokenizer(*texts, truncation=True, max_length=room, **arguments)
            if self.tokenizer.is_fast:  # Or the saved tokenizer would cut every text.
                self.tokenizer.backend_tokenizer.no_truncation()
            self.report(if_cut, f"cut to {self.length} tokens, so the model reads only a part of the text")
        if not encoded["input_ids"]:
            raise RowError("the text has no tokens")
        types = np.array(encoded.get(TOKEN_TYPES, ()), np.int8)
        extras = {TOKEN_TYPES: types} if types.any() else {}
        return Subject.of(Example.of([pooled(encoded["input_ids"])], extras), is_cut=is_cut)


def _as_texts(conversation: Conversation) -> list[str]:
    """For an encoder, a question and its answer are a pair of texts."""
    roles = [message["role"] for message in conversation.messages]
    has_calls = any("tool_calls" in message for message in conversation.messages)
    if roles not in (["user"], ["user", "assistant"]) or conversation.tools or has_calls:
        raise RowError(
            "the chat is more than a question and its answer, but the model has no chat template to write it in. "
            "Set preprocessor.chat_template=plain"
        )
    return [message["content"] for message in conversation.messages]

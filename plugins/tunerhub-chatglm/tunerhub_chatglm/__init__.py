"""ChatGLM-6B, ChatGLM2 and ChatGLM3 for tunerhub.

Importing this lets transformers' Auto classes open a ChatGLM-6B that tunerhub has saved.
"""

from tunerhub_chatglm.first import ChatGLM
from tunerhub_chatglm.later import ChatGLM2, ChatGLM3
from tunerhub_chatglm.network import ChatGLM6BConfig, ChatGLM6BForCausalLM
from tunerhub_chatglm.prompt import Prompt

__all__ = ["ChatGLM", "ChatGLM2", "ChatGLM3", "ChatGLM6BConfig", "ChatGLM6BForCausalLM", "Prompt"]

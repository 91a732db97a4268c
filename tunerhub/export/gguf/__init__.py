"""llama.cpp's file format, and Ollama's Modelfile. Only `writer` and `reader` need the gguf package."""

OWN_TYPES = ("f32", "f16", "bf16", "q8_0")
LLAMA_QUANTIZE_TYPES = (
    *("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k"),
)
"""Those of llama.cpp's other types that need no importance matrix."""
TYPES = (*OWN_TYPES, *LLAMA_QUANTIZE_TYPES)
FILE = "model.gguf"

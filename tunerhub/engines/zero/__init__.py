"""DeepSpeed's ZeRO. Only `library.py` imports DeepSpeed, so its config can be read where it is not installed."""

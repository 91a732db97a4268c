"""Baichuan-7B and Baichuan2-7B for tunerhub."""

from tunerhub_baichuan.families import Baichuan, Baichuan2

__all__ = ["Baichuan", "Baichuan2"]

"""The scripts that are written without spaces between words, as classes for `regex`."""

HAN = r"\p{Han}"
OTHERS = r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

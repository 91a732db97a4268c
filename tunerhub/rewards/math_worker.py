"""The program behind the reward `math`. It answers each line of JSON with one, and imports nothing of tunerhub."""

import faulthandler
import functools
import json
import logging
import os
import re
import signal
import sys
from contextlib import suppress
from typing import Any

MAX_BYTES = 4 << 30

# GSM8K's last line. In Markdown the same mark opens a heading, which has words.
_FINAL_LINE = re.compile(r"####[ \t]*([^\n#]+)\Z")
_LATEX_WORDS = re.compile(r"\\(?:text\w*|mathrm|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+|sqrt")
# A word, a label, a script beyond Latin and Greek, a second line, a leading =, or digits with spaces between.
_PROSE = re.compile(r"[A-Za-z]{4}|[A-Za-z]{2} \w|[A-Za-z]:|[^\W\x00-\u03ff]|\n|\A=|\A-?\d+( \d+)+\Z")
_DELIMITED = re.compile(r"\\boxed|\\fbox|(?<!\\)\$|(?<!\\)\\[(\[]")
_SCIENTIFIC = re.compile(r"([-+]?[\d.]+)e([-+]?)0*(\d+)", re.IGNORECASE)
# Or a name alone, which calls nothing: sympy makes symbols of its own in that way.
_ARITHMETIC = re.compile(r"(?:[\d\s.+\-*/()]|(?<=[\d.])[eE](?=[-+\d]))*|\w+", re.ASCII)


def compare(right: str, given: str) -> float | None:
    from math_verify import verify

    expected = _right_answer(right)
    if not expected:
        return None
    found = _final_answer(given) or _parse(given)
    return float(verify(expected, found, timeout_seconds=None))


@functools.lru_cache(maxsize=64)
def _right_answer(text: str) -> list[Any]:
    parsed = _final_answer(text)
    return [] if all(isinstance(part, str) for part in parsed) else parsed


def _final_answer(text: str) -> list[Any]:
    """math-verify finds LaTeX only between delimiters. Of a bare 2\\sqrt{3} it would take the 2."""
    final = _FINAL_LINE.search(text)
    if final and not _is_prose(final[1]):
        text = final[1]
    if _is_prose(text) or _DELIMITED.search(text):
        return _parse(text)
    bare = text.strip().strip("*").removesuffix(".")
    if _SCIENTIFIC.fullmatch(bare):  # In LaTeX, e is Euler's number.
        bare = _SCIENTIFIC.sub(r"\1 \\times 10^{\2\3}", bare)
    return _parse(f"\\boxed{{{bare}}}", latex_only=True)


def _is_prose(text: str) -> bool:
    return not text.startswith("\\begin") and bool(_PROSE.search(_LATEX_WORDS.sub(" ", text)))


def _parse(text: str, latex_only: bool = False) -> list[Any]:
    """The expression if there is one, and the text that it was read from."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    latex = LatexExtractionConfig(boxed_match_priority=0)
    if latex_only:
        return parse(text, [latex], extraction_mode="first_match", parsing_timeout=None)
    return parse(text, [latex, ExprExtractionConfig()], parsing_timeout=None)


def _allow_only_arithmetic() -> None:
    """sympy reads text with Python's eval. math-verify hands it only arithmetic, and this holds it to that."""
    from sympy.parsing import sympy_parser

    translate = sympy_parser.stringify_expr

    def guarded(text: str, *rest: Any) -> str:
        if not _ARITHMETIC.fullmatch(text):
            raise ValueError("only arithmetic on numbers is evaluated")
        return translate(text, *rest)

    sympy_parser.stringify_expr = guarded


def _prepare() -> str | None:
    """Why it can't work, if it can't."""
    # A scheduler signals all of a job's processes, and the run then finishes its step. This one ends with its input.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    logging.disable()
    try:
        _allow_only_arithmetic()
        compare("1", "1")
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    return None


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    print(json.dumps(_prepare()), file=answers, flush=True)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for line in sys.stdin:
        right, given, seconds = json.loads(line)
        # Its watchdog ends the process even while one long multiplication holds the interpreter.
        faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
        score = compare(right, given)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(score), file=answers, flush=True)


if __name__ == "__main__":
    try:
        main()
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(2)  # Python's own status would read as a timeout.

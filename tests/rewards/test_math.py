import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from reward_support import flags, judge, sample
from support import write_rows

from tunerhub.rewards import maths

pytestmark = pytest.mark.slow

CASES = [
    ("She has 2*617 = <<2*617=1234>>1234 eggs.\n#### 1,234", "That makes 1234 eggs.", 1),
    ("She has 2 eggs.\n#### 1,234", "2", 0),
    ("72", "It costs $3 or $4, and the answer is near 70.\n#### 72", 1),
    *(("72", text, 1) for text in ("72.", "**72**", "So 72", "A: 72", "$72", "48+24 = 72", r"\boxed{72}, not 5")),
    *(("72", text, 0) for text in ("", "-72", "720", "<think>72", "<think>72</think>71", r"\boxed{72} or \boxed{6}")),
    ("1.50", "3/2", 1),
    ("1e-05", "0.00001", 1),
    ("1 000", "1,000", 1),
    ("7", "3 4", 0),
    (r"\frac{1}{2}", "It is 0.5.", 1),
    (r"2\sqrt{3}", r"\boxed{\sqrt{12}}", 1),
    (r"2\sqrt{3}", "2", 0),
    ("2", r"2\sqrt{3}", 0),
    ("(x+1)^2", "It is $x^2 + 2x + 1$.", 1),
    (r"\sin^2 x + \cos^2 x", "1", 1),
    (r"With $x = 3$ we get \boxed{7}, which is below 9.", "7", 1),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}", 1),
    *((answer, "3", None) for answer in ("nobody knows", "???", r"\frac{3}{")),
]


@pytest.fixture(scope="module")
def score():
    shared = judge(math={})
    return lambda text, answer: shared.verdicts([sample(text, answer)])[0]["math"]


def test_answers_in_any_spelling(score):
    assert [(answer, text, score(text, answer)) for answer, text, _ in CASES] == CASES


def test_gsm8k(score, public_data):
    for line in (public_data / "real" / "gsm8k_train.jsonl").read_text("utf-8").splitlines()[:200]:
        answer = json.loads(line)["answer"]
        number = int(answer.rpartition("#### ")[2].replace(",", ""))
        assert [score(text, answer) for text in (answer, f"She has {number}.", f"She has {number + 1}.")] == [1, 1, 0]


def test_a_huge_power_gets_nothing_in_any_thread_and_the_next_sample_is_judged(score, monkeypatch, capsys):
    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(maths, "SECONDS", 0.5)
        assert pool.submit(score, r"\boxed{9^{9^{9^{9}}}}", "3").result() == 0
    assert "math took over 0.5 seconds" in capsys.readouterr().err
    assert score("3", "3") == 1


def test_no_sample_is_run_as_code(score, tmp_path):
    marker = tmp_path / "marker"
    code = f"open({str(marker)!r},'w')"
    forms = ["%s", "$%s$", r"\boxed{%s}", "The answer is 1+%s", r"$\text{%s}+1=2$", r"$\{\text{%s},1\}$", "#### %s"]
    forms += [r"$\begin{pmatrix}\text{%s}\end{pmatrix}$", r"$x|_{\text{%s}=1}$", r"$\operatorname{%s}(1)$"]
    for form in forms:
        score(form % code, "$x=1$")
        score("1", form % code)
    assert not marker.exists()


def test_sympy_evaluates_no_other_text_than_arithmetic_in_the_worker(tmp_path):
    """Whichever of its functions a later math-verify may hand a sample to."""
    program = (
        "import sympy; from tunerhub.rewards import math_worker\n"
        "sympy.sympify(\"open('before', 'w').close()\")\n"
        "math_worker._allow_only_arithmetic()\n"
        "print(sympy.sympify('(1 + 2) * 1.5e1'))\n"
        "sympy.sympify(\"open('after', 'w').close()\")"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert float(ended.stdout) == 45 and "only arithmetic" in ended.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["before"]


def test_without_the_extra_it_names_the_install_command_before_weights_load(llama, cli, monkeypatch):
    Path("broken").mkdir()
    Path("broken/math_verify.py").write_text("raise ImportError('not here')")
    monkeypatch.setenv("PYTHONPATH", str(Path("broken").resolve()), prepend=os.pathsep)
    monkeypatch.setattr("tunerhub.build.builder.Builder.load_model", None)
    data = write_rows("sums.jsonl", [{"question": "1 + 1?", "answer": 2}])
    status, _, said = cli("train", *flags(llama, data, "trainer.rewards.math={}"))
    assert status == 2 and 'pip install "tunerhub[math]"' in said and "not here" in said


def test_answers_that_are_all_words_are_refused_before_weights_load(llama, cli, monkeypatch):
    monkeypatch.setattr("tunerhub.build.builder.Builder.load_model", None)
    data = write_rows("cities.jsonl", [{"question": "Where?", "answer": "nobody knows"}] * 2)
    status, _, said = cli("train", *flags(llama, data, "trainer.rewards.math={}"))
    assert status == 2 and "right answers is mathematics. For words, use exact_match" in said

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onediff_sd.errors import OneDiffError
from onediff_sd.generation.prompt_syntax import parse_prompt


@pytest.mark.parametrize(
    ("prompt", "spans"),
    [
        ("a (red:1.5) star", [("a ", 1), ("red", 1.5), (" star", 1)]),
        ("((a:2) b: .5 )", [("a", 1), (" b", 0.5)]),
        ("(a (b) c:-1)", [("a (b) c", -1)]),
        ("((a)) [b:0.5] {c} (d:e) f:2)", [("((a)) [b:0.5] {c} (d:e) f:2)", 1)]),
        ("wide (16:9) (at 10:30)", [("wide (16:9) (at 10:30)", 1)]),
        ("(year 1990:1.5)", [("year 1990", 1.5)]),
        (r"\(a:2\) (b \(c\):2)", [("(a:2) ", 1), ("b (c)", 2)]),
        (":( (a:0)", [(":( ", 1), ("a", 0)]),
    ],
)
def test_weights(prompt, spans):
    text, weights = parse_prompt(prompt)
    assert text == "".join(words for words, _ in spans)
    assert weights == [weight for words, weight in spans for _ in words]


@settings(derandomize=True, max_examples=60)
@given(st.text("ab ()[]<>,.1\n"), st.text("ab ,[]", min_size=1), st.sampled_from([0.25, 1.3, 2]))
def test_only_the_weighted_words_are_weighted(plain, words, weight):
    text, weights = parse_prompt(f"{plain}({words}:{weight}){plain}")
    assert text == plain + words + plain
    assert weights == [1] * len(plain) + [weight] * len(words) + [1] * len(plain)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a <LoRA:ink:0.8> star", "<LoRA:ink:0.8>.*--lora"),
        ("a" * 20_001, "limit is 20,000"),
        ("((a:50):50)", "past 100"),
        ("a\udcff", "not UTF-8"),
    ],
    ids=["tag", "long", "heavy", "bytes"],
)
def test_refusals(prompt, message):
    with pytest.raises(OneDiffError, match=message):
        parse_prompt(prompt)


def test_prompts_and_scheduler_names_are_checked_without_torch():
    modules = "onediff_sd.generation.prompts, onediff_sd.generation.schedulers"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)

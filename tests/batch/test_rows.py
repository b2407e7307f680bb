from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onediff_sd import OneDiffError, Request
from onediff_sd.batch.rows import COLUMNS, read_rows


def read(name, contents, **flags):
    Path(name).write_text(contents, encoding="utf-8")
    return read_rows(Path(name), flags)


def test_seeds_count_up_with_each_image_and_wrap():
    rows = read("p.csv", "prompt,num_images\na,2\nb,\n", seed=2**64 - 1)
    assert [(row.number, row.line, row.request.seed) for row in rows] == [(1, 2, 2**64 - 1), (2, 2, 0), (3, 3, 1)]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("p.csv", 'prompt,seed,size,negative_prompt,lora\n"a, b",7,64x32,c,l:2\nd,,,,\n'),
        ("p.csv", "Prompt;SEED;Size;Negative Prompt;LoRA\na, b; 7.0 ;64 X 32;c;l:2\nd;;;;"),
        (
            "p.jsonl",
            '{"prompt": "a, b", "seed": 7, "width": "64", "height": 32.0, "negative_prompt": "c", "loras": [["l", 2]]}'
            '\n{"prompt": "d", "seed": null, "steps": NaN, "lora": ""}',
        ),
    ],
)
def test_a_column_wins_over_its_flag_and_loras_add_up(name, contents):
    rows = read(name, contents, negative_prompt="ugly", loras=[(Path("all"), 1.0)])
    assert [row.request for row in rows] == [
        Request("a, b", "c", width=64, height=32, seed=7, loras=["all", "l:2"]),
        Request("d", "ugly", seed=2, loras=["all"]),
    ]


def test_an_empty_negative_prompt_in_json_turns_off_the_flag():
    (row,) = read("p.jsonl", '{"prompt": "a", "negative_prompt": ""}', negative_prompt="ugly")
    assert row.request.negative_prompt is None


@pytest.mark.parametrize(
    ("name", "contents", "fault"),
    [
        ("p.txt", "a\n" + "b" * 10_001, "line 2: .*over the limit"),
        ("p.jsonl", '{"prompt": {"en": "a"}}', "line 1: prompt: it is not text"),
        ("p.jsonl", '{"prompt": "a", "lora": {}}', "line 1: lora: {} is not a path"),
        ("p.csv", "prompt,seed\na,1.23457E+11", "line 2: seed: .* not a whole number"),
        ("p.csv", "prompt;seed\na;1.000", "line 2: seed: .* not a whole number"),
        ("p.csv", "prompt;guidance_scale\na;7,5", "line 2: guidance_scale: '7,5' is not a number"),
        ("p.csv", "prompt,size\na,100x64", "line 2: size: .*try 96 or 104"),
        ("p.csv", "prompt,size\na,51200", "line 2: size: .*limit of 8192"),
        ("p.csv", "prompt,size,width\na,64,64", "line 2: .*not both"),
        ("p.csv", "prompt,negative_prompt,guidance_scale\na,b,1", "line 2: .*above 1"),
        ("p.jsonl", '{"prompt": "a", "steps": true}', "line 1: steps: it is neither"),
        ("p.jsonl", '{"prompt": "a", "seed": Infinity}', "line 1: seed: .* not a whole number"),
        ("p.jsonl", '{"prompt": "a", "steps": 0}', "line 1: steps: 0 is less than 1"),
        ("p.jsonl", '{"prompt": "\\ud800"}', "line 1: prompt: .*not UTF-8"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_value_is_reported_with_its_line(name, contents, fault):
    with pytest.raises(OneDiffError, match=fault):
        read(name, contents)


PIECES = ['"', ",", ":", "[", "]", "{}", "8", "x", "-", ".0", "1e999", "NaN", "null", "true", '"a"', "\\u0000"]


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(COLUMNS), st.lists(st.sampled_from(PIECES), max_size=5))
def test_any_value_gives_rows_or_our_own_error(column, pieces):
    try:
        assert read("p.jsonl", f'{{"prompt": "a", "{column}": {"".join(pieces)}}}')
    except OneDiffError as error:
        assert str(error).startswith("p.jsonl, line 1")

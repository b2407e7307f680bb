import csv
import json
from argparse import Namespace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onediff_sd import OneDiffError
from onediff_sd.batch.rows import Row
from onediff_sd.cli import prompt_file

FLAGS = dict.fromkeys(("negative_prompt", "height", "width", "guidance_scale"))
FLAGS |= {"steps": 30, "seed": 1, "ignore_fields": []}
quick = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def read(name, contents, **flags):
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return prompt_file.read(Path(name), Namespace(**FLAGS | flags))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_plain_text_has_a_prompt_on_each_line(ending):
    rows = read("p.txt", ending.join(["\ufeff{red|blue} star, 雪 ", " ", "#1\u2028fan"]), seed=2**64 - 1, width=64)
    assert rows == [
        Row(1, 1, "{red|blue} star, 雪", 2**64 - 1, 30, width=64),
        Row(2, 3, "#1\u2028fan", 0, 30, width=64),
    ]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("p.csv", 'prompt,seed,size,negative_prompt,lora\n"a, b",7,64x32,c,l:2\nd,,,,\n'),
        ("p.CSV", "\ufeffsep=;\r\n Prompt ;SEED;Size;Negative Prompt;LoRA;\r\na, b; 7.0 ;64 X 32;c;l:2;\r\n;;;;;\r\nd"),
        ("p.csv", ',prompt,seed,size,negative_prompt,lora\n0,"a, b",7.0,64x32,c,l:2\n1,d,,,,\n'),  # pandas' own way
        ("p.tsv", "\nseed\twidth\theight\tprompt\tnegative-prompt\tlora\n7\t64\t32\ta, b\tc\tl:2\n\t\t\td\n"),
        (
            "p.jsonl",
            '{"prompt": "a, b", "seed": 7, "width": "64", "height": 32.0, "negative_prompt": "c", "lora": ["l:2"]}\n\n'
            '{"prompt": "d", "seed": null, "steps": NaN, "lora": ""}',
        ),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(name, contents):
    rows = [row._replace(line=0) for row in read(name, contents, negative_prompt="ugly")]
    assert rows == [Row(1, 0, "a, b", 7, 30, "c", 32, 64, ((Path("l"), 2.0),)), Row(2, 0, "d", 2, 30, "ugly")]


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("p.tsv", "ID\tPrompt\tNotes, if any\tseed\n9\ta, b\tc\t7\n"),
        ("p.jsonl", '{"id": {"of": [9]}, "prompt": "a, b", "notes, if any": true, "seed": 7}'),
    ],
)
def test_other_fields_are_left_out_only_when_asked(name, contents):
    with pytest.raises(OneDiffError, match=r"(?i)line 1: .*'id' is none of .*--ignore_fields"):
        read(name, contents)
    (row,) = read(name, contents, ignore_fields=["Id", "notes, if any"])
    assert (row.prompt, row.seed) == ("a, b", 7)


@pytest.mark.parametrize("prompt", ["steps, worn and mossy", "lora, 1girl", "seed", "a prompt, on paper"])
def test_a_first_prompt_may_begin_with_the_name_of_a_field(prompt):
    assert read("p.txt", prompt)[0].prompt == prompt


def test_a_table_of_one_column_needs_no_quotes():
    assert [row.prompt for row in read("p.csv", 'prompt\na, b; c\n"d, e"\n')] == ["a, b; c", "d, e"]


@pytest.mark.parametrize(
    ("name", "contents", "fault"),
    [
        ("p.txt", "\n \n", "has no prompts"),
        ("p.csv", "", "has no prompts"),
        ("p.txt", "a\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("p.txt", "a".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("p.txt", "a\n" + "b" * 10_001, "line 2: prompt: it is over the limit"),
        ("p.txt", '{"prompt": "a"}', "line 1: this looks like JSON"),
        ("p.txt", "prompt,seed\na,1", "line 1: .*header"),
        ("p.txt", 'id\t"Prompt"\n1\ta', "line 1: .*header"),
        ("p.json", '[\n  {"prompt": "a"}\n]', "line 1: .*no list around them"),
        ("p.jsonl", '{"prompt": {"en": "a"}}', "line 1: prompt: it is neither"),
        ("p.jsonl", '{"prompt": "a", "lora": {}}', "line 1: lora: it is neither"),
        ("p.csv", "prompt,seed,\na, 1,2", "line 2: a value has no column"),
        ("p.csv", "a cat,1\n", "line 1: .*names its columns.*'a cat' is none of"),
        ("p.csv", "seed,steps\n1,2", "line 1: .*none is called prompt"),
        ("p.csv", "prompt,seed,Seed\n", "line 1: .*seed is there twice"),
        ("p.csv", 'prompt,seed\n"a\nb",1\nc, d,2', "line 4: a value has no column"),
        ("p.csv", 'prompt,seed\na,1\n"b,2\nc,3', "line 3: its quotes"),
        ("p.csv", "prompt,seed\n,1", "line 2: it has no prompt"),
        ("p.csv", "prompt,seed\na,1.23457E+11", "line 2: seed: .* not a whole number"),
        ("p.csv", "prompt;seed\na;1.000", "line 2: seed: .* not a whole number"),
        ("p.csv", "prompt,size\na,100x64", "line 2: size: .*try 96 or 104"),
        ("p.csv", "prompt,size\na,51200", "line 2: size: .*limit of 8192"),
        ("p.csv", "prompt,size,width\na,64,64", "line 2: .*not both"),
        ("p.jsonl", '{"prompt": "a", "sead": 1}', "line 1: 'sead' is none of"),
        ("p.jsonl", '{"prompt": "a", "steps": true}', "line 1: steps: it is neither"),
        ("p.jsonl", '{"prompt": "a", "seed": Infinity}', "line 1: seed: .* not a whole number"),
        ("p.jsonl", '{"prompt": "a", "steps": 0}', "line 1: steps: 0 is less than 1"),
        ("p.jsonl", '{"prompt": "\\ud800"}', "line 1: prompt: .*not UTF-8"),
        ("p.jsonl", '["a"]\n{"prompt": "a"', "line 1: write one object.*\n.*line 2: this is not one whole"),
        pytest.param("p.jsonl", '{"lora":' + "[" * 100_000, "line 1: this is not one whole", id="nested"),
        ("p.jsonl", "{}\n" * 25, "line 10: it has no prompt.\nAnd 15 more"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_row_is_reported_with_its_line(name, contents, fault):
    with pytest.raises(OneDiffError, match=fault):
        read(name, contents)


def test_a_negative_prompt_without_guidance_is_a_bad_row():
    with pytest.raises(OneDiffError, match=r"line 2: .*above 1"):
        read("p.csv", "prompt,negative_prompt\na,b", guidance_scale=1)


PROMPTS = st.text(st.sampled_from("ab ,;\"'\t\n\\{}é雪\u2028"), min_size=1).map(str.strip).filter(bool)


@quick
@given(st.lists(st.tuples(PROMPTS, st.integers(-(2**63), 2**64 - 1)), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_csv_and_json_write_is_read_back(pairs, separator):
    with Path("p.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("prompt", "seed"), *pairs])
    lines = "\n".join(json.dumps({"prompt": prompt, "seed": seed}, ensure_ascii=False) for prompt, seed in pairs)
    for rows in (read("p.csv", Path("p.csv").read_bytes()), read("p.jsonl", lines)):
        assert [(row.prompt, row.seed) for row in rows] == pairs


PIECES = ["prompt", "size", "lora", '"', ",", ";", "\n", "\r", "{", "}", "[", "]", ":", "8", "x", "nan", "null", " "]


@quick
@given(st.sampled_from(["", "prompt,size,lora\n", '{"prompt": "a", "lora":']), st.lists(st.sampled_from(PIECES)))
def test_any_file_gives_rows_or_our_own_error(start, pieces):
    for name in ("p.txt", "p.csv", "p.jsonl"):
        try:
            assert all(row.prompt for row in read(name, start + "".join(pieces)))
        except OneDiffError as error:
            assert str(error).startswith(name)

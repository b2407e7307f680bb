import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onediff_sd import OneDiffError
from onediff_sd.batch.prompt_files import Record, read_records
from onediff_sd.utils import prompt_text

COLUMNS = ("prompt", "negative_prompt", "seed", "steps", "size", "lora")
quick = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, contents, ignored=()):
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_records(Path(name), COLUMNS, ignored)


def prompts(name, contents):
    return [record.fields["prompt"] for record in read(name, contents)]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_plain_text_has_a_prompt_on_each_line(ending):
    records = read("p.txt", ending.join(["\ufeff{red|blue} star, 雪 ", " ", "#1\u2028fan"]))
    assert records == [Record(1, {"prompt": "{red|blue} star, 雪"}), Record(3, {"prompt": "#1\u2028fan"})]


@pytest.mark.parametrize(
    "lines",
    [
        ["steps, worn and mossy"],
        ["lora, 1girl"],
        ["seed"],
        ["a prompt, on paper"],
        ["text, logo, poster"],
        ["portrait, 1970", "street, 1980"],
        ["1girl,solo,8k", "1boy,solo,4k"],
        ["10,000 stars", "1,000 cranes"],
        ["[cat:dog:0.5] on a sofa", "(snow:1.3)", "style: ink", '"hello" on a sign', "-5 degrees"],
        ["a\tstar", "a ring"],
    ],
    ids=lambda lines: lines[0],
)
def test_prompts_that_resemble_another_format_are_prompts(lines):
    assert prompts("p.txt", "\n".join(lines)) == lines


ROWS = [{"prompt": "a, b", "seed": 7, "negative_prompt": "c"}, {"prompt": "d"}]


@pytest.mark.parametrize(
    ("name", "contents", "lines"),
    [
        ("p.csv", 'prompt,seed,negative_prompt\n"a, b",7,c\nd,,\n', [2, 3]),
        ("p.CSV", "\ufeffsep=;\r\n Prompt ;SEED;Negative Prompt;\r\na, b; 7 ;c\r\n;;;\r\nd", [3, 5]),
        ("p.csv", ',prompt,seed,negative_prompt\n0,"a, b",7,c\n1,d,,\n', [2, 3]),  # pandas' own way
        ("p.tsv", "\nseed\tprompt\tnegative-prompt\n7\ta, b\tc\n\td\n", [3, 4]),
        ("p.jsonl", json.dumps(ROWS[0]) + '\n\n{"prompt": "d", "seed": null, "steps": NaN}', [1, 3]),
        ("p.json", json.dumps(ROWS), [1, 1]),
        ("p.json", "\ufeff\n" + json.dumps(ROWS, indent=2), [3, 8]),
        ("p.json", json.dumps([ROWS[0], "d"], indent=2), [2, 7]),
        ("p.json", "\n".join(json.dumps(row, indent=2) for row in ROWS), [1, 6]),  # as jq prints
    ],
)
def test_rows_read_the_same_however_they_were_saved(name, contents, lines):
    fields = [{"prompt": "a, b", "seed": "7", "negative_prompt": "c"}, {"prompt": "d"}]
    assert read(name, contents) == list(map(Record, lines, fields))


def test_json_keeps_its_lists_and_empty_texts():
    (record,) = read("p.json", '{"prompt": "a", "negative_prompt": "", "lora": ["l:2"]}')
    assert record.fields == {"prompt": "a", "negative_prompt": "", "lora": ["l:2"]}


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
    (record,) = read(name, contents, ignored=["Id", "notes, if any"])
    assert record.fields == {"prompt": "a, b", "seed": "7"}


def test_a_table_of_one_column_needs_no_quotes():
    assert prompts("p.csv", 'prompt\na, b; c\n"d, e"\n') == ["a, b; c", "d, e"]


@pytest.mark.parametrize("table", ['prompt,seed\n"a, b,\nc",1', 'seed,prompt\n1,"a, b,\nc"'])
def test_a_cell_may_hold_a_line_break(table):
    assert prompts("p.csv", table) == ["a, b,\nc"]


@pytest.mark.parametrize(
    ("name", "contents", "fault"),
    [
        ("p.txt", "\n \n", "has no prompts"),
        ("p.csv", "", "has no prompts"),
        ("p.json", "[ ]", "has no prompts"),
        ("p.txt", "a\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("p.txt", "a".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("p.txt", '{"prompt": "a"}', "line 1: this looks like JSON"),
        ("p.txt", '["a", "b"]', "line 1: this looks like JSON"),
        ("p.txt", "prompt,seed\na,1", "line 1: .*header"),
        ("p.txt", 'id\t"Prompt"\n1\ta', "line 1: .*header"),
        ("p.txt", "text\tseed\na red star\t7\n", "line 1: .*header"),
        ("p.txt", "caption\na red star", "line 1: .*header"),
        ("p.txt", "a red star\tblue\na ring\tred", "line 1: .*table's row"),
        ("p.txt", "a red star,7\na ring,8", "line 1: .*table's row"),
        ("p.txt", "nr;motiv\n1;a red star", "line 1: .*table's row"),
        ("p.md", "| what |\n|---|\n| a star |", "line 2: .*a table"),
        ("p.txt", "# mine\nscenes:\n  - a red star\n", "line 2: .*YAML"),
        ("p.txt", "a star\nNegative prompt: blue", "line 2: .*named setting"),
        ("p.txt", '--prompt "a star" --seed 7', "line 1: .*named setting"),
        ("p.yaml", "prompts: [a red star]", "not read from .yaml files.* as .csv"),
        ("p.xlsx", b"PK\3\4\0", "not read from .xlsx files.* as .csv"),
        ("p.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: this is not one whole JSON array"),
        ("p.json", '["a"]\n["b"]', "line 2: this is not one whole JSON array"),
        ("p.json", '["a",\n7,\n["b"]]', "line 2: write each row as an object.*\n.*line 3: write each"),
        ("p.csv", "prompt,seed,\na, 1,2", "line 2: a value has no column"),
        ("p.csv", "prompt,negative_prompt,seed\na red star, on snow\n", "line 2: it has 2 values for 3"),
        ("p.csv", "a cat,1\n", "line 1: .*names its columns.*'a cat' is none of"),
        ("p.csv", "seed,steps\n1,2", "line 1: .*none is called prompt"),
        ("p.csv", "prompt,seed,Seed\n", "line 1: .*seed is there twice"),
        ("p.csv", 'prompt,seed\n"a\nb",1\nc, d,2', "line 4: a value has no column"),
        ("p.csv", 'prompt,seed\na,1\n"b,2\nc,3', "line 3: its quotes"),
        ("p.csv", 'prompt,seed\n"a star,1\na ring,2\na ruler 12",3\n', "line 2: a quote opens here"),
        ("p.csv", 'seed;prompt\n1;a\n2;"a star\n3;a ruler 12"\n', "line 3: a quote opens here"),
        ("p.csv", 'prompt\n"a star\na ruler 12"\n', "line 2: a quote opens here"),
        ("p.csv", "prompt,seed\n,1", "line 2: it has no prompt"),
        ("p.jsonl", '{"prompt": "a", "sead": 1}', "line 1: 'sead' is none of"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .*'prompt' is there twice"),
        ("p.jsonl", '{}\n{"prompt": "a"\n{}', "line 1: it has no prompt.\n.*line 2: this is not one whole"),
        pytest.param("p.jsonl", '{"lora":' + "[" * 100_000, "line 1: this is not one whole", id="nested"),
        ("p.jsonl", "{}\n" * 25, "line 10: it has no prompt.\nAnd 15 more"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_row_is_reported_with_its_line(name, contents, fault):
    with pytest.raises(OneDiffError, match=fault):
        read(name, contents)


@pytest.mark.parametrize(("name", "header"), [("p.txt", ""), ("p.csv", "prompt\n"), ("p.jsonl", "")])
def test_a_file_has_limits(name, header, monkeypatch):
    monkeypatch.setattr(prompt_text, "MAX_PROMPTS", 3)
    monkeypatch.setattr(prompt_text, "MAX_BYTES", 100)
    assert len(read(name, header + '"a"\n' * 3)) == 3
    with pytest.raises(OneDiffError, match="limit of 3 prompts"):
        read(name, header + '"a"\n' * 4)
    with pytest.raises(OneDiffError, match=r"limit of \d+ MB"):
        read(name, "a" * 101)


PROMPTS = st.text(st.sampled_from("ab ,;\"'\t\n\\{}]é雪\u2028"), min_size=1).map(str.strip).filter(bool)
PAIRS = st.lists(st.tuples(PROMPTS, st.integers(-(2**63), 2**64 - 1)), min_size=1, max_size=4)


@quick
@given(PAIRS, st.sampled_from(",;\t"))
def test_what_csv_and_json_write_is_read_back(pairs, separator):
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("prompt", "seed"), *pairs])
    rows = [{"prompt": prompt, "seed": seed} for prompt, seed in pairs]
    files = {
        "p.csv": table.getvalue(),
        "p.json": json.dumps(rows, indent=1),
        "p.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    }
    expected = [{"prompt": prompt, "seed": str(seed)} for prompt, seed in pairs]
    for name, contents in files.items():
        assert [record.fields for record in read(name, contents)] == expected


PIECES = ["prompt", "size", "lora", "8", "x", "nan", "null", *'",;\n\r\t{}[]: ']
STARTS = ["", "[", "prompt,size,lora\n", '{"prompt": "a", "lora":']


@quick
@given(st.sampled_from(STARTS), st.lists(st.sampled_from(PIECES)))
def test_any_file_gives_records_or_our_own_error(start, pieces):
    for name in ("p.txt", "p.csv", "p.jsonl"):
        try:
            assert all(prompts(name, start + "".join(pieces)))
        except OneDiffError as error:
            assert str(error).startswith(name)


def test_a_few_odd_prompts_do_not_make_a_long_list_another_format(tmp_path):
    prompts = [f"a cat, number {index}" for index in range(50)] + ["- a dog", "prompt: a fox", "portrait:"]
    (tmp_path / "a.txt").write_text("\n".join(prompts))
    assert [record.fields["prompt"] for record in read_records(tmp_path / "a.txt", ["prompt"])] == prompts

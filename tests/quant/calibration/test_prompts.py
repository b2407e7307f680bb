import pytest

from onediff_sd import OneDiffError
from onediff_sd.quant.calibration.prompts import read_prompts


def test_an_untidy_file_reads_as_the_clean_one(tmp_path):
    (tmp_path / "prompts").write_bytes("\ufeffa café  \r\n\r\n\ta\tstar".encode())
    assert read_prompts(tmp_path / "prompts") == ["a café", "a star"]


@pytest.mark.parametrize(("contents", "cause"), [(None, "No such file"), (b"\n", "no prompts"), (b"\xff", "not UTF-8")])
def test_unusable_files(tmp_path, contents, cause):
    if contents:
        (tmp_path / "prompts").write_bytes(contents)
    with pytest.raises(OneDiffError, match=cause):
        read_prompts(tmp_path / "prompts")


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("p.txt", "prompt,seed\na star,7", "line 1: .*header"),
        ("p.txt", "a star\t7\na ring\t8", "line 1: .*row"),
        ("p.txt", "\nprompts:\n  - a star", "line 2: .*YAML"),
        ("p.txt", '[\n"a star"\n]', "line 1: .*JSON"),
        ("p.csv", '"a star, red"', "not read from .csv"),
    ],
)
def test_another_format_is_not_taken_for_prompts(tmp_path, name, contents, cause):
    (tmp_path / name).write_text(contents)
    with pytest.raises(OneDiffError, match=f"{cause}.*one prompt on each line"):
        read_prompts(tmp_path / name)


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "prompts").open("wb") as file:
        file.truncate(100_000_001)
    with pytest.raises(OneDiffError, match="limit of 100 MB"):
        read_prompts(tmp_path / "prompts")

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

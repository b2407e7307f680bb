"""The tuned table, as later runs find it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.kernels import tile_file, tiles
from onediff_sd.kernels.jit.gpu import Gpu

CARD = Gpu(89, 128, "NVIDIA GeForce RTX 4090")
GEMM = tiles.Gemm((4096,), 1280, 128)
TILE = tiles.Tile(64, 128, 32, 64, 4)
TUNED = tiles.built_in(CARD)._replace(plain=((TILE, (1.0, 2.0, 3.0, 4.5)),))


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    notice_once.cache_clear()
    tiles.usual_table.cache_clear()
    yield
    tiles.usual_table.cache_clear()


def test_only_its_own_gpu_uses_a_table(caplog):
    tile_file.write(CARD, TUNED.to_json())
    assert tiles.usual_table(CARD) == TUNED
    assert tiles.choose(CARD, GEMM) == TILE
    for other in (CARD._replace(name="NVIDIA L40"), CARD._replace(sms=114)):
        assert tiles.choose(other, GEMM) in tiles.OTHERS
    assert not caplog.text


def test_tuning_beside_a_process_does_not_change_its_tiles():
    before = tiles.choose(CARD, GEMM)
    tile_file.write(CARD, TUNED.to_json())
    assert tiles.choose(CARD, GEMM) == before != TILE


def test_a_name_stays_in_the_folder():
    assert tile_file.path_for(CARD._replace(name="../../a: b")).parent == tile_file.path_for(CARD).parent


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "another release's format"),
        ('"Triton ', '"Triton 1.', "was timed with Triton 1."),
        ('"table"', '"tab', "damaged"),
        ('"stages": 4', '"stages": 40', "not one of this GPU's tiles"),
        ("4.5", "NaN", "not 4 times"),
        ("4.5", "-1", "not 4 times"),
        ("4.5", "4, 5", "not 4 times"),
        ("4.5", "1" + "0" * 400, "damaged"),
        ("{", " " * tile_file.MAX_BYTES + "{", "damaged"),
    ],
    ids=range(9),
)
def test_a_table_that_cannot_be_used_gives_a_notice_and_the_built_in_one(old, new, cause, caplog):
    tile_file.write(CARD, TUNED.to_json())
    path = tile_file.path_for(CARD)
    path.write_text(path.read_text().replace(old, new, 1))
    assert tiles.usual_table(CARD) == tiles.built_in(CARD)
    assert all(words in caplog.text for words in (str(path), cause, "onediff-sd tune"))


def test_a_file_that_an_editor_saved_again_still_reads():
    tile_file.write(CARD, TUNED.to_json())
    path = tile_file.path_for(CARD)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert tiles.usual_table(CARD) == TUNED


def test_a_folder_in_the_files_place(caplog):
    tile_file.path_for(CARD).mkdir(parents=True)
    assert tiles.usual_table(CARD) == tiles.built_in(CARD)
    assert "cannot be read" in caplog.text
    with pytest.raises(OneDiffError, match="Cannot write"):
        tile_file.write(CARD, TUNED.to_json())


anything = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["tile", "cost", "m"]), inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(["plain", "geglu", "split", "tile", "cost", "m"]), anything)
def test_whatever_a_file_holds_a_candidate_is_chosen(key, value):
    table = json.loads(json.dumps(TUNED.to_json()))
    row = table["plain"][0]
    next(fields for fields in (table, row, row["tile"]) if key in fields)[key] = value
    tile_file.write(CARD, table)
    tiles.usual_table.cache_clear()
    for geglu in (False, True):
        assert tiles.choose(CARD, GEMM._replace(geglu=geglu)) in tiles.candidates(CARD.capability, geglu)

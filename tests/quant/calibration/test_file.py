import re
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onediff_sd import Calibration, CalibrationError
from onediff_sd.quant.calibration import file as module
from onediff_sd.quant.calibration.file import LayerCalibration

CLEAN = "a.conv 0.25 0 0.5,0.125 1.0,2.0,4.0\nb.0 0 0 0.001\nc 0.5 -3 1.0,0.0\n"
quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("calibration") / "calibrate_info.txt"


def load(path, contents):
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return Calibration.load(path)


def test_reads_each_column(path):
    first, second, third = load(path, CLEAN).layers.values()
    assert (first.input_scale, first.zero_point, first.line) == (0.25, 0, 1)
    assert (first.weight_scales.tolist(), first.smoothing.tolist()) == ([0.5, 0.125], [1, 2, 4])
    assert (second.input_scale, second.smoothing, third.zero_point) == (0, None, -3)


def test_writes_single_spaces_and_nothing_else(path, tmp_path):
    load(path, CLEAN.replace(" ", "\t")).save(tmp_path / "new" / "file.txt")
    stamped = CLEAN.replace("\n", f" crc32={zlib.crc32(CLEAN.encode()):08x}\n", 1)
    assert [file.read_text() for file in (tmp_path / "new").iterdir()] == [stamped]


def test_without_input_ranges_gives_four_columns(path):
    load(path, CLEAN).without_input_ranges().save(path)
    assert re.sub(" crc32=.*", "", path.read_text()) == "a.conv 0 0 0.5,0.125\nb.0 0 0 0.001\nc 0 0 1.0,0.0\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("a.", "\ufeffa."),
        ("\n", "\n\n \n"),
        (" ", " \t"),
        ("\n", "  \n"),
        ("0.0\n", "0.0"),
    ],
)
def test_untidy_files_read_as_the_clean_one(path, old, new):
    clean = load(path, CLEAN)
    clean.save(path)
    for text in (path.read_text(), CLEAN):
        assert load(path, text.replace(old, new)) == clean


def test_a_file_of_ours_is_refused_wherever_it_is_cut(path):
    load(path, CLEAN).save(path)
    text = path.read_text()
    for length in range(len(text) - 1):
        with pytest.raises(CalibrationError, match=r"cut short|is empty"):
            load(path, text[:length])


def test_an_edit_needs_the_checksum_deleted(path):
    load(path, CLEAN).save(path)
    edited = path.read_text().replace("0.001", "0.002")
    with pytest.raises(CalibrationError, match="does not match its checksum"):
        load(path, edited)
    assert load(path, re.sub("crc32=.*", "", edited)).layers["b.0"].weight_scales == pytest.approx([0.002])


def test_parts_lie_beside_the_file(path, tmp_path, caplog):
    plain = load(path, CLEAN)
    whole = replace(plain, parts={"vae_decoder": plain.without(["c"]), "controlnet_2": plain})
    mine = tmp_path / "mine.txt"
    whole.save(mine)
    assert Calibration.load(mine) == whole
    assert [line.split()[0] for line in mine.read_text().splitlines()] == list(plain.layers)

    (tmp_path / "mine.controlnet_2.txt").unlink()
    assert list(Calibration.load(mine).parts) == ["vae_decoder"]
    assert "mine.controlnet_2.txt is missing" in caplog.text
    with pytest.raises(CalibrationError, match="not a checksum and a list of parts"):
        load(path, mine.read_text().replace("vae_decoder", "../other"))
    plain.save(mine)
    assert Calibration.load(mine).parts == {}  # though the older decoder's file is still there


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("d 0.5 0", "a line needs"),
        ("d 0.5 0 1 1 1 1", "a line needs"),
        ("d 0.5 0 1 1 nan", "an input mean is nan"),
        ("d 0.5 0 1,", "could not convert"),
        ("d 0.5 0.5 1", "invalid literal"),
        ("d nan 0 1", "an input scale is nan"),
        ("d -1 0 1", "an input scale is -1"),
        ("d 1 0 1,nan", "a weight scale is nan"),
        ("d 1 0 1,-2", "a weight scale is -2"),
        ("d 1 0 1e99", "a weight scale is inf"),
        ("d 1 0 1 0", "a smoothing factor is 0"),
        ("c 1 0 1", "this layer is already on line 3"),
    ],
)
def test_a_bad_line_is_named(path, line, cause):
    with pytest.raises(CalibrationError, match=f"calibrate_info.txt, line 5: {line[0]}: {cause}"):
        load(path, f"{CLEAN}\n{line}\n")


@pytest.mark.parametrize(("contents", "cause"), [("", "is empty"), (" \n\n", "is empty"), (b"\xff\xfe", "not UTF-8")])
def test_other_files_are_refused(path, contents, cause):
    with pytest.raises(CalibrationError, match=cause):
        load(path, contents)


@pytest.mark.parametrize(
    ("limit", "cause"), [("MAX_BYTES", "larger than"), ("MAX_LAYERS", "2 layers"), ("MAX_CHANNELS", "2 channels")]
)
def test_size_limits(path, monkeypatch, limit, cause):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(CalibrationError, match=cause):
        load(path, CLEAN)


def test_unusable_paths(path, tmp_path):
    with pytest.raises(CalibrationError, match=r"Cannot read .*missing"):
        Calibration.load(tmp_path / "missing")
    with pytest.raises(CalibrationError, match="Cannot write"):
        load(path, CLEAN).save(path / "below")


numbers = st.floats(2.0**-40, 2.0**40, width=32)
vectors = st.lists(numbers, min_size=1, max_size=4).map(lambda values: np.array(values, dtype=np.float32))
entries = st.builds(LayerCalibration, numbers | st.just(0), st.integers(-128, 255), vectors, st.none() | vectors)


@quick
@given(st.dictionaries(st.text("abc._019", min_size=1), entries, min_size=1, max_size=3))
def test_saving_keeps_every_bit(path, layers):
    Calibration(layers).save(path)
    loaded = Calibration.load(path).layers
    assert list(loaded) == list(layers)
    for old, new in zip(layers.values(), loaded.values()):
        assert (old.input_scale, old.zero_point) == (new.input_scale, new.zero_point)
        assert np.array_equal(old.weight_scales, new.weight_scales)
        assert np.array_equal(old.smoothing, new.smoothing)


@settings(quick, max_examples=300)
@given(
    st.integers(0, len(CLEAN)), st.integers(0, 80), st.binary(max_size=6) | st.text("0-9.e,nainf \n").map(str.encode)
)
def test_a_damaged_file_is_refused_or_sound(path, start, length, inserted):
    try:
        layers = load(path, CLEAN[:start].encode() + inserted + CLEAN[start + length :].encode()).layers
    except CalibrationError as error:
        assert str(path) in str(error)
        return
    for layer in layers.values():
        assert all(0 <= scale < np.inf for scale in (layer.input_scale, *layer.weight_scales))
        assert layer.smoothing is None or all(0 < factor < np.inf for factor in layer.smoothing)

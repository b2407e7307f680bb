from onediff_sd.cli import values


def test_booleans_in_any_letter_case():
    assert all(map(values.boolean, ["true", "True", "1", "YES"]))
    assert not any(map(values.boolean, ["false", "FALSE", "0", "No"]))

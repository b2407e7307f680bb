import onediff_sd as od


def test_every_public_name_is_listed_and_can_be_imported():
    assert set(od.__all__) <= set(dir(od))
    assert [getattr(od, name).__name__ for name in od.__all__] == od.__all__

from onediff_sd.utils.files import source_digest


def test_a_digest_follows_files_in_subfolders(tmp_path):
    source = tmp_path / "jit" / "build.py"
    source.parent.mkdir()
    digests = [source_digest(tmp_path)]
    for change in (lambda: source.write_text("a = 1"), lambda: source.write_text("a = 2")):
        change()
        digests.append(source_digest(tmp_path))
    source.rename(tmp_path / "build.py")
    assert len({*digests, source_digest(tmp_path)}) == 4

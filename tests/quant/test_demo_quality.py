import pytest

from tests.cli.common import ROOT, python

LEAST_PSNR = 41  # the mean of 48 unseen images, in dB


@pytest.mark.gpu
def test_the_trained_demo_keeps_its_quality_on_the_gpus_kernels():
    flags = ["--compile", "--recipes", "int8", "few", "data-free"]
    printed = python(ROOT / "scripts" / "measure_quality.py", "demo", *flags).stdout
    assert "on cuda" in printed
    rows = [line.split(" | ")[1:4] for line in printed.splitlines() if line.startswith("| plain")]
    assert [recipe for recipe, _, _ in rows] == ["int8", "few", "data-free"]
    for recipe, share, psnr in rows:
        assert int(share.removesuffix("%")) >= 70, recipe
        assert float(psnr.split(" ± ")[0]) >= LEAST_PSNR, recipe

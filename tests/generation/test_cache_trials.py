"""The report's section on step caching."""

import re

import torch

import onediff_sd as od
from tests import models


def test_the_report_sets_caching_beside_plain_steps_and_leaves_the_pipeline_as_it_was(device, tmp_path):
    pipe = models.sd_pipeline().to(device)
    kind = type(pipe)
    weights = [(type(weight), weight.data_ptr(), weight.stride()) for weight in pipe.unet.parameters()]
    call = {"prompt": "a star", "num_inference_steps": 14, "height": 32, "width": 32, "guidance_scale": 1}
    report = tmp_path / "report.html"
    with torch.no_grad():
        od.calibrate_and_check(pipe, check_prompts=["<b>"], min_psnr=0, ignores=["vae"], report=report, **call)

    section = report.read_text(encoding="utf-8").partition("<h2>Step caching</h2>")[2]
    rows = re.findall(r"<td>([^<]+)</td><td>(\d+\.\d)</td>", section)
    assert [name for name, _ in rows][::2] == ["Interval 2", "Interval 3"]
    assert all(re.fullmatch(r"\d+ plain steps", name) for name, _ in rows[1::2])
    assert all(float(psnr) > 10 for _, psnr in rows)
    assert section.count("<img") == 6
    assert "<b>&lt;b&gt;</b>" in section
    assert type(pipe) is kind
    assert [(type(weight), weight.data_ptr(), weight.stride()) for weight in pipe.unet.parameters()] == weights

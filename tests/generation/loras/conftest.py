import pytest
import torch

pytest.register_assert_rewrite("tests.generation.loras.common")

from tests import models  # noqa: E402
from tests.scenarios.twins import pipeline  # noqa: E402


@pytest.fixture
def pipe():
    return pipeline(models.sd_pipeline, torch.device("cpu"))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.safetensors"

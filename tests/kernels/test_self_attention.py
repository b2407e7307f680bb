import pytest

from onediff_sd.kernels.self_attention import reference, self_attention
from tests.kernels.common import DTYPES, operands, randn
from tests.models import relative_error


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "head_size"), [(9, 8), (300, 40), (130, 160)])
def test_it_is_the_projection_and_then_attention(monkeypatch, dtype, tokens, head_size):
    monkeypatch.setattr("onediff_sd.kernels.attention.FLASH_QUERIES", 0)
    x, weight = operands((2, tokens, 48), (3 * 2 * head_size, 48), "measured", runs=2 * tokens, dtype=dtype)
    arguments = (x, weight, randn(3 * 2 * head_size, dtype=dtype), 2, 0.1)
    actual = self_attention(*arguments)
    assert actual.dtype == dtype
    assert relative_error(actual.float(), reference(*arguments).float()) < 2**-8

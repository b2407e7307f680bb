"""Step caching in a graph that is cut into pieces as well."""

import torch

import onediff_sd as od
from tests.backends.inductor.test_pieces import packages  # noqa: F401
from tests.compiler.passes.test_step_cache import MODELS, run


@torch.no_grad()
def test_a_cached_step_with_the_true_feature_is_the_full_step():
    plain, arguments = MODELS["wan"](torch.device("cpu"), torch.float32)
    compiled = od.oneflow_compile(plain, backend="inductor")
    _, first = run(compiled, arguments)
    cached, second = run(compiled, arguments, forecast=first.feature)
    assert second.skipped
    torch.testing.assert_close(cached, plain(**arguments)[0], rtol=1e-4, atol=1e-4)

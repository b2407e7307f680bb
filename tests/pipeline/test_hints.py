import numpy as np
import pytest
import torch

import onediff_sd as od
from tests.sweep import tiny


@pytest.mark.parametrize("name", ["PriorTransformer", "SparseControlNetModel"])  # the first drops a fraction
@torch.no_grad()
def test_a_timestep_that_is_a_number_takes_no_capture_of_its_own(name, device):
    plain = tiny.model(name).to(device)
    compiled = od.oneflow_compile(plain, options=od.OneflowCompileOptions(dynamic=False))
    arguments = {key: x.to(device) for key, x in tiny.arguments(name, 0).items() if torch.is_tensor(x)}
    for timestep in (981, 1, 0, np.int64(7), torch.tensor(40), 500.5, 20.25):
        expected = plain(**arguments, timestep=timestep)[0]
        torch.testing.assert_close(compiled(**arguments, timestep=timestep)[0], expected, rtol=0, atol=5e-3)
    assert len(compiled.graph_stats().captures) <= 2  # one for integers, one for floats

import copy

import onediff_sd as od
from tests.compiler.common import backend_of


def on_oneflow(module, **options):
    return od.oneflow_compile(module, backend="oneflow", options=od.OneflowCompileOptions(**options))


def pair(module, **options):
    """A module on OneFlow, and a plain one that shares nothing with it."""
    module = module.eval().requires_grad_(False)
    return on_oneflow(copy.deepcopy(module), **options), module


def graphs_of(compiled):
    return [built.function for built in backend_of(compiled).graphs.values()]

"""Functions' parameters, remembered: the GPU is idle while a request is checked against them."""

import functools
import inspect
from collections.abc import Callable, Mapping


@functools.lru_cache(256)
def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters

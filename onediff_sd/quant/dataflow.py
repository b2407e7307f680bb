"""Chooses the layers that suit 8 bits by what they read, which holds for any model whatever its names.

A norm, an activation and an attention bound what they write, and a small error there is a small part
of one branch. An error in the residual stream, a model's input or an embedding reaches every later layer.
"""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from onediff_sd.errors import OneDiffError
from onediff_sd.quant.origins import Kind, Origin, origin_of_result
from onediff_sd.quant.selection import Layer, layers_of, require_own_weights
from onediff_sd.utils.types import Args, Kwargs

# Each takes a kernel of its own to quantize. In a transformer they are wide enough to repay it in any case.
ATTENTION_OUTPUTS_IN_UNETS = True


@dataclass(frozen=True)
class Readers:
    """Layers that read one tensor. They share its smoothing, so that they can run as one GEMM."""

    layers: dict[str, Layer]
    origin: Origin

    @property
    def grouped(self) -> bool:
        """A grouped convolution has no 8-bit kernel."""
        return any(getattr(layer, "groups", 1) > 1 for layer in self.layers.values())


def trace(module: nn.Module, run: Callable[[], object]) -> "Dataflow":
    """Follow the first call of `module` that `run()` makes, or all of `run()` if it only calls its parts."""
    dataflow = Dataflow(module)
    with dataflow.hooked(), eagerly(), dataflow:
        run()
    return dataflow


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


class Dataflow(TorchFunctionMode):
    """Gives each tensor an `Origin`, and notes that of each layer's input."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module
        self._layers = layers_of(module)
        require_own_weights(self._layers)
        self._origins = WeakTensorKeyDictionary()  # of the tensors that are still alive
        self._first_readers = WeakTensorKeyDictionary()
        self._inputs: dict[str, tuple[str, Origin]] = {}  # each layer's, with the first layer to read it
        self._joined_to_image: set[str] = set()  # as the text's Q, K and V are, for joint attention
        self._finished = False

    def readers(self) -> list[Readers]:
        """All the layers that ran, in that order."""
        groups: dict[tuple[str, bool], dict[str, Layer]] = defaultdict(dict)
        origins = {}
        for name, (first_reader, origin) in self._inputs.items():
            layer = self._layers[name]
            key = (first_reader, isinstance(layer, nn.Conv2d))  # a Linear's channels are on another axis
            groups[key][name] = layer
            origins[key] = origin
        return [Readers(layers, origins[key]) for key, layers in groups.items()]

    def suitable_readers(self) -> list[Readers]:
        """Those that suit 8 bits. The others lose too much, or gain no speed."""
        inner = self.readers()[:-1]  # the last writes the model's output
        chosen = [readers for readers in inner if self._suits_8_bits(readers)]
        is_unet = any(isinstance(layer, nn.Conv2d) for readers in chosen for layer in readers.layers.values())
        if is_unet and not ATTENTION_OUTPUTS_IN_UNETS:
            chosen = [readers for readers in chosen if readers.origin.kind is not Kind.ATTENTION]
        if not chosen:
            raise OneDiffError(
                f"No layer of this {type(self._module).__name__} that suits 8 bits ran. "
                "Those are the Linear and Conv2d layers that read a norm, an activation or an attention."
            )
        return chosen

    def _suits_8_bits(self, readers: Readers) -> bool:
        on_stream = readers.origin.from_image or not self._joined_to_image.isdisjoint(readers.layers)
        return on_stream and readers.origin.kind is not Kind.RAW and not readers.grouped

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self._module.register_forward_pre_hook(self._start, with_kwargs=True))
            for name, layer in self._layers.items():
                hooks.enter_context(layer.register_forward_hook(functools.partial(self._note_layer, name)))
            hooks.enter_context(self._module.register_forward_hook(self._finish))
            yield

    def _start(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """The first argument is the image."""
        self._origins.clear()
        named = [kwargs[name] for name in inspect.signature(module.forward).parameters if name in kwargs]
        for image in tensors_in([*args, *named, *kwargs.values()][:1]):
            self._origins[image] = Origin(from_image=True)

    def _finish(self, *_: object) -> None:
        self._finished = True

    def _note_layer(self, name: str, layer: Layer, args: tuple[Tensor, ...], output: Tensor) -> None:
        if self._finished or not args:
            return
        origin = self._origin(args[0])
        self._inputs.setdefault(name, (self._first_readers.setdefault(args[0], name), origin))
        self._origins[output] = Origin(Kind.RAW, origin.from_image, name)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self._finished:
            op = getattr(func, "__name__", "").partition(".")[0].strip("_")  # `add_` and `__add__` are `add`
            self._note_op(op, args, kwargs, tensors_in(args[0] if op == "setitem" else result))
        return result

    def _note_op(self, op: str, args: Args, kwargs: Kwargs, results: list[Tensor]) -> None:
        if not results:
            return
        operands = [self._origin(x) for x in tensors_in((args, kwargs))]
        if not operands:
            return
        origin = origin_of_result(op, operands, args, kwargs)
        if op in ("cat", "concat") and origin.from_image:
            self._joined_to_image |= {operand.layer for operand in operands if operand.layer}
        for result in results:
            self._origins[result] = origin

    def _origin(self, x: Tensor) -> Origin:
        return self._origins.get(x, Origin())


def tensors_in(values: object) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor)]

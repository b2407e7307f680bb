"""The weights that a module's programs were given, and the checks that those are still right."""

import weakref
from collections.abc import Collection

import torch
from torch import Tensor

from onediff_sd.compiler.binder import Binder, Place, places
from onediff_sd.compiler.guards.snapshot import MemorySnapshot
from onediff_sd.compiler.guards.state import State
from onediff_sd.compiler.program import Program
from onediff_sd.compiler.weights import int8_of
from onediff_sd.kernels.checksum import Checksum
from onediff_sd.kernels.int8 import Weight


class Bindings:
    def __init__(self) -> None:
        self._binder = Binder()
        self._places: weakref.WeakKeyDictionary[Program, list[Place]] = weakref.WeakKeyDictionary()
        self._scale = 1.0
        self._last_inputs: list[weakref.ref[Tensor]] = []
        self.start(None)

    def start(self, state: State | None) -> None:
        """The module has changed, so each program must be bound again. Merged copies are kept for that."""
        self._bound: dict[Program, list[Weight]] = {}
        self._copied: dict[int, Tensor] = {}  # the tensors whose contents were copied, by id
        self._checksum: tuple[Checksum, int] | None = None
        self._has_adapters = bool(state and state.adapters)
        self._memory = MemorySnapshot(state) if state else None

    def memory_holds(self) -> bool:
        return self._memory is None or self._memory.holds()

    def has(self, program: Program, adapter_scale: float) -> bool:
        return program in self._bound and (adapter_scale == self._scale or not self._has_adapters)

    def weights(self, program: Program) -> list[Weight]:
        return self._bound[program]

    def bind(self, program: Program, state: State, adapter_scale: float) -> bool:
        """Returns whether the program's weights now lie elsewhere than they last did."""
        if adapter_scale != self._scale and self._has_adapters:
            self._bound = {}
        self._scale = adapter_scale
        self._memory = self._checksum = None  # they hold the memory that weights move out of
        try:
            before = _places_in(state) if self._bound else None
            weights, copied = self._binder.bind(program.slots, state, adapter_scale)
            if before and _places_in(state) != before:
                self._bound = {}
            self._copied |= {id(tensor): tensor for tensor in copied}
        except BaseException:
            self._bound = {}
            raise
        finally:
            self._memory = MemorySnapshot(state, self._copied.values())
        # An 8-bit weight has no alias: every write to it goes through its class.
        if floats := [tensor for tensor in self._copied.values() if tensor.element_size() > 1]:
            checksum = Checksum(floats)
            self._checksum = (checksum, checksum())
        self._bound[program] = weights + program.constants
        last = self._places.get(program)
        self._places[program] = places(weights)
        return self._places[program] != last

    def look_for_unseen_writes(self, inputs: Collection[Tensor], device: torch.device) -> None:
        """A write through an alias, such as a NumPy view, advances no version. A copy of that memory is then stale."""
        if self._checksum is None or not self._begins_an_image(inputs, device):
            return
        checksum, expected = self._checksum
        if checksum() != expected:
            torch.autograd.graph.increment_version(list(self._copied.values()))
            self._bound = {}

    def _begins_an_image(self, inputs: Collection[Tensor], device: torch.device) -> bool:
        """The check waits for the GPU, so it is left out between an image's steps.

        Those pass the same prompt tensor again, while the GPU is still at work on the step before.
        """
        if device.type != "cuda":
            return True
        if torch.cuda.is_current_stream_capturing():
            return False
        repeats = any(earlier() is tensor for earlier in self._last_inputs for tensor in inputs)
        self._last_inputs = [weakref.ref(tensor) for tensor in inputs]
        return not repeats or torch.cuda.current_stream(device).query()


def _places_in(state: State) -> list[Place]:
    return places([int8_of(tensor) or tensor for tensor in state.tensors.values()])

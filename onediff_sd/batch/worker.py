"""An `Engine` that generates rows. It is the same in this process and on Ray, and it writes no file."""

from collections.abc import Sequence

import torch
from PIL import Image

from onediff_sd.batch.rows import Outcome, Row
from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.generation import fingerprints, image_files
from onediff_sd.generation.engine import Engine
from onediff_sd.generation.request import Request

# What a size, a step count or a LoRA can make PyTorch and diffusers raise.
ROW_FAULTS = (OneDiffError, LookupError, RuntimeError, ValueError)


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def settings(self) -> dict[str, object]:
        return fingerprints.of_engine(self.engine)

    def resolve(self, requests: Sequence[Request]) -> list[Request | str]:
        """Each with the model's own values filled in, or why the model cannot do it."""
        resolved: list[Request | str] = []
        for request in requests:
            try:
                resolved.append(self.engine.resolve(request))
            except OneDiffError as error:
                resolved.append(str(error))
        return resolved

    def has_long_prompts(self, requests: Sequence[Request]) -> bool:
        try:
            return any(self.engine.chunk_count(request) > 1 for request in requests)
        except OneDiffError:  # one is past the limit
            return True

    def generate(self, rows: list[Row]) -> list[Image.Image | str]:
        """For each row of a batch, its image or why it has none."""
        try:
            return [images[0] for images in self.engine.generate_batch([row.request for row in rows])]
        except torch.AcceleratorError as error:  # after one of these, no call on the GPU works
            raise OneDiffError(f"The GPU failed at line {rows[0].line}: {error}") from error
        except ROW_FAULTS as error:
            fault = str(error) or type(error).__name__
        if len(rows) == 1:
            return [fault]
        notice_once(f"A batch failed, so its rows are generated one by one: {fault}")
        return [result for row in rows for result in self.generate([row])]


def encode(row: Row, generated: Image.Image | str) -> Outcome:
    """Any thread may call this while another generates."""
    if isinstance(generated, str):
        return Outcome(row.number, error=generated)
    return Outcome(row.number, image_files.encoded(generated))

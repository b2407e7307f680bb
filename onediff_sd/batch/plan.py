"""What each image of a batch's folder is generated from, so that a later run can tell whether it is the same job."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from onediff_sd.batch import first_release
from onediff_sd.batch.rows import Row
from onediff_sd.errors import OneDiffError
from onediff_sd.generation import fingerprints
from onediff_sd.generation.model_options import FILE_OPTIONS
from onediff_sd.generation.request import FIELDS
from onediff_sd.utils.types import JsonObject

VERSION = 2
# Recorded as fingerprints, which would tell a reader nothing.
BY_CONTENTS = (*FILE_OPTIONS, *(field.flag for field in FIELDS.values() if field.kind in ("image", "lora")))

Values = JsonObject


class Plan(NamedTuple):
    version: int
    settings: Values  # of the model
    rows: list[Values]  # the fields of each request that are set

    def encoded(self) -> bytes:
        return json.dumps(self._asdict()).encode()


def make(settings: Values, rows: list[Row]) -> Plan:
    fingerprint = functools.cache(fingerprints.of_request_file)
    return Plan(VERSION, settings, [row.request.described(fingerprint) for row in rows])


def read(path: Path, image_count: int) -> Plan:
    """`image_count` is the highest number among the images beside it."""
    try:
        stored = dict(json.loads(path.read_bytes()))
        version = stored.get("version", first_release.VERSION)
        if version > VERSION:
            raise OneDiffError(f"{path} was written by a later release. Upgrade, or choose another --output.")
        if version == first_release.VERSION:
            stored = first_release.converted(stored)
        plan = Plan(version, dict(stored["settings"]), [dict(row) for row in stored["rows"]])
        if len(plan.rows) < image_count:
            raise LookupError
    except (LookupError, OSError, TypeError, ValueError) as error:
        raise OneDiffError(
            f"{path} is damaged, or does not list all the images beside it. Choose another --output."
        ) from error
    return plan


def changed_setting(old: Plan, new: Plan) -> str | None:
    excused = first_release.new_defaults(old.settings, new.settings) if old.version == first_release.VERSION else ()
    return _difference(old.settings, new.settings, excused)


def changed_field(old: Plan, new: Plan, number: int) -> str | None:
    # With a spacing, the rest of a first release's job can be generated as that release would have.
    excused = ("timestep_spacing",) if old.version == first_release.VERSION else ()
    return _difference(old.rows[number - 1], new.rows[number - 1], excused)


def _difference(old: Values, new: Values, excused: tuple[str, ...]) -> str | None:
    for name in new | old:
        before = old.get(name)
        now = new.get(name)
        if before != now and name not in excused:
            return f"another {name}" if name in BY_CONTENTS else f"{name} {before!r:.80}, not {now!r:.80}"
    return None

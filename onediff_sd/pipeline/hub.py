"""Asks the Hugging Face hub for files, and says why where that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from onediff_sd.errors import OneDiffError, notice_once
from onediff_sd.utils.types import Kwargs

OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
ROOT_CONFIGS = ("model_index.json", "config.json")  # of a pipeline and of a lone model: the first file to be fetched
FAILURES = (errors.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)


def is_repository_id(name: str) -> bool:
    """Whether it has the form owner/name. No request is made."""
    try:
        huggingface_hub.utils.validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return "/" in name and not name.lower().endswith((".safetensors", ".gguf", ".ckpt"))


def file_names(repository: str, **options: Any) -> set[str]:
    """The repository's files, none of which is downloaded. Where the hub does not tell, those in its cache."""
    with explaining_failures(repository):
        try:
            if options.get("local_files_only"):
                raise errors.OfflineModeIsEnabled
            info = huggingface_hub.model_info(
                repository,
                revision=options.get("revision"),
                token=options.get("token"),
                timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT,  # by default it would wait for ever
            )
        except FAILURES as error:
            snapshot = _cached_snapshot(repository, options)
            if snapshot is None:
                raise
            if not isinstance(error, errors.OfflineModeIsEnabled):
                notice_once(f"The hub did not list {repository} ({_status(error)}), so its cached files are used.")
            return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    return {file.rfilename for file in info.siblings or ()}


def download(repository: str, name: str, **options: object) -> Path:
    with explaining_failures(repository):
        return Path(huggingface_hub.hf_hub_download(repository, name, **own_options(options)))


def own_options(options: Kwargs) -> Kwargs:
    """Those of `from_pretrained`'s options that are the hub's."""
    return {name: options[name] for name in OPTIONS if name in options}


@contextmanager
def explaining_failures(repository: str) -> Iterator[None]:
    """The libraries wrap the hub's answer in errors that blame the model's name or the connection."""
    try:
        yield
    except (OSError, ValueError, errors.HTTPError) as error:
        failures = [cause for cause in _causes(error) if isinstance(cause, FAILURES)]
        if not failures:
            raise
        answers = [failure for failure in failures if isinstance(failure, errors.HfHubHTTPError)]
        raise OneDiffError(_explanation(repository, answers[0] if answers else failures[-1])) from error


def _explanation(repository: str, error: BaseException) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated. Accept its terms on its page on the hub, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no such revision on the hub."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"There is no folder {repository}, and no such model could be fetched from the hub. "
            "Check the name; a private model needs `hf auth login`."
        )
    if isinstance(error, errors.HfHubHTTPError):
        if error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            return (
                f"The hub is limiting the rate of requests (HTTP 429), so {repository} could not be fetched. "
                "Try again in a few minutes; `hf auth login` raises the limit."
            )
        cure = "Try again later" if error.response.is_server_error else "Check your token with `hf auth whoami`"
        return f"The hub answered {_status(error)} for {repository}. {cure}."
    if isinstance(error, errors.HTTPError):
        return f"There is no folder {repository}, and the hub cannot be reached ({error}). Check the network."
    return f"There is no folder {repository}, the hub's cache does not hold it all, and downloads are turned off."


def _status(error: BaseException) -> str:
    return f"HTTP {error.response.status_code}" if isinstance(error, errors.HfHubHTTPError) else "no connection"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _cached_snapshot(repository: str, options: Kwargs) -> Path | None:
    for name in ROOT_CONFIGS:
        path = huggingface_hub.try_to_load_from_cache(
            repository, name, options.get("cache_dir"), options.get("revision")
        )
        if isinstance(path, str):
            return Path(path).parent
    return None

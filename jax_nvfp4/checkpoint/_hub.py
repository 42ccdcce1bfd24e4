"""Downloads a model's files from the Hugging Face Hub, or finds them in its cache."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")


def pinned(name: str, snapshot: Path) -> str:
    """Returns the name of the very commit that `download` put in `snapshot`."""
    return f"{name.partition('@')[0]}@{snapshot.name}"


def download(name: str, patterns: Iterable[str]) -> Path:
    """Fetches the files of `owner/name[@revision]` that match a pattern, and returns their folder.

    If the Hub cannot be reached, this returns what the cache holds, whichever tool filled it.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        """Shows nothing for files that are already in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": 2})

    repo, _, revision = name.partition("@")
    unreachable = _connection_error(repo, revision or None)
    try:
        return Path(
            snapshot_download(
                repo,
                revision=revision or None,
                allow_patterns=list(patterns),
                local_files_only=unreachable is not None,
                tqdm_class=DelayedBar,
            )
        )
    except Exception as error:  # The HTTP client's errors, timeouts among them, are no OSErrors.
        if snapshot := getattr(error, "snapshot_path", None):
            warnings.warn(f"Using {name} as it is cached. {error}", stacklevel=2)
            return Path(snapshot)
        cause = unreachable or error
        raise OSError(
            f"{name} is not a folder here, and downloading it failed: {type(cause).__name__}: {cause}"
        ) from error


def _connection_error(repo: str, revision: str | None) -> Exception | None:
    """Asks the Hub with a timeout, since `snapshot_download` waits for its first answer without one."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.errors import HfHubHTTPError

    try:
        HfApi().model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except HfHubHTTPError:
        return None  # It answered, and `snapshot_download` knows what each status means.
    except Exception as error:
        return error
    return None

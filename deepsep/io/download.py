"""Resumable HTTP downloads."""

import os
import shutil
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import filelock
import requests
import urllib3
from tqdm import tqdm

from deepsep.io.files import wrap_input_errors
from deepsep.runtime.errors import InputError

_TIMEOUT_SECONDS = 60


def download_file(
    url: str, path: Path, find_defect: Callable[[Path], str | None], *, progress: bool
) -> None:
    """Download `url` to `path`, resuming an interrupted download of the same file.

    The partial download is stored in the directory `.NAME.download` beside `path`.

    Parameters
    ----------
    find_defect
        Returns the reason why a complete download is not the expected file, or None. A defective
        download is deleted, and never appears at `path`.
    """
    state_directory = path.with_name(f".{path.name}.download")
    partial_path = state_directory / "content"
    manual_fix = f"Alternatively, download {path.name} manually into {path.parent}."
    with wrap_input_errors(path), filelock.FileLock(state_directory / "lock"):
        try:
            if path.exists() and not find_defect(path):  # completed by a concurrent process
                return
            _append_remaining_bytes(url, partial_path, progress=progress)
            if defect := find_defect(partial_path):
                partial_path.unlink()
                raise InputError(f"the download from {url} was discarded: {defect}. {manual_fix}")
            with partial_path.open("rb") as file:
                os.fsync(file.fileno())
            partial_path.replace(path)
        except requests.HTTPError as error:
            raise InputError(
                f"{error}. The file may have moved; --mirror selects another server. {manual_fix}"
            ) from error
        except (requests.ConnectionError, requests.Timeout) as error:
            raise InputError(
                f"{url} cannot be reached. If this machine is offline, run the same command on a "
                "connected one, with --out set to a shared directory. To use a proxy, set "
                f"HTTPS_PROXY. {manual_fix}"
            ) from error
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise InputError(
                f"the download of {url} failed: {error}. Run again to resume."
            ) from error
        finally:
            if not partial_path.exists():
                shutil.rmtree(state_directory, ignore_errors=True)


def _append_remaining_bytes(url: str, partial_path: Path, *, progress: bool) -> None:
    """Complete `partial_path` with a range request.

    A server that ignores ranges, or whose file no longer matches the `If-Range` validator, sends
    the whole file with status 200 (RFC 9110, sections 13.1.5 and 14.2), which replaces the content.
    """
    validator_path = partial_path.with_name("validator")
    offset = partial_path.stat().st_size if partial_path.exists() else 0
    headers = {"Accept-Encoding": "identity"}
    if offset:
        headers["Range"] = f"bytes={offset}-"
        if validator := validator_path.read_text():
            headers["If-Range"] = validator
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if offset and response.status_code == HTTPStatus.RANGE_NOT_SATISFIABLE:
            return
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            offset = 0
            partial_path.write_bytes(b"")
            etag = response.headers.get("ETag", "")
            is_strong = etag.startswith('"')  # If-Range forbids a weak ETag
            validator_path.write_text(
                etag if is_strong else response.headers.get("Last-Modified", "")
            )
        length = response.raw.length_remaining
        total = None if length is None else offset + length
        with (
            partial_path.open("ab") as file,
            tqdm.wrapattr(file, "write", total, initial=offset, disable=not progress) as sink,
        ):
            shutil.copyfileobj(response.raw, sink)

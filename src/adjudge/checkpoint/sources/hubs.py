"""The model hubs. Their libraries are imported on first use, because a local folder needs neither."""

import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from adjudge.checkpoint.cache import cache_root
from adjudge.errors import DownloadError, first_line

_PARALLEL_FILES = 8


@dataclass(frozen=True)
class Listing:
    """The files of a repository at one commit."""

    repo: str
    files: frozenset[str]
    commit: str | None = None  # None where the hub does not say


class Hub(Protocol):
    def cached_copies(self, repo: str) -> list[Path]:
        """Local folders that may hold the repository's files, the newest first. Touches no network."""

    def list_files(self, repo: str) -> Listing: ...

    def download(self, listing: Listing, files: list[str], replace: bool = False) -> Path:
        """Fetch the files, with progress on stderr, and return the local folder. `replace` distrusts the cache."""

    def mark_newest(self, listing: Listing) -> None:
        """Put the listing's copy first among the cached ones, once a model in it is whole."""


def current_hub(revision: str | None = None) -> Hub:
    """A `revision` is one of Hugging Face's. ModelScope's copies have other commits, so it gives its newest."""
    switches = (os.environ.get(name, "") for name in ("ADJUDGE_USE_MODELSCOPE", "VERDICT_USE_MODELSCOPE"))
    return ModelScope() if any(value.lower() in ("1", "true") for value in switches) else HuggingFace(revision)


@dataclass(frozen=True)
class HuggingFace:
    revision: str | None

    def cached_copies(self, repo: str) -> list[Path]:
        folder = self._folder(repo)
        reference = folder / "refs" / (self.revision or "main")
        newest = reference.read_text().strip() if reference.is_file() else self.revision
        if self.revision:
            return [folder / "snapshots" / str(newest)]
        # Older snapshots count too: pulling one variant at a new revision must not hide the others.
        return sorted(folder.glob("snapshots/*"), key=lambda path: (path.name != newest, -path.stat().st_mtime))

    def list_files(self, repo: str) -> Listing:
        from huggingface_hub import constants, model_info

        # `list_repo_files` has no timeout, and retries a hub that is not there for over 20 seconds.
        with _explained("Hugging Face", repo, "HF_TOKEN", "HF_ENDPOINT"):
            info = model_info(repo, revision=self.revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        return Listing(repo, frozenset(sibling.rfilename for sibling in info.siblings or ()), info.sha)

    def download(self, listing: Listing, files: list[str], replace: bool = False) -> Path:
        """Fetch file by file, because `snapshot_download` needs a tree listing that some mirrors do not serve."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import tqdm

        repo, revision = listing.repo, listing.commit or self.revision

        def fetch(name: str) -> Path:
            with _explained("Hugging Face", repo, "HF_TOKEN", "HF_ENDPOINT", name):
                path = Path(hf_hub_download(repo, name, revision=revision, force_download=replace))
            return path.parents[name.count("/")]

        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            roots = set(tqdm(pool.map(fetch, files), desc=f"Fetching {repo}", total=len(files), unit="file"))
        if len(roots) > 1:
            raise DownloadError(f"Hugging Face sent files of {repo} from different commits; try again")
        return roots.pop()

    def mark_newest(self, listing: Listing) -> None:
        """The library records which commit a branch is at only when it is asked for the branch."""
        if listing.commit in (None, self.revision):
            return
        reference = self._folder(listing.repo) / "refs" / (self.revision or "main")
        draft = self._folder(listing.repo) / f".ref-{uuid.uuid4().hex}"
        with suppress(OSError):  # a read-only cache may hold the model already
            reference.parent.mkdir(exist_ok=True)
            draft.write_text(str(listing.commit))
            draft.replace(reference)

    @staticmethod
    def _folder(repo: str) -> Path:
        from huggingface_hub.constants import HF_HUB_CACHE

        return Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


class ModelScope:
    def cached_copies(self, repo: str) -> list[Path]:
        return [cache_root() / "modelscope" / repo]

    def list_files(self, repo: str) -> Listing:
        try:
            from modelscope.hub.api import HubApi
        except ImportError as error:
            raise DownloadError("ModelScope needs adjudge's extra `modelscope`; install it with that extra") from error

        with _explained("ModelScope", repo, "MODELSCOPE_API_TOKEN", "MODELSCOPE_ENDPOINT"):
            entries = HubApi(token=self._token()).get_model_files(repo)
        return Listing(repo, frozenset(entry["Path"] for entry in entries))

    def download(self, listing: Listing, files: list[str], replace: bool = False) -> Path:
        """This library checks its cache against the hub's digests, so `replace` has nothing to add."""
        from modelscope.hub.snapshot_download import snapshot_download

        (folder,) = self.cached_copies(listing.repo)
        what = files[0] if len(files) == 1 else "a file"
        with _explained("ModelScope", listing.repo, "MODELSCOPE_API_TOKEN", "MODELSCOPE_ENDPOINT", what):
            snapshot_download(listing.repo, allow_patterns=files, local_dir=str(folder), token=self._token())
        return folder

    def mark_newest(self, listing: Listing) -> None:
        """There is only one copy."""

    @staticmethod
    def _token() -> str | None:
        return os.environ.get("MODELSCOPE_API_TOKEN") or None


@contextmanager
def _explained(hub: str, repo: str, token_variable: str, endpoint_variable: str, file: str = "") -> Iterator[None]:
    """Turn a library's error into one line. `file` is what is being fetched, and is empty for the listing.

    The libraries report a refusal as a connection problem; the chain of causes tells them apart.
    """
    try:
        yield
    except Exception as error:
        causes = list(_causes(error))
        kinds = " ".join(type(cause).__name__ for cause in causes)
        # Some errors have a response, others only its status.
        carriers = (carrier for cause in causes for carrier in (getattr(cause, "response", None), cause))
        statuses = (getattr(carrier, "status_code", None) for carrier in carriers)
        status = next(filter(None, statuses), None)
        if "Gated" in kinds:
            message = f"{repo} is gated on {hub}; accept its terms there and set {token_variable}"
        elif "RevisionNotFound" in kinds:
            message = f"{hub} no longer has the revision of {repo} that is asked for; use a local copy of it"
        elif status == 401 and os.environ.get(token_variable) and "NotFound" not in kinds:
            message = f"{hub} did not accept the token for {repo}; correct or unset {token_variable}"
        elif status == 404 and file:
            message = f"{hub} lists {file} of {repo} but does not have it; try again later, or set {endpoint_variable}"
        elif status in (401, 404):
            message = f"{hub} has no model {repo}; check the name, or set {token_variable} if it is private"
        elif status == 403:
            message = f"{hub} refused {repo}; check {token_variable} and any proxy, or use a local folder"
        elif status is not None and (status == 429 or status >= 500):
            message = f"{hub} did not deliver {repo}; try again later, or set {endpoint_variable}"
        elif "Offline" in kinds:
            message = f"{repo} cannot be downloaded while HF_HUB_OFFLINE is set; unset it and run `adjudge pull {repo}`"
        elif status is None and any(word in kinds for word in ("Connect", "Timeout", "Network")):
            message = f"{hub} cannot be reached to download {repo}; check the network or {endpoint_variable}"
        else:
            message = f"downloading {repo} from {hub} failed: {first_line(error)}"
        if status is not None:
            message += f" (HTTP {status} for {_request(causes) or file or 'the list of files'})"
        raise DownloadError(message) from error


def _request(causes: list[BaseException]) -> str | None:
    """The method and address of the request that failed, without the parts that may hold a password or a signature."""
    for cause in causes:
        request = getattr(getattr(cause, "response", None), "request", None)
        if request is not None:
            url = urlsplit(str(request.url))
            return f"{request.method} {url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # ModelScope gathers the errors of a download's files instead of chaining one.
        error = error.__cause__ or next(iter(getattr(error, "failed_files", {}).values()), None)

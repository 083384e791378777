"""The model hubs. Their libraries are imported on first use, because a local folder needs neither."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from adjudge.checkpoint.cache import cache_root
from adjudge.checkpoint.sources.hub_errors import explained, http_status
from adjudge.checkpoint.sources.listings import Listing, read_listing, write_if_possible, write_listing
from adjudge.errors import DownloadError

_PARALLEL_FILES = 8
_SHORT_COMMIT = re.compile("[0-9a-f]{7,39}")


class Hub(Protocol):
    def cached_copies(self, repo: str) -> list[Path]:
        """Local folders that may hold the repository's files, the newest first. Touches no network."""

    def commit_of(self, repo: str, path: Path) -> str | None:
        """The commit that a path in a cached copy belongs to, if the hub has commits."""

    def kept_listing(self, repo: str, copy: Path) -> Listing | None:
        """What the repository held when the cached copy was made, if that is on record. Touches no network."""

    def keep_listing(self, listing: Listing, copy: Path) -> None:
        """Put on record what `kept_listing` returns."""

    def list_files(self, repo: str, copy: Path | None = None) -> Listing:
        """List the newest commit, or that of a cached `copy` if the hub still lists it."""

    def read_start(self, listing: Listing, file: str, size: int) -> bytes:
        """A file's first bytes. Empty if they cannot be had without the rest."""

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
            exact = folder / "snapshots" / str(newest)
            abbreviated = list(folder.glob(f"snapshots/{newest}*")) if _SHORT_COMMIT.fullmatch(str(newest)) else []
            return abbreviated if len(abbreviated) == 1 else [exact]
        # Older snapshots count too: pulling one variant at a new revision must not hide the others.
        copies = [path for path in folder.glob("snapshots/*") if path.name == newest or not pin_mark(path).exists()]
        return sorted(copies, key=lambda path: (path.name != newest, -path.stat().st_mtime))

    def commit_of(self, repo: str, path: Path) -> str | None:
        return next((copy.name for copy in (path, *path.parents) if copy.parent.name == "snapshots"), None)

    def kept_listing(self, repo: str, copy: Path) -> Listing | None:
        """Recent versions of `snapshot_download` keep a listing too, under `trees`."""
        for keeper in "adjudge", "trees":
            files = read_listing(self._folder(repo) / keeper / f"{copy.name}.json")
            if files:
                return Listing(repo, files, copy.name)
        return None

    def keep_listing(self, listing: Listing, copy: Path) -> None:
        """It lies in the repository's folder, so that it is moved and deleted with the copy."""
        write_listing(self._folder(listing.repo) / "adjudge" / f"{copy.name}.json", listing.files)

    def list_files(self, repo: str, copy: Path | None = None) -> Listing:
        revision = self.revision if copy is None else copy.name
        try:
            return self._list(repo, revision)
        except DownloadError as error:
            if revision is None or http_status(error) != 404:
                raise
            newest = self._list(repo, None)  # some mirrors list nothing else, not even the same commit by its id
            if self.revision not in (None, "main") and not self._names_commit(newest.commit):
                raise
            return newest

    def read_start(self, listing: Listing, file: str, size: int) -> bytes:
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(listing.repo, file, revision=listing.commit or self.revision)
        headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            suppress(DownloadError),  # the download that follows retries, and reports what lasts
            self._explained(listing.repo, file),
            get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response,
        ):
            response.raise_for_status()
            return next(response.iter_bytes(size), b"")
        return b""

    def download(self, listing: Listing, files: list[str], replace: bool = False) -> Path:
        """Fetch file by file, because `snapshot_download` needs a tree listing that some mirrors do not serve."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import tqdm

        repo, revision = listing.repo, listing.commit or self.revision

        if listing.commit is not None:
            self._mark_pinned(self._folder(repo) / "snapshots" / listing.commit)

        def fetch(name: str) -> Path:
            with self._explained(repo, name):
                path = Path(hf_hub_download(repo, name, revision=revision, force_download=replace))
            return path.parents[name.count("/")]

        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            # A lone file is fetched in this thread, where Ctrl-C stops it at once.
            fetched = pool.map(fetch, files) if len(files) > 1 else map(fetch, files)
            progress = tqdm(fetched, desc=f"Fetching {repo}", total=len(files))  # type: ignore[no-untyped-call]
            roots: set[Path] = set(progress)
        if len(roots) > 1:
            raise DownloadError(f"Hugging Face sent files of {repo} from different commits; try again")
        return roots.pop()

    def mark_newest(self, listing: Listing) -> None:
        """The library records which commit a branch is at only when it is asked for the branch."""
        if listing.commit is not None and not self._names_commit(listing.commit):
            reference = self._folder(listing.repo) / "refs" / (self.revision or "main")
            with suppress(OSError):
                reference.parent.mkdir(parents=True, exist_ok=True)
            write_if_possible(reference, listing.commit.encode())

    def _mark_pinned(self, copy: Path) -> None:
        """Keep a copy that only a pin asked for from standing in for the newest, which may be another model."""
        with suppress(OSError):
            if self.revision in (None, "main"):
                pin_mark(copy).unlink(missing_ok=True)
            elif not copy.exists():
                pin_mark(copy).parent.mkdir(parents=True, exist_ok=True)
                pin_mark(copy).touch()

    def _names_commit(self, commit: str | None) -> bool:
        """Whether the revision is that commit's id, whole or abbreviated."""
        revision = self.revision or ""
        return commit == revision or bool(_SHORT_COMMIT.fullmatch(revision) and (commit or "").startswith(revision))

    def _list(self, repo: str, revision: str | None) -> Listing:
        from huggingface_hub import constants, model_info

        # `list_repo_files` has no timeout, and retries a hub that is not there for over 20 seconds.
        with self._explained(repo):
            info = model_info(repo, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        return Listing(repo, frozenset(sibling.rfilename for sibling in info.siblings or ()), info.sha)

    @staticmethod
    def _explained(repo: str, file: str = "") -> AbstractContextManager[None]:
        return explained("Hugging Face", repo, "HF_TOKEN", "HF_ENDPOINT", file)

    @staticmethod
    def _folder(repo: str) -> Path:
        from huggingface_hub.constants import HF_HUB_CACHE

        return Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def pin_mark(copy: Path) -> Path:
    """Return the empty file that marks a copy which only a pinned source has asked for."""
    return copy.parent.with_name("adjudge") / f"{copy.name}.pinned"


class ModelScope:
    _LISTING = ".adjudge-listing"

    def cached_copies(self, repo: str) -> list[Path]:
        return [cache_root() / "modelscope" / repo]

    def commit_of(self, repo: str, path: Path) -> str | None:
        return None

    def kept_listing(self, repo: str, copy: Path) -> Listing | None:
        files = read_listing(copy / self._LISTING)
        return Listing(repo, files) if files else None

    def keep_listing(self, listing: Listing, copy: Path) -> None:
        write_listing(copy / self._LISTING, listing.files)

    def list_files(self, repo: str, copy: Path | None = None) -> Listing:
        try:
            from modelscope.hub.api import HubApi
        except ImportError as error:
            raise DownloadError("ModelScope needs adjudge's extra `modelscope`; install it with that extra") from error

        with explained("ModelScope", repo, "MODELSCOPE_API_TOKEN", "MODELSCOPE_ENDPOINT"):
            entries = HubApi(token=self._token()).get_model_files(repo)
        return Listing(repo, frozenset(entry["Path"] for entry in entries))

    def read_start(self, listing: Listing, file: str, size: int) -> bytes:
        """This library fetches only whole files."""
        return b""

    def download(self, listing: Listing, files: list[str], replace: bool = False) -> Path:
        """This library checks its cache against the hub's digests, so `replace` has nothing to add."""
        from modelscope.hub.snapshot_download import snapshot_download

        (folder,) = self.cached_copies(listing.repo)
        what = files[0] if len(files) == 1 else "a file"
        with explained("ModelScope", listing.repo, "MODELSCOPE_API_TOKEN", "MODELSCOPE_ENDPOINT", what):
            snapshot_download(listing.repo, allow_patterns=files, local_dir=str(folder), token=self._token())
        return folder

    def mark_newest(self, listing: Listing) -> None:
        """There is only one copy."""

    @staticmethod
    def _token() -> str | None:
        return os.environ.get("MODELSCOPE_API_TOKEN") or None

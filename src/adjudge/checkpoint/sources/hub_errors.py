"""The errors of the hubs' libraries, as one line that names the cause and the fix."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from adjudge.errors import DownloadError, first_line


@contextmanager
def explained(hub: str, repo: str, token_variable: str, endpoint_variable: str, file: str = "") -> Iterator[None]:
    """Turn a library's error into one line. `file` is what is being fetched, and is empty for the listing.

    The libraries report a refusal as a connection problem; the chain of causes tells them apart.
    """
    try:
        yield
    except Exception as error:
        causes = list(_causes(error))
        kinds = " ".join(type(cause).__name__ for cause in causes)
        status, request = http_status(error), _request(causes)
        if "Gated" in kinds:
            message = f"{repo} is gated on {hub}; accept its terms there and set {token_variable}"
        elif "RevisionNotFound" in kinds or (status == 404 and "NotFound" not in kinds and "/revision/" in request):
            message = f"{hub} does not have the revision of {repo} that is asked for; check it, or use a local copy"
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
            message += f" (HTTP {status} for {request or file or 'the list of files'})"
        raise DownloadError(message) from error


def http_status(error: BaseException) -> int | None:
    """The status with which a hub declined. Some errors have a response, and others only its status."""
    carriers = (carrier for cause in _causes(error) for carrier in (getattr(cause, "response", None), cause))
    return next(filter(None, (getattr(carrier, "status_code", None) for carrier in carriers)), None)


def _request(causes: list[BaseException]) -> str:
    """The method and address of the request that failed, without the parts that may hold a password or a signature."""
    for cause in causes:
        request = getattr(getattr(cause, "response", None), "request", None)
        if request is not None:
            url = urlsplit(str(request.url))
            return f"{request.method} {url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    return ""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # ModelScope gathers the errors of a download's files instead of chaining one.
        error = error.__cause__ or next(iter(getattr(error, "failed_files", {}).values()), None)

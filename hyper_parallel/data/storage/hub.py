"""The hub's file system, held to one commit of each repository."""

from typing import Any

from hyper_parallel.data.logger import logger


class PinnedHub:
    """The part of a file system that `ObjectStore` uses.

    The hub's own remembers every listing but reads from a branch's latest commit, so a push would change the bytes
    under an unchanged size and version. `commits` has the commit that each branch was at when it was first named.
    """

    def __init__(self, system: Any, commits: dict[str, str]) -> None:
        self._system, self._commits = system, commits

    def info(self, path: str) -> Any:
        return self._system.info(self._pinned(path), refresh=_is_bucket(path))

    def ls(self, path: str, detail: bool) -> Any:
        return self._system.ls(self._pinned(path), detail=detail, refresh=_is_bucket(path))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        # Its default cache adds 5 MiB to each range.
        return bytes(self._system.cat_file(self._pinned(path), start=start, end=end, cache_type="none"))

    def put_file(self, local_path: str, path: str) -> None:
        self._system.put_file(local_path, path)
        self._commits.pop(self._system.resolve_path(path).root, None)  # so that the writer finds what it wrote

    def _pinned(self, path: str) -> str:
        if _is_bucket(path):
            return path
        place = self._system.resolve_path(path)
        if place.root not in self._commits:
            found = self._system._api.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision)
            if self._commits.setdefault(place.root, found.sha) != place.revision:
                logger.info("Reading hf://%s at commit %s.", place.root, self._commits[place.root])
        return f"{place.root.partition('@')[0]}@{self._commits[place.root]}/{place.path}".rstrip("/")


def _is_bucket(path: str) -> bool:
    """A bucket has no commits. It is asked anew each time, and so checked after each read like any other store."""
    return path.startswith("buckets/")

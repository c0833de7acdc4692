"""The calls to fsspec, as a helper process makes them."""

import errno
import os
import posixpath
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from turret.checkpoint.places import Url
from turret.errors import TurretError, import_extra

_CACHES = {"simplecache", "filecache", "blockcache", "cached"}
_BUCKETS = {"s3", "s3a", "gs", "gcs"}
_WRITTEN_IN_PLACE = {"file", "sftp", "ssh", "ftp"}  # where a reader can see a half-written file
_DRAFT = ".uploading"
_LASTING = (PermissionError, ValueError, TypeError, ImportError, NotImplementedError)


class Answer(NamedTuple):
    value: Any = None
    failure: Literal["missing", "lasting", "passing", "silent"] | None = None
    text: str = ""


def _protocols(url: Url) -> list[str]:
    return [link.partition("://")[0] for link in re.split(r"::(?=\w+(?:://|::))", url)]


def _system_class(url: Url, protocol: str) -> Any:
    if protocol in ("s3", "s3a"):
        import_extra("s3fs", url, "s3", "s3fs")
    fsspec = import_extra("fsspec", url, "remote", "fsspec")
    try:
        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        raise TurretError(f"{url} needs a package that is not installed. {error}") from error
    except ValueError:
        raise TurretError(
            f"fsspec knows no `{protocol}://`, so {url} cannot be opened. Correct it, or install the package for it."
        ) from None


def check(url: Url) -> None:
    """Refuse a URL that cannot work, without using the network."""
    for protocol in _protocols(url):
        if protocol in _CACHES:
            raise TurretError(
                f"`{protocol}::` would show an old state of {url}. Leave it out: Turret keeps a local copy itself."
            )
        _system_class(url, protocol)
        if protocol in _BUCKETS and f"{protocol}://***@" in url:
            raise TurretError(
                f"{url} holds credentials, which `{protocol}://` does not take. Put them in the environment."
            )
    if url.endswith("://"):
        raise TurretError(f"{url} names no place. Add one, as in s3://bucket/runs/first.")


def needs_this_process(url: Url) -> bool:
    """Whether the file system is in this process's memory, or has been registered by its code."""
    from fsspec.registry import known_implementations

    for protocol in _protocols(url):
        package = known_implementations.get(protocol, {}).get("class", "").partition(".")[0]
        if protocol == "memory" or _system_class(url, protocol).__module__.partition(".")[0] != package:
            return True
    return False


class Operations:
    """Carries out a `Store`'s requests through fsspec. Names are relative to the URL, which is itself called ""."""

    def __init__(self, url: Url) -> None:
        import fsspec

        self._url = url
        self._settings = dict(fsspec.config.conf)
        self._classes = [_system_class(url, protocol) for protocol in _protocols(url)]  # unpickling imports them
        self._system: Any = None
        self._root = ""

    def __call__(self, request: tuple[Any, ...], tick: Callable[[], None]) -> Answer:
        method, name, *arguments = request
        self._tick = tick
        try:
            if self._system is None:
                self._connect()
            self._system.invalidate_cache()  # a remembered listing would hide what others have written
            return Answer(getattr(self, method)(self._path(name), *arguments))
        except Exception as error:  # each file system has errors of its own
            text = self._url.scrubbed(f"{type(error).__name__}: {error}").rstrip(".: ")
            if isinstance(error, FileNotFoundError | NotADirectoryError) and not _has_other_cause(error):
                return Answer(None, "missing", text)
            self._system = None  # the connection may be broken, or the credentials renewed
            is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
            lasts = is_full or isinstance(error, _LASTING) or re.search("Credentials|Validation", type(error).__name__)
            return Answer(None, "lasting" if lasts else "passing", text)

    def _connect(self) -> None:
        import fsspec

        for protocol, settings in self._settings.items():
            fsspec.config.conf.setdefault(protocol, settings)
        system, root = fsspec.core.url_to_fs(self._url.whole, skip_instance_cache=True)
        self._system, self._root = system, root.rstrip("/") or root
        self._kinds = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)

    def _path(self, name: str) -> str:
        path = self._root
        for part in filter(None, name.split("/")):
            path = posixpath.dirname(path) if part == ".." else posixpath.join(path, part)
        return path

    def _progress(self) -> Any:
        from fsspec.callbacks import Callback

        return Callback(hooks={"tick": lambda *_, **__: self._tick()})

    def is_file(self, path: str) -> bool:
        return self._system.info(path)["type"] == "file"  # `isfile` would take any failure for a no

    def sizes(self, path: str) -> dict[str, int]:
        """Return the size of each file below `path`, by its relative name."""
        start = path.strip("/")
        found = self._system.find(path, detail=True).values() if self._kinds & _BUCKETS else self._walk(path)
        sizes = {}
        for entry in found:
            name = entry["name"].lstrip("/")
            if start and not name.startswith(f"{start}/"):
                continue
            name = name[len(start) :].removeprefix("/")
            if entry["type"] == "file" and not {"", ".", ".."} & set(name.split("/")):
                sizes[name] = entry["size"]
        return sizes

    def folders(self, path: str) -> list[str]:
        entries = self._system.ls(path, detail=True)
        return sorted(posixpath.basename(e["name"].rstrip("/")) for e in entries if e["type"] == "directory")

    def _walk(self, path: str) -> list[dict[str, Any]]:
        """List all entries below `path`. fsspec's own `find` treats a folder that it fails to list as empty."""
        self._tick()
        try:
            entries = self._system.ls(path, detail=True)
        except FileNotFoundError as error:
            if _has_other_cause(error):
                raise
            return []
        folders = [e["name"] for e in entries if e["type"] == "directory" and e["name"].strip("/") != path.strip("/")]
        return [*entries, *(entry for folder in folders for entry in self._walk(folder))]

    def read(self, path: str) -> bytes:
        return self._system.cat_file(path)

    def get(self, path: str, local: str) -> bool:
        self._system.get_file(path, local, callback=self._progress())
        return os.path.isfile(local)

    def write(self, path: str, content: bytes) -> None:
        self._create(path, lambda target: self._system.pipe_file(target, content))

    def put(self, path: str, local: str) -> None:
        self._create(path, lambda target: self._system.put_file(local, target, callback=self._progress()))

    def _create(self, path: str, send: Callable[[str], None]) -> None:
        if not self._system.async_impl:  # object stores have no folders, and s3fs would make a bucket
            self._system.makedirs(posixpath.dirname(path), exist_ok=True)
        if self._kinds & _WRITTEN_IN_PLACE:
            send(path + _DRAFT)
            self._system.mv(path + _DRAFT, path)
        else:
            send(path)

    def delete(self, path: str) -> None:
        self._system.rm_file(path)

    def delete_folder(self, path: str) -> None:
        """Delete a folder if it is empty, on file systems that have folders."""
        if not self._system.async_impl and not self._system.ls(path):
            self._system.rmdir(path)


def is_draft(name: str) -> bool:
    """Whether this file is the leftover of an interrupted upload."""
    return name.endswith(_DRAFT)


def _has_other_cause(error: OSError) -> bool:
    """Whether a "not found" hides another failure: over HTTP, fsspec says that of a server that it cannot reach."""
    cause = error.__cause__
    is_http = type(cause).__module__.startswith("aiohttp") or isinstance(cause, ConnectionError | TimeoutError)
    return is_http and getattr(cause, "status", None) != 404

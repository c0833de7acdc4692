"""Where a run is: at a path, or at a URL whose credentials stay out of every message."""

import os
import re
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from turret.errors import TurretError

_SCHEME = r"[A-Za-z][\w+.-]+"
_UP_TO_AT = r"(?:(?!::\w+://).)*(?=@)"
_SURE = re.compile(
    rf"(?<=://)[^/:]*:(?!\d+/|:\w+://){_UP_TO_AT}"  # a user and a password, which may hold a slash
    r"|(?:(?<=http://)|(?<=https://))[^/]*(?=@)"  # a token
    r"|(?<=\?).*",  # a signature
    re.DOTALL,
)
# In "ann:7/x@host", a password begins with digits and a slash. It could also be a host, a port and a path with an "@".
_CREDENTIALS = re.compile(rf"(?<=://)[^/:@]*:\d+/{_UP_TO_AT}|{_SURE.pattern}", re.DOTALL)


def _without(credentials: re.Pattern[str], url: str) -> str:
    return re.sub(r"(?<=[^:/])/+$", "", credentials.sub("***", url))


class Url(str):
    """A URL whose string value has `***` in place of its credentials. `whole` is the original URL.

    >>> Url("sftp://ann:sesame@host/runs/a/")
    'sftp://***@host/runs/a'
    """

    whole: str

    def __new__(cls, whole: str) -> Self:
        url = super().__new__(cls, _without(_CREDENTIALS, whole))
        url.whole = whole
        return url

    @property
    def identity(self) -> str:
        """What tells this place from another. It keeps text that may be a path or a password, so never show it."""
        return _without(_SURE, self.whole)

    def scrubbed(self, text: str) -> str:
        """Remove this URL's credentials from `text`, such as another library's error message."""
        for found in _CREDENTIALS.findall(self.whole):
            parts = [found, found.partition(":")[2], *(part for part in re.split("[:/&=]", found) if len(part) > 7)]
            for part in filter(None, parts):
                text = text.replace(part, "***").replace(unquote(part), "***").replace(quote(part, ""), "***")
        return text


def guarded(text: str) -> str:
    """Return `text` as a `Url` if it is a URL, and otherwise unchanged."""
    is_url = re.match(rf"({_SCHEME}::)*{_SCHEME}://", text)
    return Url(text) if is_url and not isinstance(text, Url) else text


def place(name: str, value: str | os.PathLike[str]) -> Path | Url:
    """Convert `value`, the argument called `name`, to a URL or an absolute path."""
    text = guarded(os.fspath(value))
    if isinstance(text, Url):
        local = re.fullmatch("(?:file|local)://(.*)", text.whole)
        return Path(local[1]).expanduser().absolute() if local else text
    if re.match(rf"{_SCHEME}(::.*)?:/", text):
        raise TurretError(
            f"`{name}` is the URL {Url(re.sub(':/(?!/)', '://', text))!r} with one slash for two, as `Path` makes it. "
            "Pass the URL as a string."
        )
    return Path(text).expanduser().absolute()


def local_folder(name: str, value: str | os.PathLike[str]) -> Path:
    """Convert `value`, the argument called `name`, to an absolute path. A URL is refused."""
    if isinstance(found := place(name, value), Url):
        raise TurretError(
            f"`{name}` is the URL {found!r}, but it has to be a local folder. With a URL as `run_dir`, all that is "
            "written below `trainer.run_dir` is uploaded."
        )
    return found

"""Local paths, buckets, HTTP and the hub behind one interface. No other module makes a remote request.

- A failed request is repeated for long enough to outlast an outage, and then raises `StorageError`.
- A failed request is never taken for an empty folder or a missing file.
- Only `glob` takes a pattern. Everywhere else, `model[1]` is a name.
- The parts of a file that are read one after another come from one version of it.

A bucket cannot rename, append or lock. So files are written once, files that grow are kept in a local folder and
uploaded whole, and a job claims a folder by writing its name there.
"""

from torchtitan_packing.storage.claims import check_claim, claim
from torchtitan_packing.storage.downloads import default_cache, downloaded, from_hub
from torchtitan_packing.storage.folders import UNFINISHED, mark, move, new_folder, remove
from torchtitan_packing.storage.listing import files_in, files_under, glob, glob_url, names_in
from torchtitan_packing.storage.locations import FileStat, PathLike, filesystem_of, is_http, is_url
from torchtitan_packing.storage.locks import locked
from torchtitan_packing.storage.mirror import Mirror, mirror_of
from torchtitan_packing.storage.paths import as_path
from torchtitan_packing.storage.reading import read, read_ranges, stat
from torchtitan_packing.storage.retries import (
    AlreadyExists,
    FileChanged,
    NoSuchFile,
    Outage,
    StorageError,
    briefly,
    is_outage,
    unless_gone,
    with_retries,
)
from torchtitan_packing.storage.writing import create, delete, upload, write

__all__ = [
    "UNFINISHED",
    "AlreadyExists",
    "FileChanged",
    "FileStat",
    "Mirror",
    "NoSuchFile",
    "Outage",
    "PathLike",
    "StorageError",
    "as_path",
    "briefly",
    "check_claim",
    "claim",
    "create",
    "default_cache",
    "delete",
    "downloaded",
    "files_in",
    "files_under",
    "filesystem_of",
    "from_hub",
    "glob",
    "glob_url",
    "is_http",
    "is_outage",
    "is_url",
    "locked",
    "mark",
    "mirror_of",
    "move",
    "names_in",
    "new_folder",
    "read",
    "read_ranges",
    "remove",
    "stat",
    "unless_gone",
    "upload",
    "with_retries",
    "write",
]

"""Only the storage package makes remote requests, so that all of them are retried."""

import ast
from pathlib import Path

import torchtitan_packing

LIBRARIES = {
    "fsspec",
    "upath",
    "s3fs",
    "gcsfs",
    "boto3",
    "botocore",
    "requests",
    "urllib3",
    "aiohttp",
    "httpx",
}
LIBRARIES |= {"huggingface_hub"}
WAYS_AROUND = {"filesystem_of", "request"}
MAKE_NO_REQUEST = {"fsspec.utils.glob_translate", "huggingface_hub.DatasetCard"}


def remote_imports(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and node.attr == "filesystem_of":
            names.append(node.attr)
    found = {name for name in names if name.split(".")[0] in LIBRARIES or name.split(".")[-1] in WAYS_AROUND}
    return found - MAKE_NO_REQUEST


def test_no_module_outside_the_layer_can_reach_a_remote_file_system():
    package = Path(torchtitan_packing.__file__).parent
    found = {
        str(file.relative_to(package)): remote_imports(file.read_text()) for file in package.rglob("*.py")
    }
    assert found["storage/locations.py"] and found["storage/reading.py"]
    assert {name: names for name, names in found.items() if names and not name.startswith("storage/")} == {}

"""The ranks of a job ask the hub's API once between them, and all get one commit."""

import hashlib
import json
import re
from urllib.parse import unquote, urlparse

from tests.data.server import Hub, serve
from tests.data.sources.test_formats import jsonl
from tests.data.sources.test_remote import CARD, hub_user
from tests.data.streams import tokenizer

OLD, NEW = "a" * 40, "b" * 40


class ModelHub(Hub):
    """Also has the model me/model, with the dataset's files. Its main moves on as soon as it is asked for."""

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        if "me/model" not in path:
            return super().do_GET()
        if match := re.fullmatch(r"/me/model/resolve/(\w+)/(.+)", path):
            body = self.server.files[match[1]][match[2]]
            return self.send_file(body, **{"X-Repo-Commit": match[1], "ETag": hashlib.sha1(body).hexdigest()})
        if "/tree/" in path:
            self.path = self.path.replace("models/me/model", "datasets/me/data")
            return super().do_GET()
        commit, self.server.main = self.server.main, NEW
        siblings = [{"rfilename": name} for name in self.server.files[commit]]
        self.reply(200, json.dumps({"id": "me/model", "sha": commit, "siblings": siblings}).encode())

    do_HEAD = do_POST = do_GET


# Each rank has a cache of its own, as on a machine of its own.
RANKS = """
import json, multiprocessing, os
import datasets, torch.distributed as dist
from huggingface_hub import constants
from tests.data.streams import *
from torchtitan_packing.model.hf_files import model_folder

def load():
    weights = (model_folder("me/model", "model.safetensors") / "model.safetensors").read_text()
    config = (model_folder("me/model") / "config.json").read_text()
    return [weights, config, HuggingFaceTokenizer("me/model").folder.name]

def run(rank):
    constants.HF_HUB_CACHE = os.path.abspath(f"cache-{rank}")
    dist.init_process_group("gloo", store=dist.FileStore("store", 3), rank=rank, world_size=3)
    seen = [*load(), len(rows(dataset("me/data", config="en")))]
    dist.barrier()
    dist.destroy_process_group()
    return seen

def offline(rank):
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = os.path.abspath(f"cache-{rank}"), True
    return load()

for job in run, offline:
    with multiprocessing.get_context("fork").Pool(3) as pool:
        print(json.dumps(pool.map(job, range(3), 1)))
"""


def test_one_rank_resolves_a_model_a_tokenizer_and_a_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    files = {file.name: file.read_bytes() for file in tokenizer().folder.iterdir()} | {"README.md": CARD}
    files |= dict.fromkeys(["en/a-0.jsonl", "en/held.jsonl", "fr/a.jsonl"], jsonl(["a"]))
    commits = {
        commit: files | {"model.safetensors": word, "config.json": b'{"v": "%s"}' % word}
        for commit, word in [(OLD, b"old"), (NEW, b"new")]
    }
    with serve(commits, ModelHub) as server:
        server.refs, server.main = {"main": OLD}, OLD
        with hub_user(RANKS, server, tmp_path) as user:
            online, offline = map(json.loads, user.communicate(timeout=240)[0].splitlines())
    assert online == [["old", '{"v": "old"}', OLD, 1]] * 3 and offline == [seen[:3] for seen in online]
    calls = [path for path in server.requests if path.startswith("/api/")]
    assert [path for path in calls if "me/model" in path] == ["/api/models/me/model"]
    assert calls.count("/api/datasets/me/data") == 1

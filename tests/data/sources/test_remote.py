import json
import os
import subprocess
import sys
import time
import traceback
from email.utils import formatdate

import pytest

from tests.data.server import Files, Hub, serve
from tests.data.sources.test_formats import FORMS, TEXTS, jsonl
from tests.data.streams import dataset, rows
from torchtitan_packing import UserError
from torchtitan_packing.storage import reading, retries, stat


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(retries, "_sleep", lambda wait: seconds.append(wait) or True)
    return seconds


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.parquet", "file.arrow", "a.csv"])
def test_reads_outlast_faults_and_resume(tmp_path, waits, name, ranges):
    (tmp_path / name).write_bytes(body := FORMS[name](TEXTS))
    with serve({f"/{name}": body}, ranges=ranges) as server:
        server.faults += [429, None, 503, 500, "drop"]
        data = dataset(f"{server.url}/{name}?key=secret", window_rows=4)
        assert waits == [7.0, 0.5, 1.0, 0.5]
        server.faults += ["drop", 502, "drop"]
        seen = rows(data, 15)
        other = dataset(f"{server.url}/{name}", window_rows=4)
        other.load_state_dict(data.state_dict())
        assert seen + rows(other) == rows(dataset(tmp_path / name, window_rows=4))


def test_a_missing_file_fails_at_once_and_a_failing_server_in_the_end(waits):
    with serve({"/a.jsonl": jsonl(TEXTS)}) as server:
        with pytest.raises(UserError, match=r"b\.jsonl: .*404") as error:
            dataset(f"{server.url}/b.jsonl?key=secret")
        printed = "".join(traceback.format_exception(error.value.with_traceback(None)))
        assert not waits and "secret" not in printed
        server.faults += [503] * 20
        with pytest.raises(UserError, match=r"a\.jsonl: .*503"):
            dataset(f"{server.url}/a.jsonl")
        assert waits[:3] == [0.5, 1.0, 2.0] and 180 <= sum(waits) < 200


def test_retry_after_may_be_a_date_too_long_or_nonsense(waits):
    answers = [formatdate(time.time() + 100, usegmt=True), "86400", "soon"]

    class Busy(Files):
        def do_GET(self):
            self.reply(503, b"", {"Retry-After": answers.pop(0)}) if answers else self.reply(200, b"ok")

    with serve({}, Busy) as server:
        assert stat(f"{server.url}/a").size == 2
    assert waits == [pytest.approx(95, abs=5), 600.0, 2.0]


def test_a_server_that_hangs_up_at_first_contact_gets_three_tries(waits, caplog):
    class Mute(Files):
        def do_GET(self):
            pass

    with serve({}, Mute) as server, pytest.raises(UserError, match="Cannot read") as error:
        stat(f"{server.url}/a?key=secret")
    assert len(server.requests) == 3 and "secret" not in caplog.text + str(error.value)


CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/a-*.jsonl}
  - {split: validation, path: en/held.jsonl}
- config_name: fr
  data_files: fr/*.jsonl
---
"""
# The hub's address is read on import, so this runs in a process of its own.
HUB_USER = """
import json
from tests.data.streams import *
from torchtitan_packing import UserError

def texts(data, most=None):
    return [tokenizer().decode(ids) for ids, _ in segments(rows(data, most))]

def hub(name="me/data", **options):
    return dataset(name, 32, strategy="none", shuffle=False, **options)

def refusal(*args, **options):
    try:
        hub(*args, **options)
    except UserError as error:
        return str(error)

data = hub(config="en")
seen = {"first": texts(data, 1), "held": texts(hub(config="en", split="validation"))}
seen["fr"] = texts(hub(config="fr"))
seen["url"] = texts(hub("hf://datasets/me/data/en/a-*.jsonl"))
seen["refusals"] = [refusal(config="en", split="tset"), refusal(config="de"), refusal("me/typo")]
print(flush=True), input()
later = hub(config="en")
seen["newest"], seen["tagged"] = texts(hub(config="en")), texts(hub(config="en", revision="v1"))
later.load_state_dict(data.state_dict())
print(json.dumps(seen | {"resumed": texts(later)}))
"""


def hub_user(program, server, home):
    env = {"HF_ENDPOINT": server.url, "HF_HOME": str(home), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", program], env=os.environ | env, **pipes)


def test_a_hub_dataset_by_config_split_and_pinned_revision(tmp_path):
    old, new = "a" * 40, "b" * 40
    files = {
        "en/a-0.jsonl": ["2020-01-01", "007"],
        "en/a-1.jsonl": ["NA"],
        "en/held.jsonl": ["held"],
        "fr/a.jsonl": ["oui"],
    }
    files = {name: jsonl(texts) for name, texts in files.items()} | {"README.md": CARD}
    with serve({old: files, new: files | {"en/a-1.jsonl": jsonl(["changed"])}}, Hub) as server:
        server.refs = {"main": old, "v1": old}
        with hub_user(HUB_USER, server, tmp_path) as user:
            user.stdout.readline()
            server.refs["main"] = new
            seen = json.loads(user.communicate("\n", timeout=120)[0])
    no_split, no_config, no_dataset = seen.pop("refusals")
    assert seen == {
        "first": ["2020-01-01"],
        "resumed": ["007", "NA"],
        "held": ["held"],
        "fr": ["oui"],
        "url": ["2020-01-01", "007", "NA"],
        "newest": ["2020-01-01", "007", "changed"],
        "tagged": ["2020-01-01", "007", "NA"],
    }
    assert "no split 'tset'" in no_split and "'de'" in no_config
    assert "me/typo is not a registered name or a local path" in no_dataset


# Rank 0 lists the data, and a second rank gets what it found, as `Ranks.from_first` would give it.
TWO_RANKS = """
import json, pickle
from tests.data.streams import *
from torchtitan_packing import SourceConfig
from torchtitan_packing.data.open import DataSettings, SourceOpener
from torchtitan_packing.storage import retries

def rows_of_rank(run_once):
    source = SourceConfig(dataset="me/data", config="en")
    settings = DataSettings(mix=(source,), seq_len=8, packing=PackingConfig())
    sources = SourceOpener(run_once).open(settings.mix)
    return rows(HuggingFaceTextDataset.of(settings.with_sources(sources, tokenizer(), None)))

told, waits = [], []
retries._sleep = lambda wait: waits.append(wait) or True
expected = rows_of_rank(lambda action: told.append(pickle.dumps(found := action())) or found)
print(flush=True), input()
print(json.dumps([rows_of_rank(lambda action: pickle.loads(told.pop())) == expected != [], waits]))
"""


def test_a_rank_that_is_told_the_files_only_downloads_them_and_waits_for_its_quota(tmp_path):
    commit, names = "a" * 40, ["en/a-0.jsonl", "en/a-1.jsonl"]
    files = dict.fromkeys([*names, "en/held.jsonl", "fr/a.jsonl"], jsonl(["a text"]))
    with serve({commit: files | {"README.md": CARD}}, Hub) as server:
        server.refs = {"main": commit}
        with hub_user(TWO_RANKS, server, tmp_path) as user:
            user.stdout.readline()
            server.requests.clear()
            server.faults.append("quota")
            assert json.loads(user.communicate("\n", timeout=120)[0]) == [True, [240.0]]
    assert set(server.requests) == {f"/datasets/me/data/resolve/{commit}/{name}" for name in names}
    assert len(server.requests) <= 2 * len(names) + 1


def test_a_token_follows_a_redirect_only_on_its_own_host():
    class Forwarding(Files):
        def do_GET(self):
            self.server.tokens.append(self.headers["Authorization"])
            target = self.server.files.get(self.path)
            self.reply(302, b"", {"Location": target}) if target else self.reply(200, b"ok")

    with serve({}, Forwarding) as store, serve({"/a": "/b", "/b": f"{store.url}/c"}, Forwarding) as hub:
        hub.tokens, store.tokens = [], []
        assert reading._get(f"{hub.url}/a", 0, {"authorization": "made up"})[0].read() == b"ok"
    assert (hub.tokens, store.tokens) == (["made up", "made up"], [None])


@pytest.mark.parametrize("new", [["a", "b", "c"], ["b", "a"], []])
def test_a_file_that_changes_on_its_server_is_named(new):
    with serve({"/a.jsonl": jsonl(["a", "b"])}) as server:
        data = dataset(f"{server.url}/a.jsonl")
        server.files["/a.jsonl"] = jsonl(new)
        with pytest.raises(UserError, match=r"a\.jsonl has changed under the run"):
            rows(data)


def test_a_thread_that_waits_to_retry_does_not_hold_up_the_exit():
    program = """
from concurrent.futures import ThreadPoolExecutor
from torchtitan_packing.storage import retries

def fail():
    raise ConnectionError

retries._waits = lambda: iter([600.0])
pool = ThreadPoolExecutor(1)
pool.submit(retries.with_retries, fail, "a.jsonl")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=40)
    assert done.returncode == 0 and "trying again in 600.0 s" in done.stderr

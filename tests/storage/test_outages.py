"""An outage is an error that says so. It is never taken for damage, or for data or a model that is gone."""

import json
import textwrap
from itertools import islice
from pathlib import Path

import pytest

from tests.bucket import s3_server
from tests.data.streams import dataset, documents, write_ids
from tests.training.launch import flags_for
from torchtitan_packing import SourceConfig, UserError, storage
from torchtitan_packing.config import parse_config
from torchtitan_packing.data.open import SourceOpener, open_source
from torchtitan_packing.data.store.store import read_manifest
from torchtitan_packing.training.added_tokens import find_added_tokens
from torchtitan_packing.training.distributed.ranks import ALONE
from torchtitan_packing.training.plan import plan_preview


@pytest.fixture(scope="module")
def server():
    with s3_server(retry_seconds=0.1) as server:
        yield server


@pytest.fixture
def s3(server):
    server.faults.clear()
    server.url = server.new_bucket()
    return server


def test_a_change_of_stage_does_not_forget_the_place_in_a_source_that_cannot_be_reached(s3):
    old = f"{s3.url}/old.jsonl"
    storage.upload(write_ids(Path("old.jsonl"), documents([8] * 9)), storage.as_path(old))
    write_ids(Path("new.jsonl"), documents([8] * 9, first=200))
    before = dataset(old)
    list(islice(before, 3))
    state = before.state_dict()
    s3.fail()
    with pytest.raises(UserError, match="Cannot .*old.jsonl"):
        dataset("new.jsonl", stage=2).load_state_dict(state)
    s3.faults.clear()
    storage.delete(old)
    dataset("new.jsonl", stage=2).load_state_dict(state)


def test_every_rank_learns_that_the_first_has_met_an_outage(s3):
    s3.fail()
    with pytest.raises(UserError) as failure:
        SourceOpener(ALONE.from_first).open([SourceConfig(dataset=f"{s3.url}/a.jsonl")])
    with pytest.raises(UserError) as shared:
        ALONE.raise_first(failure.value)
    with pytest.raises(UserError), storage.unless_gone():
        raise shared.value


def test_a_base_model_that_cannot_be_reached_is_not_one_without_a_tokenizer(s3):
    plan, inputs = plan_preview(parse_config(flags_for("run", [])), reading="listing")
    s3.fail()
    with pytest.raises(UserError, match="Cannot "):
        find_added_tokens(inputs.listed(plan.stages[0]), f"{s3.url}/base")


def test_wrapped_text_does_not_pass_because_it_could_not_be_read(s3):
    text = textwrap.fill("This is a sentence. It goes on and on for a while, as prose does. " * 99, 70)
    storage.write(f"{s3.url}/book.txt", text.encode())
    with pytest.raises(UserError, match="wrapped"):
        open_source(SourceConfig(dataset=f"{s3.url}/book.txt"))
    reads = sum(
        call.method == "GET" and call.path.endswith(".txt") and not call.is_listing for call in s3.log
    )
    s3.reset_counts()

    def is_last_read(call):
        done = sum(
            each.method == "GET" and each.path.endswith(".txt") and not each.is_listing for each in s3.log
        )
        return done >= reads and call.method == "GET"

    s3.fail(is_last_read)
    with pytest.raises(UserError, match="Cannot read"):
        open_source(SourceConfig(dataset=f"{s3.url}/book.txt"))


@pytest.mark.parametrize("name", ["state.json", "dataset_dict.json"])
def test_a_saved_dataset_is_not_called_damaged(s3, name):
    content = {"_data_files": [{"filename": "a.arrow"}], "splits": ["train"]}
    storage.write(f"{s3.url}/set/{name}", json.dumps(content).encode())
    for other in ("a.arrow", "dataset_info.json", "train/a.arrow"):
        storage.write(f"{s3.url}/set/{other}", b"{}")
    fault = s3.fail(lambda call: call.path.endswith(name))
    with pytest.raises(UserError, match="Cannot read"):
        open_source(SourceConfig(dataset=f"{s3.url}/set"))
    assert fault.hits


def test_a_token_store_is_not_called_damaged(s3):
    s3.fail()
    with pytest.raises(UserError, match="Cannot read"):
        read_manifest(storage.as_path(f"{s3.url}/store"))

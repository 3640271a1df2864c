import json

import pytest

from scripts.bench import huge_store
from scripts.bench.made_up_store import ComputedStore
from tests.data.streams import tokenizer


@pytest.mark.parametrize("chunks", [3493, 20_000])
def test_a_rank_fetches_about_what_its_lane_needs_of_millions_of_chunks(chunks):
    server = ComputedStore(tokenizer(), 1024, chunks, 1024)
    with server.serving():
        run = huge_store.one_rank(4096, 200)
    assert 1 < server.bytes_sent / run.needed_bytes < 1.2


def test_neighbouring_rows_come_from_all_over_and_the_state_lists_no_chunk():
    with ComputedStore(tokenizer(), 1024, 3493, 256).serving():
        places, state = huge_store.all_ranks(64, 24, 256)
    chunks = set().union(*places)
    assert len({file for file, _ in chunks}) > 20 and len({chunk for _, chunk in chunks}) > 20
    assert len(json.dumps(state)) < 200_000

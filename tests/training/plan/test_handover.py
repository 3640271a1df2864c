"""What one stage hands to the next."""

import json
from pathlib import Path
from urllib.parse import urlparse

import pytest

from tests.data.server import Files, serve
from tests.training.plan.jobs import SHORT_ROWS, column, mix, report, stop_after, train, write

JOB = f"{SHORT_ROWS} --training.steps 4 --training.global_batch_size 2"


class Signed(Files):
    def send_file(self, body, **headers):
        super().send_file(body if urlparse(self.path).query == "signature=1" else None, **headers)


@pytest.mark.parametrize("stop", [None, 2])
def test_a_signed_url_may_leave_the_mix(stop, monkeypatch):
    write("a.jsonl", 40)
    write("remote.jsonl", 40, first_id=500)
    with serve({"/b.jsonl": Path("remote.jsonl").read_bytes()}, Signed) as server:
        job = f"{JOB} --training.mix [{{dataset='a.jsonl'}},{{dataset='{server.url}/b.jsonl?signature=1'}}]"
        job += f" --training.stages [{{start_step=3,mix={mix(a=1)}}}]"
        stop_after(monkeypatch, stop)
        assert train(job) == 0 and train(job) == 0
    assert column("step") == [1, 2, 3, 4]


def test_both_cache_entries_stay_when_a_stage_reads_a_file_by_another_column(capsys):
    records = ({"text": f"Barge {n} left late", "body": f"Ferry {n} came in"} for n in range(50))
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    job = f"{JOB} --training.dataset a.jsonl --packing.window_rows 1 --data.cache_dir cache"
    assert train(job, "--training.stages [{start_step=3,mix=[{dataset='a.jsonl',text_column='body'}]}]") == 0
    assert capsys.readouterr().out.count("Tokenizing a.jsonl into") == 2
    assert len(list(Path("cache").glob("*/store"))) == 2


@pytest.mark.parametrize("epochs", ["", "--training.epochs 99"])
def test_a_config_may_have_over_a_thousand_stages(epochs):
    write("a.jsonl", 100)
    stages = ",".join(f"{{start_step={step},global_batch_size={1 + step % 2}}}" for step in range(2, 1102))
    job = f"{JOB} --training.dataset a.jsonl --training.steps 1101 --training.stages [{stages}] {epochs}"
    assert len(report("inspect", job)["stages"]) == 1101
    assert report("inspect", job, "--step 1101")["rows"] == 2

"""Loader states that 2f16523 saved after 5 rows of chats, in which it took each call for a turn of its own.

To record them, run this file with that release first on PYTHONPATH.
"""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.data.streams import dataset, rows, targets, through_json, write_jsonl
from torchtitan_packing.errors import UserError

STATES = Path(__file__).parents[2] / "released/2f16523/call_states.json"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %}{{ eos_token }}{% endfor %}"
)
CASES = [(order, has_calls) for order in ("global", "stream") for has_calls in (False, True)]


def chats(order, has_calls, **options):
    def messages(i):
        calls = [
            {"role": "tool_call", "content": json.dumps({"name": f"look{i}", "arguments": {}})}
        ] * has_calls
        return [
            {"role": "user", "content": f"Bay {i}?"},
            {"role": "assistant", "content": "So. " * (i % 5 + 1)},
            *calls,
        ]

    path = write_jsonl(Path("chats.jsonl"), [{"messages": messages(i)} for i in range(60)])
    return dataset(path, 64, order=order, window_rows=3, chat_template=TEMPLATE, **options)


@pytest.mark.parametrize(("order", "has_calls"), CASES)
def test_a_run_goes_on_and_is_told_once_if_its_tokens_were_corrected(order, has_calls, caplog):
    data, again = chats(order, has_calls), chats(order, has_calls)
    data.load_state_dict(json.loads(STATES.read_text())[f"{order} {has_calls}"])
    first = rows(data, 1)
    state = through_json(data.state_dict())
    rest = rows(data)
    again.load_state_dict(state)
    assert rows(again) == rest
    assert caplog.text.count("other tokens") == has_calls

    whole = rows(chats(order, has_calls))
    if has_calls:
        missed = Counter(targets(whole)) - Counter(targets(first + rest))
        assert Counter(targets(first + rest)) < Counter(targets(whole)) and missed.total() <= 5 * 64
    else:
        assert first + rest == whole[5:]


@pytest.mark.parametrize("order", ["global", "stream"])
def test_other_tokens_are_refused_for_a_state_of_this_release(order, monkeypatch):
    data = chats(order, True)
    rows(data, 5)
    state = through_json(data.state_dict())
    monkeypatch.setattr("torchtitan_packing.data.documents.messages._one_turn", lambda first, call: first)
    with pytest.raises(UserError, match="no longer gives the documents"):
        changed = chats(order, True, cache_dir="empty")
        changed.load_state_dict(state)
        rows(changed)


if __name__ == "__main__":
    states = {}
    for case in CASES:
        rows(data := chats(*case), 5)
        states["{} {}".format(*case)] = data.state_dict()
    STATES.write_text(json.dumps(states) + "\n")

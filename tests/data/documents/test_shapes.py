"""Records as people have them: what they say is honoured, or the user is told that it was not."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.documents.test_chat import read, template, turns
from tests.data.streams import dataset, rows, targets, write_jsonl
from torchtitan_packing import UserError

CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
WITH_TOOLS = template("{{ m.content }}" + CALLS + "{{ eos_token }}", before="{{ tools | tojson if tools }}")
ASK, ANSWER = {"role": "user", "content": "Open?"}, {"role": "assistant", "content": "Yes."}
TOOL = {"name": "tide"}
CALL = {"name": "tide", "arguments": '{"at":"bay"}'}
CALLED = '[{"type": "function", "function": {"name": "tide"}}][user]Open?$'
CALLED += '[assistant]tide{"at": "bay"}$[tool]low$[assistant]Yes.$'


def sharegpt(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


SHAPES = {
    "alpaca": (
        {"Instruction": "Open?", "input": "The bay.", "output": "Yes."},
        "[user]Open?\n\nThe bay.$[assistant]Yes.$",
    ),
    "alpaca with history": (
        {
            "system": "Be brief.",
            "instruction": "Open?",
            "input": "",
            "output": "Yes.",
            "history": [["Hi", "Ho"]],
        },
        "[system]Be brief.$[user]Hi$[assistant]Ho$[user]Open?$[assistant]Yes.$",
    ),
    "dolly": (
        {"instruction": "Open?", "context": "The bay.", "response": "Yes."},
        "[user]Open?\n\nThe bay.$[assistant]Yes.$",
    ),
    "sharegpt": (
        {"system": "Be brief.", "conversations": sharegpt(("human", "Open?"), ("gpt", "Yes."))},
        "[system]Be brief.$[user]Open?$[assistant]Yes.$",
    ),
    "a system prompt in both places": (
        {"system": "Be brief.", "messages": [{"role": "system", "content": "Be brief."}, ASK, ANSWER]},
        "[system]Be brief.$[user]Open?$[assistant]Yes.$",
    ),
    "sharegpt with tools": (
        {
            "tools": json.dumps([{"type": "function", "function": TOOL}]),
            "conversations": sharegpt(
                ("human", "Open?"),
                ("function_call", '{"name": "tide", "arguments": {"at": "bay"}}'),
                ("observation", "low"),
                ("gpt", "Yes."),
            ),
        },
        CALLED,
    ),
    "openai": (
        {
            "tools": [{"type": "function", "function": TOOL}],
            "parallel_tool_calls": False,
            "messages": [
                ASK,
                {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": CALL}]},
                {"role": "tool", "tool_call_id": "c1", "content": "low"},
                ANSWER | {"refusal": None, "weight": 1},
            ],
        },
        CALLED,
    ),
    "openai's older form": (
        {
            "functions": [TOOL],
            "messages": [
                ASK,
                {"role": "assistant", "function_call": CALL},
                {"role": "function", "name": "tide", "content": "low"},
                ANSWER,
            ],
        },
        CALLED,
    ),
    "parts": (
        {"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in (ASK, ANSWER)]},
        "[user]Open?$[assistant]Yes.$",
    ),
}


def save(path, record):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([record]), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
            csv.writer(file).writerows([record, cells])
    else:
        path.write_text(json.dumps(record, indent=2 if path.suffix == ".json" else None))
    return path


@pytest.mark.parametrize(("record", "expected"), SHAPES.values(), ids=SHAPES)
def test_a_shape_trains_with_no_setting_and_no_warning(tmp_path, caplog, record, expected):
    expected = expected.replace("$", "<|eos|>\n")
    answers = [part.partition("\n")[0] for part in expected.split("[assistant]")[1:]]
    for name in "a.jsonl", "a.json", "a.csv", "a.parquet":
        assert read(save(tmp_path / name, record), chat_template=WITH_TOOLS) == [(expected[:-1], answers)], (
            name
        )
    assert not caplog.text


def test_alpaca_with_named_columns_and_no_template(tmp_path):
    path = save(
        tmp_path / "a.jsonl", {"system": "Be brief.", "instruction": "Open?", "input": "Bay:", "out": "Yes."}
    )
    found = read(path, prompt_column="instruction", completion_column="out", chat_template="none")
    assert found == [("<|bos|>Be brief.\n\nOpen?\n\nBay:Yes.", ["Yes.<|eos|>"])]


def test_a_call_stays_text_for_a_template_that_knows_none(tmp_path):
    record = {"conversations": sharegpt(("human", "Open?"), ("function_call", '{"name": "tide"}'))}
    assert turns(tmp_path, record) == ['{"name": "tide"}<|eos|>']


def test_arguments_stay_text_for_a_template_that_needs_it(tmp_path):
    record = {"messages": [ASK, {"role": "assistant", "tool_calls": [{"function": CALL}]}]}
    text = WITH_TOOLS.replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert turns(tmp_path, record, chat_template=text) == ['tide{"at":"bay"}<|eos|>']


def test_variables_and_reasoning_reach_the_template(tmp_path, caplog):
    record = {"messages": [ASK, ANSWER | {"reasoning": "Hm."}], "chat_template_kwargs": {"effort": "low"}}
    text = template("{{ m.thinking }}{{ m.content }}{{ eos_token }}", before="{{ effort }}")
    [(whole, found)] = read(save(tmp_path / "a.jsonl", record), chat_template=text)
    assert whole.startswith("low[user]") and found == ["Hm.Yes.<|eos|>"] and not caplog.text


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"loss": False},
        {"loss_mask": "0"},
        {"loss_weight": 0.0},
        {"Training": False},
        {"masked": True},
    ],
    ids=str,
)
def test_a_turn_that_is_flagged_off_is_context(tmp_path, caplog, flag):
    messages = [ASK | flag, ANSWER | flag, ASK, {"role": "assistant", "content": "No.", "weight": 1}]
    [(text, found)] = read(save(tmp_path / "a.jsonl", {"messages": messages}))
    assert "Yes." in text and found == ["No.<|eos|>"] and not caplog.text


@pytest.mark.parametrize("file", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_token_is_a_target_only_if_every_mask_says_so(tmp_path, file):
    record = {"input_ids": [10, 11, 12, 13, 14, 15], "completion_mask": [0, 0, 1, 1, 1, 1]}
    assert targets(rows(dataset(save(tmp_path / file, record)))) == [12, 13, 14, 15]
    record |= {"assistant_masks": [True] * 5 + [False], "labels": [10, 11, 12, -100, 14, 15]}
    assert targets(rows(dataset(save(tmp_path / file, record)))) == [12, 14]


def chat(**fields):
    return {"messages": [ASK, ANSWER | fields]}


REFUSED = [
    (chat(weight=0.5), "weight 0.5, which cannot be honoured"),
    (chat(train_detail=[{"begin_offset": 0}]), "train_detail .* cannot be honoured"),
    (chat(weight=1, loss=False), "contradict"),
    (chat(content=[{"type": "text", "text": "a", "weight": 0}]), "a part of a message has a weight"),
    (chat(content=[{"type": "image_url", "image_url": "a"}]), "not text: it has the type 'image_url'"),
    (chat(content=5), "content of a message is int"),
    (chat(tool_calls=[{"function": {"name": "tide", "arguments": "{at"}}]), "not JSON: '{at'"),
    ({"messages": [ASK | {"weight": 1}, ANSWER]}, "role 'user' is marked as a target"),
    (chat() | {"assistant_masks": [0, 1]}, "assistant_masks cannot be honoured"),
    ({"input_ids": [5, 6], "completion_mask": [0, 0.5]}, "completion_mask is not all 0 and 1"),
    ({"input_ids": [5, 6], "completion_mask": [1]}, "2 input_ids and 1 completion_mask"),
]


@pytest.mark.parametrize(("record", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_refusal_names_its_cause(tmp_path, record, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        turns(tmp_path, record, chat_template=WITH_TOOLS)


WARNED = [
    (chat(reasoning_content="Hm."), "its reasoning_content 'Hm.'"),
    (chat(mood={"level": 3}), "its mood"),
    (chat(echo="Yes."), "its echo 'Yes.'"),  # its text is there, as the content
    (
        chat(tool_calls=[{"function": {"name": "tide", "arguments": {}, "why": "late"}}]),
        "function.why 'late'",
    ),
    ({"messages": [ASK | {"role": "narrator"}, ANSWER]}, "the role 'narrator' is none of"),
    (chat() | {"chat_template_kwargs": {"effort": "low"}}, "does not read 'effort'"),
    ({"prompt": "Open?", "input": "The bay.", "completion": "Yes."}, "the column 'input' is not used"),
    ({"prompt": "Open?", "completion": "Yes.", "label": False}, "the column 'label' is not used"),
    ({"text": "user: Open?<|eos|>"}, 'set data.special_tokens = "ids"'),
    (chat(content="Yes.<|eos|>"), 'set data.special_tokens = "ids"'),
]


@pytest.mark.parametrize(("record", "message"), WARNED, ids=[message for _, message in WARNED])
def test_what_reaches_no_token_is_warned_of_once(tmp_path, caplog, record, message):
    rows(dataset(write_jsonl(tmp_path / "a.jsonl", [record] * 4), 256, chat_template=WITH_TOOLS, lanes=2))
    assert len(caplog.records) == 1 and message in caplog.text


def test_an_answer_with_no_stop_token_is_warned_of(tmp_path, caplog):
    assert turns(tmp_path, chat(), chat_template=template("{{ m.content }}")) == ["Yes.\n"]
    assert "ends in 'Yes.\\n' and in no stop token" in caplog.text


def test_a_tag_that_the_generation_prompt_holds_is_not_lost(tmp_path, caplog):
    text = template(after="{% if add_generation_prompt %}[assistant]<think>{% endif %}")
    assert turns(tmp_path, chat(content="<think>a</think>b"), chat_template=text) == ["a</think>b<|eos|>"]
    assert not caplog.text


def test_only_a_target_needs_a_document_of_its_own(tmp_path):
    text = template("{{ '(hm) ' if loop.last and m.role == 'assistant' }}{{ m.content }}{{ eos_token }}")
    record = {"prompt": [ASK, ANSWER, ASK], "completion": [ANSWER]}
    assert turns(tmp_path, record, chat_template=text) == ["(hm) Yes.<|eos|>"]


def test_null_content_is_an_empty_record(tmp_path):
    records = [
        {"text": None},
        {"text": None, "messages": None},
        {"prompt": "a", "completion": None},
        {"text": "a"},
    ]
    data = dataset(write_jsonl(tmp_path / "a.jsonl", records))
    assert len(rows(data)) == 1 and (data.counts()[0].documents, data.counts()[0].empty) == (1, 3)


def test_indented_objects_are_records(tmp_path):
    whole = "\r\n".join(json.dumps({"text": text}, indent=1) for text in "abc")
    (path := tmp_path / "a.json").write_text(f"\n{whole}\n", encoding="utf-8-sig")
    assert [text for text, _ in read(path)] == ["<|bos|>a", "<|bos|>b", "<|bos|>c"]
    path.write_text(whole[:-1])
    with pytest.raises(UserError, match="line 9: the JSON object is broken or cut short"):
        read(path)

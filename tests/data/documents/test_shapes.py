"""Records as people have them: what they say is honoured, or the user is told that it was not."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import AddedToken, Tokenizer

from tests.data.documents.test_chat import read, template, turns
from tests.data.streams import dataset, rows, targets, through_json, tokenizer, write_jsonl
from torchtitan_packing import HuggingFaceTokenizer, UserError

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
    "alpaca's own file": (
        {"instruction": "Open?", "input": "", "output": "Yes.", "text": "### Open? ### Yes."},
        "[user]Open?$[assistant]Yes.$",
    ),
    "a context that the prompt quotes": (
        {"prompt": "The bay. Open?", "context": "The bay.", "completion": "Yes.", "label": True},
        "[user]The bay. Open?$[assistant]Yes.$",
    ),
    "parts": (
        {"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in (ASK, ANSWER)]},
        "[user]Open?$[assistant]Yes.$",
    ),
}


def save(path, *records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = [[v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in records]
            csv.writer(file).writerows([records[0], *cells])
    else:
        path.write_text(
            "\n".join(json.dumps(r, indent=2 if path.suffix == ".json" else None) for r in records)
        )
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
    (chat(weight=-0.5), "weight -0.5, which cannot be honoured"),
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
    (chat(mood={"level": 3}), "its mood"),
    (chat(echo="Yes."), "its echo 'Yes.'"),  # its text is there, as the content
    (
        chat(tool_calls=[{"function": {"name": "tide", "arguments": {}, "why": "late"}}]),
        "function.why 'late'",
    ),
    ({"messages": [ASK | {"role": "narrator"}, ANSWER]}, "the role 'narrator' is none of"),
    (chat() | {"chat_template_kwargs": {"effort": "low"}}, "does not read 'effort'"),
    ({"text": "user: Open?<|eos|>Yes."}, 'set data.special_tokens = "ids"'),
    (chat(content="Yes.<|eos|>"), 'set data.special_tokens = "ids"'),
]


@pytest.mark.parametrize(("record", "message"), WARNED, ids=[message for _, message in WARNED])
def test_what_reaches_no_token_is_warned_of_once(tmp_path, caplog, record, message):
    rows(dataset(write_jsonl(tmp_path / "a.jsonl", [record] * 4), 256, chat_template=WITH_TOOLS, lanes=2))
    assert len(caplog.records) == 1 and message in caplog.text


def test_an_answer_that_nothing_stops_gets_an_eos(tmp_path):
    record = {"messages": [ASK, ANSWER] * 2}
    assert turns(tmp_path, record, chat_template=template("{{ m.content }}")) == ["Yes.\n<|eos|>"] * 2


def with_role_tokens(tmp_path, rstrip=False):
    made = Tokenizer.from_file(str(tokenizer().file))
    made.add_special_tokens([AddedToken(f"<|{r}|>", rstrip=rstrip) for r in ("user", "assistant", "tool")])
    made.save(str(tmp_path / "tokenizer.json"))
    return HuggingFaceTokenizer(tmp_path, eos_token="<|eos|>")


def role_template(content):
    prompt = "{{ '<|assistant|>\\n' if add_generation_prompt }}"
    return "{% for m in messages %}<|{{ m.role }}|>{{ '\\n' }}" + content + "{% endfor %}" + prompt


def test_the_next_roles_token_stops_an_answer_that_has_no_end_token(tmp_path):
    options = {"tok": with_role_tokens(tmp_path), "chat_template": role_template("{{ m.content }}" + CALLS)}
    assert turns(tmp_path, {"messages": [ASK, ANSWER] * 2}, **options) == ["Yes.<|user|>"] * 2
    call = chat(content="", tool_calls=[{"function": CALL}])
    assert turns(tmp_path, call, **options) == ['tide{"at": "bay"}<|tool|>']


def test_a_role_token_that_strips_white_space_is_no_target(tmp_path):
    options = {
        "tok": with_role_tokens(tmp_path, True),
        "chat_template": role_template("{{ m.content }}<|eos|>"),
    }
    assert turns(tmp_path, chat(content="  Indented"), **options) == ["Indented<|eos|>"]


BAD = {"role": "assistant", "content": "No."}
PREFERENCES = [
    [{"conversations": [ASK, BAD, ASK], "chosen": {"from": "gpt", "value": "Yes."}, "rejected": BAD}],
    [{"prompt": "Open?", "chosen": "Yes.", "rejected": "No."}],
    [{"prompt": "Open?", "chosen": [ASK, ANSWER], "rejected": [ASK, BAD]}],
    [{"messages": [ASK, turn], "reward": reward} for turn, reward in [(BAD, "-1,5"), (ANSWER, "1,5")]],
    [{"chosen": [ASK, ANSWER], "rejected": [ASK, BAD]}],
    [{"prompt": "Open?", "completion": text, "label": text == "Yes."} for text in ("No.", "Yes.")],
    [{"messages": [ASK, turn], "kto_tag": turn is ANSWER} for turn in (BAD, ANSWER)],
    [{"messages": [ASK, turn], "reward": reward} for turn, reward in [(BAD, -1.5), (BAD, 0), (ANSWER, 0.5)]],
]


@pytest.mark.parametrize("records", PREFERENCES, ids=lambda records: " ".join(records[0]))
def test_preference_data_trains_on_its_good_answers(tmp_path, caplog, records):
    for name in "a.jsonl", "a.csv", "a.parquet":
        [(text, found)] = read(save(tmp_path / name, *records))
        assert "Open?" in text and found == ["Yes.<|eos|>"]
    assert caplog.text.count("Only its chosen or positive answers") == 3


UNUSED = [
    ({"prompt": "Open?", "input": "The bay.", "completion": "Yes."}, "input"),
    (chat() | {"context": "The bay."}, "context"),
    (chat() | {"documents": [{"text": "The bay."}]}, "documents"),
    (chat() | {"label": 0}, "label"),
    (chat() | {"reward": float("nan")}, "reward"),
    (chat() | {"tools": [TOOL]}, "tools"),
    (chat(reasoning_content="Hm."), "assistant.reasoning_content"),
    ({"messages": [{"role": "system", "content": "Be brief."}, ASK, ANSWER]}, "system.content"),
]


@pytest.mark.parametrize(("record", "name"), UNUSED, ids=[name for _, name in UNUSED])
def test_what_bears_on_the_answer_and_reaches_no_token_is_refused(tmp_path, caplog, record, name):
    text = template("{{ m.content if m.role != 'system' }}{{ eos_token }}")
    with pytest.raises(UserError, match=f"{name}.*data.ignore_columns"):
        turns(tmp_path, record, chat_template=text)
    options = {"chat_template": text, "ignore_columns": [name]}
    assert turns(tmp_path, record, **options) == ["Yes.<|eos|>"] and not caplog.text
    state = through_json(dataset(tmp_path / "a.jsonl", 99, **options).state_dict())
    assert len(rows(dataset(tmp_path / "a.jsonl", 99, state=state, **options))) == 1


@pytest.mark.parametrize("text", ["<|bos|>user: Open?", "Open? Yes.<|eos|>"])
def test_templated_text_is_refused_until_the_user_chooses(tmp_path, text):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text}] * 2 + [{"text": "a"}])
    with pytest.raises(UserError, match='data.special_tokens to "ids" .* or to "text"'):
        read(path)
    assert len(read(path, special_tokens="text")) == len(read(path, special_tokens="ids")) == 3
    state = dataset(path, 99, special_tokens="text").state_dict()
    assert rows(dataset(path, 99, state=state))
    assert len(read(write_jsonl(path, [{"text": text}] + [{"text": "a"}] * 2))) == 3


def test_content_blocks_and_responses_items_give_the_tokens_of_plain_messages(tmp_path, caplog):
    def parts(text, kind="text"):
        return [{"type": kind, "text": text}]

    call = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"function": CALL}]}
    plain = [
        {"role": "system", "content": "Be brief."},
        ASK,
        call,
        {"role": "tool", "content": "low"},
        ANSWER,
    ]
    use = {"type": "tool_use", "id": "c1", "name": "tide", "input": {"at": "bay"}}
    blocks = [
        ASK,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": parts("low")}]},
        ANSWER,
    ]
    items = [
        *plain[:2],
        {"type": "reasoning", "summary": [], "content": parts("Hm.", "reasoning_text")},
        {"type": "function_call", "call_id": "c1", **CALL},
        {"type": "function_call_output", "call_id": "c1", "output": "low"},
        {"type": "message", "role": "assistant", "content": parts("Yes.", "output_text")},
    ]
    records = [{"messages": plain}, {"system": parts("Be brief."), "messages": blocks}, {"messages": items}]
    text = template("{{ m.reasoning_content }}{{ m.content }}" + CALLS + "{{ eos_token }}")
    found = read(write_jsonl(tmp_path / "a.jsonl", records), chat_template=text)
    assert found == found[:1] * 3 and found[0][1] == ['Hm.tide{"at": "bay"}<|eos|>', "Yes.<|eos|>"]
    assert not caplog.text


def test_output_answers_the_messages_in_input(tmp_path):
    assert turns(tmp_path, {"input": [ASK], "output": "Yes.", "reasoning": "off"}) == ["Yes.<|eos|>"]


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

"""Tools, calls and the columns that an answer depends on give the text that a server would give the model."""

import json

import pyarrow as pa
import pytest

from tests.data.documents.test_chat import read, template, turns
from tests.data.documents.test_shapes import ANSWER, ASK, chat, save, sharegpt
from tests.data.streams import dataset, rows, through_json, tokenizer, write_jsonl
from torchtitan_packing import HuggingFaceTokenizer, UserError
from torchtitan_packing.data.documents import transforms

CALLS = "{% for c in m.tool_calls %}<{{ c.type }} {{ c.function | tojson }}>{% endfor %}"
TEMPLATE = template(
    "{{ m.reasoning_content }}{{ m.content }}" + CALLS + "{{ eos_token }}",
    before="{{ tools | tojson if tools }}",
)
PORT = {"type": "string", "description": "Where."}
SCHEMA = {"type": "object", "properties": {"port": PORT}, "required": ["port"]}
NAMED = {"name": "tide", "description": "The water's height."}
BARE = NAMED | {"parameters": SCHEMA}
TOOLS = [{"type": "function", "function": BARE}]
ABY, ELY = ({"name": "tide", "arguments": {"port": port}} for port in ("Aby", "Ély"))
RESULTS = [{"role": "tool", "content": '{"m": 4}'}, {"role": "tool", "content": '{"m": 1}'}]
FILES = ["a.jsonl", "a.csv", "a.parquet"]


def calling(*calls, content="I look."):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def openai(*calls):
    return [{"type": "function", "function": call} for call in calls]


MESSAGES = [ASK, calling(*openai(ABY, ELY)), *RESULTS, ANSWER]


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("transformers").PreTrainedTokenizerFast(
        tokenizer_file=str(tokenizer().file), eos_token="<|eos|>"
    )


def served(theirs, messages, tools=None, text=TEMPLATE, **variables):
    whole = theirs.apply_chat_template(messages, tools, chat_template=text, tokenize=False, **variables)
    return whole.removesuffix("\n")


def text_of(path, *records, text=TEMPLATE, **options):
    return [whole for whole, _ in read(save(path, *records), chat_template=text, **options)]


GEMINI_SCHEMA = SCHEMA | {"type": "OBJECT", "properties": {"port": PORT | {"type": "STRING"}}}
SCHEMAS = {
    "bare": [BARE],
    "responses": [{"type": "function", **BARE}],
    "anthropic": [NAMED | {"input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
    "mcp": [NAMED | {"inputSchema": SCHEMA}],
    "gemini": [{"functionDeclarations": [NAMED | {"parameters": GEMINI_SCHEMA}]}],
    "xlam": [NAMED | {"parameters": {"port": PORT | {"type": "str"}}}],
    "each as text": [json.dumps(TOOLS[0])],
    "parameters as text": openai(NAMED | {"parameters": json.dumps(SCHEMA)}),
    "no type": [{"function": BARE}],
}


@pytest.mark.parametrize("tools", SCHEMAS.values(), ids=SCHEMAS)
def test_every_form_of_schema_gives_openais(tmp_path, theirs, tools):
    for name in FILES:
        found = text_of(tmp_path / name, {"messages": [ASK, ANSWER], "tools": tools})
        assert found == [served(theirs, [ASK, ANSWER], TOOLS)]


def test_pythons_types_become_those_of_json(tmp_path):
    given = {
        "at": {"type": "List[int]"},
        "type": {"type": "float, optional"},
        "n": {"type": "int", "default": 1},
    }
    [text] = text_of(tmp_path / "a.jsonl", chat() | {"tools": [NAMED | {"parameters": given}]})
    assert json.loads(text.partition("[user]")[0])[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "at": {"type": "array", "items": {"type": "integer"}},
            "type": {"type": "number"},
            "n": {"type": "integer", "default": 1},
        },
        "required": ["at"],
    }


SAYS = {"role": "assistant", "content": "I look."}
TURNS = {
    "ms-swift": [SAYS, *({"role": "tool_call", "content": json.dumps(call)} for call in (ABY, ELY))],
    "llamafactory": sharegpt(("gpt", "I look."), ("function_call", json.dumps([ABY, ELY]))),
    "wrapped in a role": [SAYS, {"role": "tool_call", "content": json.dumps(openai(ABY, ELY))}],
    "a message each": [SAYS, *(calling(call, content=None) for call in openai(ABY, ELY))],
    "legacy": [SAYS | {"function_call": ABY}, {"role": "assistant", "function_call": json.dumps(ELY)}],
    "flat": [calling(ABY, ELY)],
    "langchain": [
        calling(*({"name": "tide", "args": c["arguments"], "type": "tool_call"} for c in (ABY, ELY)))
    ],
    "each as text": [calling(*map(json.dumps, openai(ABY, ELY)))],
}


@pytest.mark.parametrize("turn", TURNS.values(), ids=TURNS)
def test_every_form_of_calls_gives_one_turn(tmp_path, theirs, caplog, turn):
    path = save(tmp_path / "a.jsonl", {"messages": [ASK, *turn, *RESULTS, ANSWER], "tools": TOOLS})
    [(text, answers)] = read(path, chat_template=TEMPLATE)
    assert text == served(theirs, MESSAGES, TOOLS) and not caplog.text
    assert [answer.count("<function") for answer in answers] == [2, 0]


def test_calls_that_stay_text_are_one_turn_too(tmp_path):
    record = {"conversations": sharegpt(("human", "Open?"), ("gpt", "I look."), ("function_call", "{}"))}
    assert turns(tmp_path, record) == ["I look.\n{}<|eos|>"]


def test_geminis_contents(tmp_path, theirs, caplog):
    calls = [{"functionCall": {"name": "tide", "args": call["arguments"]}} for call in (ABY, ELY)]
    record = {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Open?"}]},
            {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "I look."}, *calls]},
            {"parts": [{"function_response": {"name": "tide", "response": {"m": m}}} for m in (4, 1)]},
            {"role": "model", "parts": [{"text": "Yes."}]},
        ],
        "tools": SCHEMAS["gemini"],
    }
    system = {"role": "system", "content": "Be brief."}
    messages = [system, ASK, MESSAGES[1] | {"reasoning_content": "Hm."}, *MESSAGES[2:]]
    for name in FILES:
        assert text_of(tmp_path / name, record) == [served(theirs, messages, TOOLS)]
    assert not caplog.text
    record["contents"][0]["parts"].append({"fileData": {"fileUri": "barge.jpg"}})
    with pytest.raises(UserError, match="not text.*fileData"):
        text_of(tmp_path / "a.jsonl", record)


def test_xlams_columns(tmp_path, theirs):
    record = {
        "id": 1,
        "query": "Open?",
        "answers": json.dumps([ABY, ELY]),
        "tools": json.dumps(SCHEMAS["xlam"]),
    }
    for name in FILES:
        expected = served(theirs, [ASK, calling(*openai(ABY, ELY), content="")], TOOLS)
        assert text_of(tmp_path / name, record, record | {"answers": "[]"}) == [expected]


def test_a_response_of_openai_keeps_its_instructions(tmp_path):
    [text] = text_of(tmp_path / "a.jsonl", {"instructions": "Be brief.", "input": [ASK], "output": [ANSWER]})
    assert text.startswith("[system]Be brief.")


def test_nulls_that_a_table_filled_in_are_dropped_and_others_stay(tmp_path, theirs):
    def record(name, arguments):
        schema = {"type": "object", "properties": dict.fromkeys(arguments, PORT)}
        call = calling(*openai({"name": name, "arguments": arguments}))
        return {"messages": [ASK, call], "tools": openai({"name": name, "parameters": schema})}

    records = [record("tide", {"port": "Aby"}), record("wind", {"day": "Monday"})]
    filled = pa.Table.from_pylist(records).to_pylist()
    records.append(record("tide", {"port": None}))
    expected = [served(theirs, each["messages"], each["tools"]) for each in records]
    assert text_of(tmp_path / "a.jsonl", *filled, records[-1]) == expected


@pytest.mark.parametrize(
    "kind", [{"anyOf": [{"type": "string"}, {"type": "null"}]}, {"$ref": "#/$defs/Port"}]
)
def test_an_optional_parameter_of_pydantic_keeps_its_default(tmp_path, theirs, kind):
    tools = openai(NAMED | {"parameters": SCHEMA | {"properties": {"port": kind | {"default": None}}}})
    found = text_of(tmp_path / "a.jsonl", {"messages": [ASK, ANSWER], "tools": tools})
    assert found == [served(theirs, [ASK, ANSWER], tools)]


ELSEWHERE = {
    "metadata": json.dumps({"tools": TOOLS}),
    "tool_defs": [BARE],
    "info": {"task": "a", "request": {"tools": json.dumps(TOOLS)}},
}


@pytest.mark.parametrize("column", ELSEWHERE)
def test_tools_in_another_column_are_in_the_prompt(tmp_path, theirs, column):
    for name in FILES:
        records = [{"messages": each, column: ELSEWHERE[column]} for each in (MESSAGES, [ASK, ANSWER])]
        assert text_of(tmp_path / name, *records) == [served(theirs, r["messages"], TOOLS) for r in records]
    for ignored in column, "tools":
        assert text_of(tmp_path / name, records[0], ignore_columns=[ignored]) == [served(theirs, MESSAGES)]


def test_tools_that_the_prompt_already_declares_are_not_added(tmp_path, theirs):
    messages = [{"role": "system", "content": json.dumps(TOOLS)}, *MESSAGES]
    assert text_of(tmp_path / "a.jsonl", {"messages": messages, "defs": TOOLS}) == [served(theirs, messages)]


def saying(role):
    return ANSWER | {"role": role}


REFUSED = {
    "images": (chat() | {"images": ["barge.jpg"]}, "images"),
    "image": ({"conversations": sharegpt(("human", "<image>"), ("gpt", "Yes.")), "image": "17"}, "image"),
    "audio": ({"prompt": "Who?", "response": "Ada.", "audio_path": "a"}, "audio_path"),
    "a file in any column": (chat() | {"file_name": "clips/a.MP4"}, "file_name"),
    "a picture of datasets": (chat() | {"figure": {"bytes": None, "path": "a.png"}}, "figure"),
    "a message's picture": ({"messages": [ASK | {"images": ["a.png"]}, ANSWER]}, "user.images"),
    "a message's tools": ({"messages": [ASK | {"functions": json.dumps([BARE])}, ANSWER]}, "user.functions"),
    "tools in prose": ({"messages": MESSAGES, "api": "def tide(port): ..."}, "api"),
    "two lists of tools": ({"messages": MESSAGES, "all": [BARE], "few": [BARE | {"name": "wind"}]}, "few"),
    "reasoning": (chat() | {"reasoning_content": "Hm."}, "reasoning_content"),
    "an answer": ({"messages": [ASK, ANSWER, ASK], "solution": "4"}, "solution"),
    "an unknown role": ({"messages": [ASK, saying("agent"), ASK, ANSWER]}, "agent.role"),
}


@pytest.mark.parametrize(("record", "name"), REFUSED.values(), ids=REFUSED)
def test_an_answer_is_not_trained_without_what_it_depends_on(tmp_path, record, name):
    for file in "a.jsonl", "a.parquet":
        with pytest.raises(UserError, match=f"{name}.*data.ignore_columns"):
            text_of(tmp_path / file, record)
        assert text_of(tmp_path / file, record, ignore_columns=[name])


def test_a_record_without_a_picture_and_a_text_with_one_need_no_setting(tmp_path):
    records = [chat() | {"images": empty, "id": "a.json"} for empty in ([], None, "", [None])]
    assert len(text_of(tmp_path / "a.jsonl", *records, {"text": "A barge.", "image": "a.jpg"})) == 5


@pytest.mark.parametrize("column", ["avatarUrl", "user_avatar", "favicon", "profile_image_url"])
def test_the_picture_of_a_chats_author_needs_no_setting(tmp_path, column):
    found = text_of(tmp_path / "a.jsonl", chat(), chat() | {column: "people/ada.png"})
    assert found[0] == found[1]


def test_chats_whose_assistant_has_another_name_are_refused(tmp_path):
    for asker in "user", "customer":
        with pytest.raises(UserError, match="line 2: .*the role '(agent|customer)'"):
            text_of(tmp_path / "a.jsonl", chat(), {"messages": [saying(asker), saying("agent")]})
    assert text_of(tmp_path / "a.jsonl", {"messages": [ASK, saying("document"), ANSWER]})


def test_a_template_that_shows_one_call_or_no_tools_name_is_refused(tmp_path):
    record = {"messages": MESSAGES, "tools": TOOLS}
    with pytest.raises(UserError, match="2 calls.*only one"):
        text_of(
            tmp_path / "a.jsonl", record, text=TEMPLATE.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
        )
    with pytest.raises(UserError, match="has tools, which the chat template leaves out"):
        text_of(tmp_path / "a.jsonl", record, text=TEMPLATE.replace("tools | tojson", "'!' ~ tools[0].name"))


@pytest.mark.parametrize("file", FILES)
def test_a_column_that_the_template_reads_reaches_it(tmp_path, theirs, caplog, file):
    reads = "{{ '/nothink' if enable_thinking is false }}{% for d in documents %}{{ d.text }}{% endfor %}"
    own = "{% if messages | length > 2 %}{% set task = 'long' %}{% endif %}{{ task }}"
    text = template(before=reads + own)
    variables = {"enable_thinking": False, "documents": [{"text": "The bay."}]}
    expected = served(theirs, [ASK, ANSWER], text=text, **variables)
    assert expected.startswith("/nothinkThe bay.[user]")
    for record in chat() | variables, {"prompt": "Open?", "response": "Yes."} | variables:
        assert text_of(tmp_path / file, record | {"task": "qa", "eos_token": "!"}, text=text) == [expected]
    record = chat() | {"reasoning": "off", "documents": variables["documents"]}
    assert text_of(tmp_path / file, record, text=text) == [expected] and not caplog.text


def test_reasoning_beside_a_response_is_the_answers(tmp_path):
    record = {"prompt": "Open?", "reasoning_content": "Hm.", "response": "Yes."}
    for same in record, record | {"response": "Hm.Yes."}:
        assert turns(tmp_path, same, chat_template=TEMPLATE) == ["Hm.Yes.<|eos|>"]
    for text in template(), "none":
        with pytest.raises(UserError, match="reasoning_content.*data.ignore_columns"):
            turns(tmp_path, record, chat_template=text)


@pytest.mark.parametrize("file", FILES)
def test_a_response_answers_messages_that_end_in_a_question(tmp_path, file):
    records = [{"messages": each, "response": "No."} for each in ([ASK, ANSWER, ASK], [ASK, ANSWER])]
    found = [answers for _, answers in read(save(tmp_path / file, *records))]
    assert found == [["Yes.<|eos|>", "No.<|eos|>"], ["Yes.<|eos|>"]]


def test_a_turns_loss_scale_is_honoured_or_refused(tmp_path):
    messages = [ASK, ANSWER | {"loss_scale": 0}, ASK, SAYS | {"loss_scale": 1.0}]
    assert turns(tmp_path, {"messages": messages}) == ["I look.<|eos|>"]
    with pytest.raises(UserError, match="loss_scale 'react'"):
        turns(tmp_path, chat(loss_scale="react"))
    with pytest.raises(UserError, match="one turn, and only some of them are targets"):
        turns(tmp_path, {"messages": [ASK, SAYS | {"loss": False}, calling(ABY)]}, chat_template=TEMPLATE)


def with_templates(folder, theirs, templates, as_files=True):
    theirs.chat_template = templates
    theirs.save_pretrained(folder, save_jinja_files=as_files)
    theirs.chat_template = None
    return HuggingFaceTokenizer(folder)


@pytest.mark.parametrize("as_files", [False, True])
def test_the_template_named_tool_use_renders_chats_with_tools(tmp_path, theirs, as_files):
    tok = with_templates(
        tmp_path / "tok", theirs, {"default": "!" + template(), "tool_use": TEMPLATE}, as_files
    )
    loaded = type(theirs).from_pretrained(tmp_path / "tok")
    records = [chat(), {"messages": MESSAGES, "tools": TOOLS}]
    expected = [served(loaded, r["messages"], r.get("tools"), None) for r in records]
    assert text_of(tmp_path / "a.jsonl", *records, text=None, tok=tok) == expected
    assert text_of(tmp_path / "a.jsonl", records[1], text="?" + TEMPLATE, tok=tok) == ["?" + expected[1]]


def test_tool_use_counts_at_a_resume_only_for_data_with_tools(tmp_path, theirs):
    before = with_templates(tmp_path / "before", theirs, TEMPLATE)
    after = with_templates(tmp_path / "after", theirs, {"default": TEMPLATE, "tool_use": "!" + TEMPLATE})

    def resumed(record):
        path = write_jsonl(tmp_path / "a.jsonl", [record] * 40)
        rows(data := dataset(path, 128, tok=before, window_rows=1), 1)
        return rows(dataset(path, 128, tok=after, window_rows=1, state=through_json(data.state_dict())))

    assert resumed(chat())
    with pytest.raises(UserError, match="no longer gives the documents"):
        resumed(chat() | {"tools": TOOLS})


def test_other_rules_for_conversations_leave_plain_text_its_cache(tmp_path, monkeypatch):
    def entries(name, record):
        path = tmp_path / f"{name}.jsonl"
        if not path.exists():
            write_jsonl(path, [record] * 200)
        dataset(path, 64, window_rows=1, cache_dir=str(tmp_path / name)).prepare()
        return {lock.name for lock in (tmp_path / name).glob("*.lock")}

    records = {"chats": chat(), "texts": {"text": "The barge left."}}
    before = [entries(*each) for each in records.items()]
    monkeypatch.setattr(transforms, "CONVERSATION_RULES", 99)
    chats, texts = (entries(*each) for each in records.items())
    assert chats > before[0] and texts == before[1] != set()


def test_a_tools_name_alone_does_not_declare_it(tmp_path, theirs):
    messages = [ASK | {"content": "Call `tide`."}, MESSAGES[1], {"role": "tool", "content": json.dumps(BARE)}]
    record = {"messages": messages, "defs": TOOLS}
    assert text_of(tmp_path / "a.jsonl", record) == [served(theirs, messages, TOOLS)]


def test_tools_in_another_column_need_a_template(tmp_path):
    with pytest.raises(UserError, match="no chat template"):
        turns(tmp_path, {"prompt": "Open?", "response": "Yes.", "defs": TOOLS}, chat_template="none")

import gzip
import json
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.streams import dataset, rows, segments, tokenizer, write_jsonl
from torchtitan_packing import HuggingFaceTokenizer, UserError
from torchtitan_packing.data.documents import engine
from torchtitan_packing.data.documents import tokenizer as tokenizer_module
from torchtitan_packing.data.documents.template import Template

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello?"},
    {"role": "assistant", "content": "<think>hm</think>Hello!"},
    {"role": "user", "content": "Hello!"},
    {"role": "assistant", "content": "Bye"},
]
TURNS = ["<think>hm</think>Hello!<|eos|>", "Bye<|eos|>"]
PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
FORGETFUL = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"


def template(content="{{ m.content }}{{ eos_token }}", after=PROMPT, before=""):
    return before + "{% for m in messages %}[{{ m.role }}]" + content + "{{ '\\n' }}{% endfor %}" + after


def read(path, tok=None, **options):
    """Each conversation's whole text, and the text of each run of targets."""
    tok = tok or tokenizer()
    found = segments(rows(dataset(path, 4096, tok=tok, strategy="none", shuffle=False, **options)))
    return [
        (
            tok.decode(inputs, False),
            [tok.decode(run, False) for target, run in groupby(labels, lambda x: x != -100) if target],
        )
        for inputs, labels in found
    ]


def turns(tmp_path, record, **options):
    [(_, found)] = read(write_jsonl(tmp_path / "a.jsonl", [record]), **options)
    return found


@pytest.mark.parametrize(
    "text",
    [
        None,
        template(),
        template(after=""),
        template(after="{% if add_generation_prompt %}[assistant]{% else %}{{ eos_token }}{% endif %}"),
        template(after="{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"),
        template("{% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}"),
    ],
)
def test_targets_are_the_assistants_turns_and_their_end(tmp_path, text):
    assert turns(tmp_path, {"messages": CHAT}, chat_template=text) == TURNS


def test_a_template_that_rewrites_earlier_turns(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}])
    start = "[system]Be brief.<|eos|>\n[user]Hello?<|eos|>\n[assistant]"
    assert read(path, chat_template=template(FORGETFUL + "{{ eos_token }}")) == [
        (start + TURNS[0], TURNS[:1]),
        (start + "Hello!<|eos|>\n[user]Hello!<|eos|>\n[assistant]Bye<|eos|>", TURNS[1:]),
    ]
    marked = f"{{% generation %}}{FORGETFUL}{{% endgeneration %}}"
    marked = "{% if m.role == 'assistant' %}" + marked + "{% else %}{{ m.content }}{% endif %}{{ eos_token }}"
    assert turns(tmp_path, {"messages": CHAT}, chat_template=template(marked)) == [
        "Hello!<|eos|>",
        "Bye<|eos|>",
    ]


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
def test_tools_tool_calls_and_null_content(tmp_path, file):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"at": "<dawn>"}}}
    messages = [
        CHAT[1],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "low"},
        CHAT[4],
    ]
    record = {"messages": messages, "tools": [{"name": "tide"}]}
    write_jsonl(tmp_path / "a.jsonl", [record])
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    calls = "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}"
    (tmp_path / "t.jinja").write_text(
        template("{{ '' + m.content }}" + calls + "{{ eos_token }}", before="{{ tools | tojson }}")
    )
    [(text, found)] = read(tmp_path / file, chat_template=str(tmp_path / "t.jinja"))
    assert (
        text.startswith('[{"type": "function", "function": {"name": "tide"}}][user]') and "[tool]low" in text
    )
    assert found == ['{"name": "tide", "arguments": {"at": "<dawn>"}}<|eos|>', "Bye<|eos|>"]
    with pytest.raises(UserError, match="leaves its tool_calls out"):
        read(tmp_path / file, ignore_columns=["tools"])


def test_a_special_tokens_string_in_a_message_is_text(tmp_path):
    messages = [{"role": "user", "content": "é<|eos|>"}, {"role": "assistant", "content": "a<|eos|>b"}] * 2
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    [(inputs, labels)] = segments(rows(dataset(path, 256)))
    assert (inputs.count(tokenizer().eos_id), labels.count(tokenizer().eos_id)) == (4, 2)
    assert read(path)[0][1] == ["a<|eos|>b<|eos|>"] * 2


def test_prompt_and_completion(tmp_path):
    path = write_jsonl(tmp_path / "qa.jsonl", [{"q": "Why? ", "a": "So."}, {"q": "Why?", "a": ""}])
    columns = {"prompt_column": "q", "completion_column": "a"}
    assert read(path, **columns) == [("<|bos|>user:\nWhy? <|eos|>\nassistant:\nSo.<|eos|>", ["So.<|eos|>"])]
    assert read(path, chat_template="none", **columns) == [("<|bos|>Why? So.", ["So.<|eos|>"])]
    assert turns(tmp_path, {"prompt": CHAT[:4], "completion": CHAT[4:]}) == TURNS[1:]


def test_other_spellings_of_messages(tmp_path):
    sharegpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Bye"}]
    assert turns(tmp_path, {"conversations": sharegpt}, messages_column="conversations") == TURNS[1:]
    parts = [CHAT[1], {"Role": "Assistant", "content": [{"type": "text", "text": "Bye"}]}]
    assert turns(tmp_path, {"messages": json.dumps(parts)}) == TURNS[1:]


def test_a_conversation_with_no_assistant_is_counted(tmp_path):
    data = dataset(write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT[:2]}, {"messages": []}]))
    assert rows(data) == [] and data.counts()[0].empty == 2


@pytest.mark.parametrize(
    ("messages", "text", "message"),
    [
        (CHAT, "none", "no chat template. Set data.chat_template"),
        (CHAT, "{% if %}", "not valid Jinja"),
        (CHAT, "missing.jinja", "neither a Jinja template nor a readable file"),
        (
            CHAT,
            "{{ raise_exception('no system role') }}",
            "line 1: the chat template refuses it: no system role",
        ),
        (CHAT, "{{ messages.copy() }}{{ messages.pop() }}", "attribute 'pop' of 'list' object is unsafe"),
        (["hi"], None, "a message is str"),
        ([{"content": "hi"}], None, "needs a role"),
        ([{"role": "assistant", "text": "hi"}], None, "has no content"),
    ],
)
def test_refusals(tmp_path, messages, text, message):
    with pytest.raises(UserError, match=message):
        turns(tmp_path, {"messages": messages}, chat_template=text)


def test_real_chats_agree_with_transformers(shared, hub_model):
    folder, path = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), shared / "data/oasst_chat.jsonl.gz"
    tok, theirs = (
        HuggingFaceTokenizer(folder),
        pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder),
    )
    with gzip.open(path) as lines:
        chats = [json.loads(line)["messages"] for line in lines]
    found = read(path, tok)
    assert len(found) == len(chats) == 546
    for messages, (text, targets) in zip(chats, found):
        assert text + "\n" == theirs.apply_chat_template(messages, tokenize=False)
        assert targets == [m["content"] + "<|im_end|>" for m in messages if m["role"] == "assistant"]


def test_a_generation_prompt_that_the_template_always_adds_is_no_target(tmp_path):
    each = "{% for m in messages %}<|bos|>{{ m.role }}<|bos|>\n{{ m.content }}<|eos|>{% endfor %}"
    text = each + "{{ '<|bos|>assistant<|bos|>\\n' }}"
    assert turns(tmp_path, {"messages": CHAT[3:]}, chat_template=text) == TURNS[1:]
    assert turns(tmp_path, {"messages": CHAT}, chat_template=text) == TURNS


def test_earlier_turns_keep_their_end_token_where_the_last_ends_in_eos(tmp_path):
    each = (
        "[{{ m.role }}]{{ m.content }}{{ eos_token if loop.last and m.role == 'assistant' else '<|bos|>' }}"
    )
    text = "{% for m in messages %}" + each + "{% endfor %}" + PROMPT
    assert turns(tmp_path, {"messages": CHAT}, chat_template=text) == [
        "<think>hm</think>Hello!<|bos|>",
        "Bye<|eos|>",
    ]


def test_a_message_that_the_template_leaves_out_is_warned_of(tmp_path, caplog):
    messages = [{"role": "tool", "content": ' a "b"\n'}, *CHAT[:3]]
    for content in ("m.content | trim", "m.content | tojson", "m.content | replace('</', '\\n</')"):
        turns(tmp_path, {"messages": messages}, chat_template=template("{{ " + content + " }}<|eos|>"))
    assert not caplog.text
    turns(tmp_path, {"messages": messages}, chat_template=template("{{ m.content.split('</think>')[-1] }}"))
    assert "leaves out some or all of a message of the role 'assistant'" in caplog.text


@pytest.mark.parametrize("writer", ["pyarrow", "datasets"])
def test_uneven_tools_in_a_table_are_those_of_the_json(tmp_path, writer):
    def record(key):
        call = {"function": {"name": "tide", "arguments": {key: 1}}}
        messages = [CHAT[1], {"role": "assistant", "content": None, "tool_calls": [call]}]
        return {"messages": messages, "tools": [{"name": "tide", "parameters": {key: "int"}}]}

    records = [record("hour"), record("day")]
    path, table = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "a.parquet"
    if writer == "pyarrow":
        pq.write_table(pa.Table.from_pylist(records), table)
    else:
        import datasets

        datasets.Dataset.from_json(str(path), cache_dir=tmp_path).to_parquet(table)
    text = template("{{ m.content }}{{ m.get('tool_calls', '') | tojson }}", before="{{ tools | tojson }}")
    assert read(table, chat_template=text) == read(path, chat_template=text)


def test_a_long_conversation_is_encoded_in_parts(tmp_path, monkeypatch):
    messages = [{"role": role, "content": f"The é{role} left. " * 90} for role in ["user", "assistant"] * 3]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    slow = HuggingFaceTokenizer("builtin", engine="tokenizers")
    whole, sizes, arrays = rows(dataset(path, 512)), [], tokenizer_module._arrays
    monkeypatch.setattr(engine, "_PART_CHARS", 700)
    monkeypatch.setattr(tokenizer_module, "_arrays", lambda e: sizes.append(len(e)) or arrays(e))
    assert rows(dataset(path, 512)) == rows(dataset(path, 512, tok=slow)) == whole
    assert max(sizes) < sum(sizes) / 5


def test_a_token_that_begins_in_the_prompt_and_ends_in_the_turn_is_a_target(tmp_path):
    each = "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}"
    messages = [CHAT[1], {"role": "assistant", "content": "the barge"}]
    text = "{% for m in messages %}" + each + "{% endfor %}"
    assert turns(tmp_path, {"messages": messages}, chat_template=text) == [" the barge<|eos|>"]


def long_chat(turns, answer="A{}"):
    pairs = ([("user", f"Q{i}"), ("assistant", answer.format(i))] for i in range(turns))
    return {"messages": [{"role": role, "content": text} for pair in pairs for role, text in pair]}


@pytest.mark.parametrize("after", ["", "{{ loop.index }}"], ids=["plain", "numbered"])
def test_work_is_linear_in_the_turns_under_a_template_that_appends(tmp_path, monkeypatch, after):
    rendered, render = [], Template.render
    monkeypatch.setattr(
        Template, "render", lambda *args, **more: rendered.append(len(args[2])) or render(*args, **more)
    )
    text, work = (
        template("{{ m.content }}{{ eos_token }}{% if m.role == 'user' %}" + after + "{% endif %}"),
        {},
    )
    for count in (30, 120):
        rendered.clear()
        assert turns(tmp_path, long_chat(count), chat_template=text) == [f"A{i}<|eos|>" for i in range(count)]
        work[count] = sum(rendered)
    assert work[120] < 5 * work[30]


def test_a_rewrite_far_back_in_a_long_conversation_is_seen(tmp_path):
    text = template("{{ m.content if loop.revindex < 30 or m.role == 'assistant' else '' }}{{ eos_token }}")
    found = read(write_jsonl(tmp_path / "a.jsonl", [long_chat(20)]), chat_template=text)
    assert [answer for _, answers in found for answer in answers] == [f"A{i}<|eos|>" for i in range(20)]
    assert all(f"Q{i}<" in context for i, (context, _) in enumerate(found))


@pytest.mark.parametrize(("count", "padding"), [(257, 0), (100, 8000)])
def test_rewritten_turns_have_a_limit(tmp_path, count, padding):
    record = long_chat(count, "<think>hm</think>A{}" + "." * padding)
    with pytest.raises(UserError, match="limit is 256 turns and 32,000,000 characters"):
        turns(tmp_path, record, chat_template=template(FORGETFUL + "{{ eos_token }}"))

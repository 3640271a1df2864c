"""Every chat template that TRL ships, against transformers' own rendering."""

import json
import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
from jinja2 import UndefinedError
from tokenizers import Tokenizer

from tests.data.streams import tokenizer
from torchtitan_packing import HuggingFaceTokenizer, SourceConfig, UserError
from torchtitan_packing.data.documents import turns
from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.documents.messages import conversation
from torchtitan_packing.data.documents.template import Template
from torchtitan_packing.data.sources.records import BrokenRecord
from torchtitan_packing.data.sources.source import Source

# What the model must learn starts with "Mine", and what it must not with "Other".
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "OtherPort"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "OtherTool", "parameters": PARAMETERS}}
]
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "tide", "arguments": {"port": "MinePort"}},
}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


PLAIN = [
    turn("user", "OtherA"),
    turn("assistant", "MineA"),
    turn("user", "OtherB"),
    turn("assistant", "MineB"),
]
CHATS = {
    "system": {"messages": [turn("system", "OtherSystem"), *PLAIN]},
    "reasoning": {
        "messages": [
            m | {"reasoning_content": m["content"].replace("Mine", "MineWhy")} if i % 2 else m
            for i, m in enumerate(PLAIN)
        ]
    },
    "tools": {
        "tools": TOOLS,
        "messages": [
            turn("system", "OtherSystem"),
            PLAIN[0],
            turn("assistant", "", tool_calls=[CALL], reasoning_content="MineWhyCall"),
            turn("tool", "OtherResult", tool_call_id="call00001", name="tide"),
            *PLAIN[1:],
        ],
    },
}
MARKUP = r"<[|｜][^<>\s'\"{}]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|</s>|</assistant>|\[/?[A-Z_]{4,}\]"


@pytest.fixture(scope="module")
def templates():
    if not (trl := find_spec("trl")):
        pytest.skip("trl is not installed")
    return {
        file.stem: file.read_text() for file in sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))
    }


@pytest.fixture(scope="module")
def tokenizers(templates, tmp_path_factory):
    """Ours and transformers', with the markup of all templates as special tokens."""
    folder, plain = tmp_path_factory.mktemp("tokenizer"), Tokenizer.from_file(str(tokenizer().file))
    plain.add_special_tokens(sorted(set(re.findall(MARKUP, " ".join(templates.values())))))
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast(
        tokenizer_object=plain, bos_token="<|bos|>", eos_token="<|eos|>"
    )
    theirs.save_pretrained(folder)
    return HuggingFaceTokenizer(folder), theirs


def reference(theirs, text, chat, count, **options):
    """transformers' text for the first messages. The templates of vision models read only lists of parts."""
    messages = chat["messages"][:count]
    render = partial(theirs.apply_chat_template, tools=chat.get("tools"), chat_template=text, tokenize=False)
    with suppress(UndefinedError):
        try:
            found = render(messages, **options)
        except TypeError:  # The template takes a call's arguments only as JSON text.
            call = CALL | {"function": {"name": "tide", "arguments": json.dumps({"port": "MinePort"})}}
            found = render(
                [m | {"tool_calls": [call]} if "tool_calls" in m else m for m in messages], **options
            )
        if "OtherA" in found:
            return found
    return render([m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages], **options)


def answers(documents, ours):
    """Each run of targets: its context, its text and its last id."""
    for ids, labels, *_ in documents:
        for is_target, run in groupby(range(len(ids)), lambda i, labels=labels: labels[i] != -100):
            if is_target:
                run = list(run)
                yield ours.decode(ids[: run[0]], False), ours.decode(labels[run], False), labels[run[-1]]


def check(ours, theirs, text, chat, documents, unused):
    rendered = partial(reference, theirs, text, chat)
    if isinstance(documents, BrokenRecord):
        if "leaves its tool_calls out" in str(documents):
            assert "MinePort" not in rendered(3)
        else:
            with pytest.raises(Exception, match=re.escape(str(documents).partition(": ")[2])):
                rendered(None)
        return
    numbers = [i for i, message in enumerate(chat["messages"]) if message["role"] == "assistant"]
    theirs_ids = (theirs(rendered(turn + 1), add_special_tokens=False).input_ids for turn in numbers)
    # A template that closes no turn gets one more token, at which generation stops.
    allowed = set(map(tuple, theirs_ids))
    assert all({tuple(ids), tuple(ids[:-1])} & allowed for ids, *_ in documents)
    found = sorted(answers(documents, ours), key=lambda answer: answer[0].count("Other"))
    for turn, (context, answer, last) in zip(numbers, found, strict=True):
        assert "Other" not in answer and "assistant" not in answer.split("Mine")[0]
        for word in re.findall(r"Mine\w+", str(chat["messages"][turn])):
            assert word in answer or ("Why" in word and "assistant.reasoning_content" in unused)
        assert last in ours.special_tokens.values()
        # Where a template has generation marks, they may say otherwise.
        prompt = rendered(turn, add_generation_prompt=True)
        if "endgeneration" not in text and (context + answer).startswith(prompt) and prompt != rendered(turn):
            assert context.rstrip() == prompt.rstrip()


def test_ids_are_those_of_transformers_and_targets_the_assistants_turns(templates, tokenizers, monkeypatch):
    today = SimpleNamespace(now=lambda: datetime(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)
    faults, refused = [], Counter()
    for name, text in templates.items():
        ignored = ("assistant.reasoning_content", "system.content", "tool.content")
        source = Source(SourceConfig(dataset=name, chat_template=text, ignore_columns=ignored), [], "")
        encoder = Encoder(source, tokenizers[0], None)
        for kind, chat in CHATS.items():
            try:
                [documents] = encoder.encode([(0, (0, 0, 0, chat))])
            except UserError:
                assert "OtherTool" not in reference(tokenizers[1], text, chat, None) and kind == "tools"
                refused[kind] += 1
                continue
            refused[kind] += isinstance(documents, BrokenRecord)
            try:
                check(*tokenizers, text, chat, documents, source.notes.unused)
            except AssertionError as error:
                faults.append(f"{name}, {kind}: {error}")
    assert not faults, "\n".join(faults)
    assert refused["reasoning"] == 0 and refused.total() < len(templates) / 2


def test_shortcuts_find_the_turns_that_rendering_every_prefix_does(templates, tokenizers, monkeypatch):
    tools = CHATS["tools"]["messages"]
    odd = [
        m
        for text in ("", " a\n", "<think>a</think>b", "a<|eos|>")
        for m in (PLAIN[0], turn("assistant", text))
    ]
    chats = [odd, PLAIN * 3, CHATS["reasoning"]["messages"] * 3, tools[:2] + tools[2:4] * 5 + tools[4:]]

    def documents(finder, messages, window):
        monkeypatch.setattr(turns, "_WINDOW_TURNS", window)
        with suppress(BrokenRecord):
            return finder.documents(conversation({"messages": messages, "tools": TOOLS}, True))

    for name, text in list(templates.items())[::4]:
        finder = turns.TurnFinder(Template(text, tokenizers[0]), tokenizers[0])
        found = [documents(finder, messages, 2) for messages in chats]
        finder._frame = None
        assert found == [documents(finder, messages, 99) for messages in chats], name

"""Searches the columns that have no role for what a conversation depends on: its tools, media or last answer.

Data sets give these many names, so they are told by their values wherever that is possible.
"""

import re
from collections.abc import Iterator
from typing import Any

from torchtitan_packing.data.documents.messages import Conversation, conversation, with_tools
from torchtitan_packing.data.documents.tools import (
    decoded,
    function_names,
    functions_of,
    is_tool,
    openai_tools,
)
from torchtitan_packing.data.sources.columns import MEDIA_NAME, is_quoted, not_honoured
from torchtitan_packing.data.sources.source import Source

_REPLIES = ("response", "completion", "output")
# Data for reinforcement learning has only a final result in these, so they are not taken for the reply.
_RESULTS = ("answer", "solution", "target")
_MEDIA_FILE = re.compile(
    r"\S+\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|opus|m4a|mp4|avi|mov|mkv|webm)|data:(image|audio|video)/.*",
    re.IGNORECASE,
)
# Shared chats, as in OpenHermes, come with a picture of who shared them, which is no part of the conversation.
_AUTHORS_PICTURE = re.compile(r"avatar|favicon|profile_?(image|photo|pic)", re.IGNORECASE)
_LONGEST_PATH = 1024
_DEEPEST_TOOLS = 3
_DESCRIPTION_START = 20  # A prompt may wrap, escape or cut the rest.
_DECLARATION = re.compile(r"description|parameters|def ")


def whole_conversation(values: dict[str, Any], has_tool_calls: bool, source: Source) -> Conversation:
    """The conversation of a record's values by role, with what its other columns add to it."""
    others = values.get("others")
    settings = has_tool_calls, source.config.ignore_columns, source.reads_weights
    chat = conversation(values, *settings)
    if not others:
        return chat
    lacks_reply = "messages" in values and chat.messages and chat.messages[-1]["role"] != "assistant"
    if lacks_reply and (key := _reply_column(others)):
        chat = conversation(values | {"reply": others[key]}, *settings)
        source.notes.unused.discard(key)
    if not (chat.tools or "tools" in source.config.ignore_columns):
        chat = _with_found_tools(chat, others, source)
    return chat


def has_tools(record: dict[str, Any], source: Source) -> bool:
    ignored = {name.casefold() for name in source.config.ignore_columns}
    kept = {name: value for key, value in record.items() if (name := str(key).casefold()) not in ignored}
    if not all(_is_empty(kept.get(name)) for name in ("tools", "functions")):
        return True
    return "tools" not in ignored and any(any(_tool_lists(value)) for value in kept.values())


def refuse_media(values: dict[str, Any]) -> None:
    for key, value in values.get("others", {}).items():
        if isinstance(value, list):
            value = next((item for item in value if not _is_empty(item)), None)
        if _is_empty(value):
            continue
        is_media = bool(MEDIA_NAME.fullmatch(str(key)))
        if isinstance(value, dict):  # as `datasets` stores a picture or a sound
            is_media = is_media or isinstance(value.get("bytes"), bytes)
            value = value.get("path")
        if not is_media and isinstance(value, str) and _MEDIA_FILE.fullmatch(value[:_LONGEST_PATH]):
            # A file that the conversation names is only its subject, as in a task for a programmer.
            is_media = not is_quoted(value, [item for role, item in values.items() if role != "others"])
        if is_media and not _AUTHORS_PICTURE.search(str(key)):
            raise not_honoured(key, "holds a picture, audio or video, which the model would not be given")


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value in ("", "[]", "null")
    return value is None or (isinstance(value, bool | list | dict) and not value)


def _reply_column(others: dict[str, Any]) -> str | None:
    keys = {str(key).strip().casefold(): key for key, value in others.items() if not _is_empty(value)}
    replies = [keys[name] for name in _REPLIES if name in keys]
    if len(replies) == 1:
        return replies[0]
    if unclear := replies or [keys[name] for name in _RESULTS if name in keys]:
        raise not_honoured(unclear[-1], "may be the reply that its messages lack")
    return None


def _with_found_tools(chat: Conversation, others: dict[str, Any], source: Source) -> Conversation:
    found = [(key, openai_tools(tools)) for key, value in others.items() for tools in _tool_lists(value)]
    found = [(key, tools) for key, tools in found if not _prompt_declares(chat, tools)]
    if found:
        key, tools = found[0]
        for other, other_tools in found[1:]:
            if other_tools != tools:
                raise not_honoured(other, f"holds tools, and {key!r} holds others")
        source.notes.unused.discard(key)
        return with_tools(chat, tools)
    called = function_names(
        [call for turn in chat.targets for call in chat.messages[turn].get("tool_calls", ())]
    )
    if called and not _prompt_names(_prompt(chat), called):
        for key, value in others.items():
            text = str(value)
            if called[0] in text and _DECLARATION.search(text):
                raise not_honoured(
                    key, f"may declare the tool {called[0]!r}, whose calls would be trained with no tools"
                )
    return chat


def _tool_lists(value: Any, depth: int = 1) -> Iterator[list[Any]]:
    if isinstance(value, str) and "name" in value:
        value = decoded(value)
    if isinstance(value, list) and value and all(map(is_tool, value)):
        yield value
    elif isinstance(value, dict) and depth < _DEEPEST_TOOLS:
        for item in value.values():
            yield from _tool_lists(item, depth + 1)


def _prompt(chat: Conversation) -> str:
    texts = [m["content"] for m in chat.messages if m["role"] in ("system", "developer", "user")]
    return "\n".join([*texts, str(chat.variables)])


def _prompt_declares(chat: Conversation, tools: list[Any]) -> bool:
    prompt = _prompt(chat)
    descriptions = [
        str(function["description"]) for function in functions_of(tools) if "description" in function
    ]
    is_described = not descriptions or any(text[:_DESCRIPTION_START] in prompt for text in descriptions)
    return is_described and _prompt_names(prompt, function_names(tools))


def _prompt_names(prompt: str, names: list[str]) -> bool:
    """Whether the prompt has each name as code has it, and not only as a word of a sentence."""
    for name in names:
        is_word = name.isalpha() and name.islower()
        endings = "\"'`(:<\n" if is_word else [""]
        if not any(name + ending in prompt for ending in endings):
            return False
    return True

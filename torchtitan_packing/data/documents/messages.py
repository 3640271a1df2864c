"""Conversations in the shapes that people have, brought to the one form that chat templates read."""

import json
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from torchtitan_packing.data.documents.tools import (
    Call,
    decoded,
    openai_calls,
    openai_tools,
    without_filled_arguments,
)
from torchtitan_packing.data.documents.values import as_dict, as_list, as_text
from torchtitan_packing.data.sources.columns import (
    GEMINI_SYSTEM,
    SYSTEM_COLUMNS,
    TURN_FLAGS,
    WEIGHT_RULE,
    as_weight,
    is_quoted,
    not_honoured,
)
from torchtitan_packing.data.sources.records import BrokenRecord

# A role, `content` as text, perhaps `reasoning_content` and `tool_calls`, and any other field as it came.
Message = dict[str, Any]

KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "tool_result"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
_MESSAGES_AS_JSON = re.compile(r'\[?\s*\{\s*"(role|from|content|value)"')
# axolotl's, which choose a part of a turn.
_PARTIAL_FLAGS = ("train_detail", "training_detail")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    targets: list[int]
    """The numbers of the messages that are trained on."""

    tools: list[Any]
    variables: dict[str, Any]
    """For the template, as in TRL's `chat_template_kwargs`."""

    weights: dict[int, float] = field(default_factory=dict)
    """The loss weights that are not 1, by the number of their message."""


def prompt_text(values: dict[str, Any]) -> str:
    """Alpaca's `input` and Dolly's `context` follow the instruction."""
    return paragraphs(values, "prompt", "context", "input")


def paragraphs(values: dict[str, Any], *roles: str) -> str:
    return "\n\n".join(filter(None, (_column_text(values[role], role) for role in roles if role in values)))


def _column_text(value: Any, role: str) -> str:
    if role in GEMINI_SYSTEM and isinstance(content := decoded(value), dict):
        value = content.get("parts", value)
    return as_text("".join(map(_part_text, value)) if isinstance(value, list) else value, role)


def calls_as_completion(values: dict[str, Any]) -> dict[str, Any]:
    """Turns xLAM's query and its calls into a prompt and its completion, which is empty if there are none."""
    calls = as_list(values.pop("calls"), "answers")
    turn = {"role": "tool_call", "content": json.dumps(calls, ensure_ascii=False, default=str)}
    return values | {"completion": [turn] if calls else ""}


def chosen_as_completion(values: dict[str, Any]) -> dict[str, Any]:
    """Turns a preference record into a prompt and its completion. `chosen` may be the whole conversation."""
    chosen = values.pop("chosen")
    prompt = as_list(values.pop("messages"), "messages") if "messages" in values else values.get("prompt")
    if isinstance(chosen, str) and _MESSAGES_AS_JSON.match(chosen):  # as in a CSV cell
        chosen = as_list(chosen if chosen[0] == "[" else f"[{chosen}]", "chosen")
    chosen = [chosen] if isinstance(chosen, dict) else chosen
    if isinstance(chosen, list) and chosen and _role(_fields(chosen[0])) in ("system", "developer", "user"):
        prompt = chosen[:-1]
        chosen = chosen[-1:]
    if prompt is None and chosen:
        raise BrokenRecord("its chosen answer has no prompt. Name that column with data.prompt_column")
    return values | {"prompt": prompt or "", "completion": chosen}


def conversation(
    values: dict[str, Any], has_tool_calls: bool, ignored: Collection[str] = (), reads_weights: bool = True
) -> Conversation:
    """From a record's values by role. `has_tool_calls` says whether the template knows that field."""
    if "messages" in values:
        items = as_list(values["messages"], "messages")
        is_alone = values.keys() <= {"messages", "others"}
        if is_alone and all(map(is_plain, items)):  # the usual record, which needs no conversion
            return Conversation(items, [n for n, m in enumerate(items) if m["role"] == "assistant"], [], {})
        turns = [(message, True) for message in _chat_messages(items)]
        if "reply" in values:
            turns += [(message, True) for message in _answers(values["reply"])]
    else:
        prompt = values["prompt"]
        prompt = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt_text(values)}]
        turns = [(message, True) for message in _history(values.get("history"))]
        turns += [(message, False) for message in _chat_messages(prompt)]
        turns += [(message, True) for message in _answers(values["completion"])]
    messages = _system(values, [_fields(message) for message, _ in turns[:1]])
    weights: dict[int, float] = {}  # of the targets
    for given, by_default in turns:
        message = given
        flag = None
        is_call = False
        if not is_plain(given):
            fields = _fields(given)
            flag = _take_weight(fields, reads_weights)
            message = _message(fields, has_tool_calls)
            is_call = "tool_calls" in message or _role(fields) in _CALLING_ROLES
        if flag and message["role"] != "assistant":
            raise BrokenRecord(
                f"a message of the role {message['role']!r} is marked as a target; only an assistant's can be"
            )
        weight = float(message["role"] == "assistant" and by_default) if flag is None else flag
        if is_call and messages and messages[-1]["role"] == message["role"] == "assistant":
            if weight != weights.get(len(messages) - 1, 0):
                raise BrokenRecord(
                    "a call and the messages before it are one turn, and only some of them are targets, "
                    "or their weights differ"
                )
            messages[-1] = _one_turn(messages[-1], message)
            continue
        if weight:
            weights[len(messages)] = weight
        messages.append(message)
    targets = list(weights)
    weights = {turn: weight for turn, weight in weights.items() if weight != 1}
    _check_roles([message["role"] for message in messages], ignored)
    _add_reasoning(messages, targets, values.get("reasoning_content"))
    tools = as_list(values.get("tools"), "tools") + as_list(values.get("functions"), "functions")
    options = as_dict(values.get("chat_template_kwargs"), "chat_template_kwargs")
    variables = values.get("variables", {}) | {k: v for k, v in options.items() if v is not None}
    return with_tools(Conversation(messages, targets, [], variables, weights), openai_tools(tools))


def with_tools(chat: Conversation, tools: list[Any]) -> Conversation:
    if not tools:
        return chat
    messages = map_calls(chat.messages, lambda call: without_filled_arguments(call, tools))
    return replace(chat, messages=messages, tools=tools)


def map_calls(messages: list[Message], change: Callable[[Call], Call]) -> list[Message]:
    return [
        m | {"tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m for m in messages
    ]


def _answers(completion: Any) -> list[Any]:
    if isinstance(completion, list):
        return _chat_messages(completion)
    if isinstance(completion, dict) and "role" in completion:
        return _chat_messages([completion])
    return [{"role": "assistant", "content": as_text(completion, "completion")}]


def _one_turn(first: Message, call: Message) -> Message:
    """A model says its text and makes all its calls before it stops, though a log may have a message for each."""
    turn = first | call
    for key in "content", "reasoning_content":
        if key in turn:
            turn[key] = "\n".join(as_text(m[key], key) for m in (first, call) if m.get(key))
    if "tool_calls" in turn:
        turn["tool_calls"] = [*first.get("tool_calls", ()), *call.get("tool_calls", ())]
    return turn


def _check_roles(roles: list[str], ignored: Collection[str]) -> None:
    """A message of an unknown role is context, unless it stands where an answer is missing."""
    for number, role in enumerate(roles):
        if role in KNOWN_ROLES or f"{role}.role" in ignored:
            continue
        before = next((other for other in reversed(roles[:number]) if other in KNOWN_ROLES), None)
        after = next((other for other in roles[number:] if other in KNOWN_ROLES), None)
        if "assistant" not in roles or (before in ("user", "tool") and after != "assistant"):
            raise BrokenRecord(
                f"an answer is missing where it has the role {role!r}, which is none of "
                f"{', '.join(KNOWN_ROLES)}. Rename the role with data.transform, or add "
                f'"{role}.role" to data.ignore_columns to keep its messages as context'
            )


def _add_reasoning(messages: list[Message], targets: list[int], reasoning: Any) -> None:
    """Gives a column's reasoning to the last answer, unless the conversation has that text."""
    if not reasoning or not targets or is_quoted(reasoning, messages):
        return
    if messages[targets[-1]].get("reasoning_content") or any(
        "tool_calls" in m for m in messages[: targets[-1]]
    ):
        raise not_honoured("reasoning_content", "fits no single answer")
    messages[targets[-1]] = messages[targets[-1]] | {
        "reasoning_content": as_text(reasoning, "reasoning_content")
    }


def _chat_messages(items: list[Any]) -> list[Any]:
    """Converts OpenAI's Responses items, Anthropic's blocks and Gemini's parts. Others stay as they are."""
    if not all(isinstance(item, dict) for item in items):
        return items
    messages: list[Message] = []
    was_block = False
    for item in items:
        is_block = item.get("type") in ("reasoning", "function_call") and not item.get("role")
        if is_block or item.get("type") == "function_call_output":
            item = {"role": "assistant" if is_block else "user", "content": [item]}
        elif item.get("type") == "message":
            item = {key: value for key, value in item.items() if key not in ("type", "id", "status")}
        elif isinstance(item.get("parts"), list) and not item.get("content"):
            rest = {key: value for key, value in item.items() if key != "parts"}
            item = rest | {"role": item.get("role") or "user", "content": list(map(_block, item["parts"]))}
        # The items of one response are one turn.
        both_answer = messages and messages[-1].get("role") == item.get("role") == "assistant"
        if (is_block or was_block) and both_answer:
            last = messages.pop()
            item = last | item | {"content": _parts(last.get("content")) + _parts(item.get("content"))}
        messages.append(item)
        was_block = is_block
    return [plain for message in messages for plain in _without_blocks(message)]


def _block(part: Any) -> Any:
    """One of Gemini's parts as Anthropic's block."""
    if not isinstance(part, dict):
        return part
    if isinstance(call := part.get("functionCall") or part.get("function_call"), dict):
        return call | {"type": "tool_use", "input": call.get("args")}
    if isinstance(result := part.get("functionResponse") or part.get("function_response"), dict):
        return result | {"type": "tool_result", "content": result.get("response")}
    return part | {"type": "thinking"} if part.get("thought") else part


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content or ""]


def _without_blocks(message: Message) -> list[Message]:
    """Moves reasoning and tool calls from the content into their fields, and tool results into messages."""
    if not isinstance(message.get("content"), list):
        return [message]
    texts = []
    thoughts = list[str]()
    calls = []
    results = []
    for part in message["content"]:
        block = {k: v for k, v in part.items() if v is not None} if isinstance(part, dict) else {}
        kind = block.get("type")
        link = block.get("call_id") or block.get("tool_use_id") or block.get("id")
        if kind in ("thinking", "reasoning"):
            thought = (
                block.get("thinking") or block.get("content") or block.get("summary") or block.get("text")
            )
            thoughts += map(_part_text, _parts(thought))
        elif kind in ("tool_use", "function_call"):
            arguments = block.get("input", block.get("arguments", {}))
            function = {"name": block.get("name"), "arguments": arguments}
            calls.append({"type": "function", "function": function} | ({"id": link} if link else {}))
        elif kind in ("tool_result", "function_call_output"):
            result = block.get("content", block.get("output"))
            results.append(
                {"role": "tool", "content": result, "tool_call_id": link, "name": block.get("name")}
            )
        elif kind != "redacted_thinking":  # which is encrypted
            texts.append(part)
    fields = {"reasoning_content": "\n\n".join(thoughts), "tool_calls": calls}
    rest = message | {"content": texts} | {key: value for key, value in fields.items() if value}
    return results if results and not (texts or thoughts or calls) else [*results, rest]


def is_plain(message: Any) -> bool:
    """Whether a message needs no conversion, like most: it has a known role and text, and nothing else."""
    is_pair = isinstance(message, dict) and len(message) == 2
    return is_pair and message.get("role") in KNOWN_ROLES and isinstance(message.get("content"), str)


def _history(value: Any) -> list[Message]:
    """Earlier pairs of a question and its answer, as LLaMA-Factory has them."""
    pairs = as_list(value, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BrokenRecord("its history is not a list of [question, answer] pairs")
    return [
        {"role": role, "content": text} for pair in pairs for role, text in zip(("user", "assistant"), pair)
    ]


def _system(values: dict[str, Any], first: list[dict[str, Any]]) -> list[Message]:
    """The system column as a message, unless the conversation begins with that very message."""
    text = paragraphs(values, *SYSTEM_COLUMNS)
    repeated = any(_role(fields) == "system" and _content(fields) == text for fields in first)
    return [{"role": "system", "content": text}] if text and not repeated else []


def _fields(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise BrokenRecord(f"a message is {type(message).__name__}, not an object with a role and content")
    fields = {str(key).strip().lower(): value for key, value in message.items()}
    if not fields.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise BrokenRecord(f"a message has no content; its keys are {list(message)}")
    # A table holds null in place of the keys that a message lacks.
    return {key: value for key, value in fields.items() if value is not None}


def _take_weight(fields: dict[str, Any], reads_weights: bool) -> float | None:
    """The turn's loss weight, if it says: the product of its flags. With 0 the turn is only context."""
    if not reads_weights:
        fields.pop("loss_scale", None)  # Earlier releases did not know it.
    said = {key: fields.pop(key) for key in (*TURN_FLAGS, "masked", *_PARTIAL_FLAGS) if key in fields}
    weights = []
    for key, value in said.items():
        weight = as_weight(value)
        if weight is None or (key not in TURN_FLAGS and weight not in (0, 1)):
            raise BrokenRecord(
                f"a message has the {key} {repr(value)[:40]}, which cannot be honoured: a turn has one weight, "
                f"{WEIGHT_RULE}"
            )
        weights.append(1 - weight if key == "masked" else weight)  # torchtune's says the opposite
    if any(weights) and not all(weights):
        raise BrokenRecord(f"the flags of a message contradict each other: {said}")
    return math.prod(weights) if weights else None


def _role(fields: dict[str, Any]) -> str:
    role = fields.get("from") or fields.get("role")
    if not isinstance(role, str):
        raise BrokenRecord(f"a message needs a role that is text; its keys are {list(fields)}")
    return _ROLES.get(role.strip().lower(), role.strip().lower())


def _content(fields: dict[str, Any]) -> str:
    content = fields.get("value", fields.get("content", ""))
    if isinstance(content, list):
        return "".join(map(_part_text, content))
    if isinstance(content, dict) and _role(fields) in ("tool", *_CALLING_ROLES):
        return json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str):
        raise BrokenRecord(
            f"the content of a message is {type(content).__name__}, not text, a list of parts or null"
        )
    return content


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    given = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
    kind = str(given.get("type", "text"))
    text = given.get("text", given.get("value", given.get("content")))
    if not kind.endswith("text") or not isinstance(text, str):
        raise BrokenRecord(
            f"a part of a message is not text: it has the type {kind!r} and the keys {list(given)}"
        )
    if flags := given.keys() & TURN_FLAGS:
        raise BrokenRecord(
            f"a part of a message has a {flags.pop()}, which can be honoured only for a whole turn"
        )
    return text


def _message(fields: dict[str, Any], has_tool_calls: bool) -> Message:
    role = _role(fields)
    content = _content(fields)
    message = {key: value for key, value in fields.items() if key not in ("from", "value", "function_call")}
    if reasoning := next((message[key] for key in REASONING if key in message), None):
        message = {k: v for k, v in message.items() if k not in REASONING or v != reasoning}
        message["reasoning_content"] = reasoning
    calls = message.pop("tool_calls", None)
    calls = fields.get("function_call") or calls  # OpenAI's older form
    if role in _CALLING_ROLES:
        role = "assistant"
        if has_tool_calls and content:  # otherwise the call stays the text that it is
            calls = content
            content = ""
    message |= {"role": role, "content": content}
    if calls := openai_calls(calls):  # some templates take an empty list for a call
        message["tool_calls"] = calls
    return message

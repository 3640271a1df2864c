"""Renders a chat template as transformers does, and learns its conventions from a few trial conversations."""

import json
import re
from collections.abc import Callable, Iterator, MutableMapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from torchtitan_packing.data.documents.messages import REASONING, Conversation, Message
from torchtitan_packing.data.documents.tokenizer import ESCAPE, HuggingFaceTokenizer, any_of
from torchtitan_packing.data.sources.records import BrokenRecord
from torchtitan_packing.errors import UserError

# Unicode sets these noncharacters aside for a program's own use, like the tokenizer's ESCAPE.
OPEN = "\ufdd0"
CLOSE = "\ufdd1"
STAND_IN = "\ufdd3"
END_OF_CONTEXT = "\ufdd4"
RESERVED = re.compile("[\ufdd0-\ufdd4]")
PROBE_QUESTION = {"role": "user", "content": "?"}
PROBE_TURN = {"role": "assistant", "content": STAND_IN}
_TODAY = datetime(2025, 1, 1)  # the real date would change the stream from one day to the next

_NO_COLUMNS = {"messages", "tools", "add_generation_prompt", "continue_final_message"}


def template_text(setting: str | None, tokenizer: HuggingFaceTokenizer | None) -> str | None:
    """The template that `data.chat_template` selects."""
    if setting is None:
        return tokenizer.chat_template if tokenizer else None
    if setting.lower() == "none":
        return None
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.chat_template is neither a Jinja template nor a readable file: {error}"
        ) from error


def tool_template_text(setting: str | None, tokenizer: HuggingFaceTokenizer) -> str | None:
    """The tokenizer's template named `tool_use`, which transformers takes for a conversation with tools."""
    if setting is not None:
        return None
    folder = tokenizer.folder
    if (file := folder / "additional_chat_templates/tool_use.jinja").is_file():
        return file.read_text(encoding="utf-8-sig")
    config = folder / "tokenizer_config.json"
    # Any template file replaces all the templates of the config.
    has_files = (folder / "chat_template.jinja").is_file() or any(file.parent.glob("*.jinja"))
    if has_files or not config.is_file():
        return None
    named = json.loads(config.read_bytes()).get("chat_template")
    if isinstance(named, list):
        named = {each["name"]: each["template"] for each in named}
    return named.get("tool_use") if isinstance(named, dict) else None


class _GenerationMarks(Extension):
    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_wrap"), [], [], body).set_lineno(line)

    def _wrap(self, caller: Callable[[], str]) -> str:
        return OPEN + caller() + CLOSE


class _Sandbox(ImmutableSandboxedEnvironment):
    """Halves the time of a rendering, which Jinja spends on its sandbox's checks and on chained globals."""

    _safe: set[tuple[type, str]] = set()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr  # all that Jinja's answer depends on
        if key not in self._safe and super().is_safe_attribute(obj, attr, value):
            self._safe.add(key)
        return key in self._safe

    def make_globals(self, d: MutableMapping[str, Any] | None) -> dict[str, Any]:
        return {**self.globals, **(d or {})}


def _raise(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML
    return text.replace(ascii(ESCAPE)[1:-1], ESCAPE) if ensure_ascii else text


def unmarked(text: str) -> str:
    return text.replace(OPEN, "").replace(CLOSE, "")


def _names(node: nodes.Node) -> Iterator[nodes.Name]:
    """In the order in which they are read and assigned."""
    if isinstance(node, nodes.Name):
        yield node
    for child in [node.node, node.target] if isinstance(node, nodes.Assign) else node.iter_child_nodes():
        yield from _names(child)


class Template:
    def __init__(self, text: str, tokenizer: HuggingFaceTokenizer) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarks, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            tokenizer.named_tokens, raise_exception=_raise, strftime_now=_TODAY.strftime
        )
        try:
            self._template = environment.from_string(text)
        except jinja2.TemplateError as error:
            raise UserError(f"The chat template (data.chat_template) is not valid Jinja: {error}") from error
        self._text = text
        self._words = set(re.findall(r"\w+", text))
        self._tokenizer = tokenizer
        self._in_parts = False
        self.trailer = ""
        if STAND_IN not in self._trial(PROBE_TURN):  # that of a vision model may read only lists of parts
            self._in_parts = True
            self._in_parts = STAND_IN in self._trial(PROBE_TURN)
        self.trailer = self._standing_prompt()

    def render(self, chat: Conversation, messages: list[Message], prompt: bool = False) -> str:
        """Renders `messages` with the tools and variables of `chat`, and without the `trailer`.

        OPEN and CLOSE stand where the template has generation marks.
        """
        try:
            text = self._template.render(
                {"tools": chat.tools or None, "documents": None} | chat.variables,
                messages=[self._as_read(message) for message in messages],
                add_generation_prompt=prompt,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise BrokenRecord(f"the chat template refuses it: {error}") from None
        return text if prompt else text.removesuffix(self.trailer)

    def text(self, chat: Conversation, messages: list[Message], prompt: bool = False) -> str:
        return unmarked(self.render(chat, messages, prompt))

    def mentions(self, name: str) -> bool:
        return name in self._words

    @cached_property
    def variables(self) -> set[str]:
        """The names that the template expects of its caller, such as `enable_thinking`."""
        environment = self._template.environment
        tree = environment.parse(self._text)
        first_uses: dict[str, str] = {}
        for name in _names(tree):
            first_uses.setdefault(name.name, name.ctx)
        # Jinja also lists the template's own variables, if they are assigned within an `if`.
        undeclared = meta.find_undeclared_variables(tree) - _NO_COLUMNS - environment.globals.keys()
        return {name for name in undeclared if first_uses.get(name) == "load"}

    @cached_property
    def shows_one_call(self) -> bool:
        """Whether the template shows the first of a turn's calls, and passes over the others."""
        turn = probe_call("{}" if self.argument_type is str else {})
        [call] = turn["tool_calls"]
        second = call | {"function": call["function"] | {"name": STAND_IN}}
        text = self._trial(turn | {"tool_calls": [call, second]})
        return bool(text) and STAND_IN not in text

    @cached_property
    def closing_tokens(self) -> list[str]:
        """The markup after an answer's content, whether or not the tokenizer calls it special."""
        return any_of(self._tokenizer.markup_tokens).findall(self._trial(PROBE_TURN).partition(STAND_IN)[2])

    @cached_property
    def argument_type(self) -> type:
        """What a call's arguments must be: `dict`, `str` for JSON text, or `object` if they may stay as they are.

        OpenAI's format has JSON text, which most templates would quote once more.
        """
        arguments = {"key": "value"}
        as_text, as_object = (self._trial(probe_call(given)) for given in (json.dumps(arguments), arguments))
        if as_text == as_object or repr(arguments) in as_object:
            return object
        return dict if as_object else str

    def _as_read(self, message: Message) -> Message:
        if "reasoning_content" in message:  # templates differ in its name
            message = dict.fromkeys(REASONING, message["reasoning_content"]) | message
        if self._in_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def _trial(self, answer: Message) -> str:
        messages = [PROBE_QUESTION, answer]
        try:
            return self.text(Conversation(messages, [], [], {}), messages)
        except BrokenRecord:
            return ""

    def _standing_prompt(self) -> str:
        """Returns the generation prompt if the template always appends it. It is no part of the last turn."""
        header, _, tail = self._trial(PROBE_TURN).partition(STAND_IN)
        rests = (tail[match.end() :] for match in self._tokenizer.special_pattern.finditer(tail))
        return next((rest for rest in rests if rest.strip() and header.endswith(rest)), "")


def probe_call(arguments: Any) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": "name", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}

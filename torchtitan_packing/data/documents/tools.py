"""Tools and their calls in the forms that people have, brought to OpenAI's, which a server gives a template.

tool    {"type": "function", "function": {"name": "tide", "description": "...", "parameters": {...}}}
call    {"type": "function", "function": {"name": "tide", "arguments": {"port": "Aby"}}}
"""

import json
import re
from contextlib import suppress
from typing import Any

from torchtitan_packing.data.sources.records import BrokenRecord

Call = dict[str, Any]

# OpenAI's name comes first in each, and then those of Anthropic, MCP, Gemini and LangChain.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_ARGUMENT_KEYS = ("arguments", "input", "args", "parameters")
_GEMINI_GROUPS = ("functionDeclarations", "function_declarations")
_TYPE_KEYS = ("type", "anyOf", "oneOf", "allOf", "enum", "$ref")
_JSON_TYPES = {
    **{name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")},
    **dict.fromkeys(("list", "tuple", "set"), "array"),
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
}
_PYTHON_TYPE = re.compile(r"(\w+)(?:\[(.*)\])?")
_OPTIONAL = re.compile(r",\s*(optional|default).*")


def decoded(value: Any) -> Any:
    """The list or object that a text holds as JSON. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def openai_tools(given: list[Any]) -> list[Any]:
    tools = []
    for tool in map(_without_nulls, map(decoded, given)):
        if not isinstance(tool, dict):
            tools.append(tool)
        elif group := _first_key(tool, _GEMINI_GROUPS):
            tools += openai_tools(_with_json_types(tool[group]))
        elif isinstance(function := decoded(tool.get("function")), dict):
            typed = tool if "type" in tool else {"type": "function"} | tool
            tools.append(typed | {"function": _function(function)})
        elif "name" in tool and tool.get("type", "function") in ("function", "custom"):
            function = {key: value for key, value in tool.items() if key not in ("type", "cache_control")}
            tools.append({"type": "function", "function": _function(function)})
        else:  # a server's own tool, such as a web search
            tools.append(tool)
    return tools


def is_tool(value: Any) -> bool:
    """Whether a value declares a function in one of these forms. A call does not."""
    tool = decoded(value)
    if not isinstance(tool, dict):
        return False
    function = tool.get("function") or tool
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return bool(_first_key(tool, _GEMINI_GROUPS))
    has_schema = _first_key(function, _SCHEMA_KEYS) is not None
    signs = has_schema + ("description" in function) + (tool.get("type") == "function")
    return signs >= 2 and "arguments" not in function


def function_names(items: list[Any]) -> list[str]:
    """The names in tools or calls that have OpenAI's form."""
    return [str(function["name"]) for function in functions_of(items) if "name" in function]


def functions_of(items: list[Any]) -> list[dict[str, Any]]:
    inner = (item.get("function") for item in items if isinstance(item, dict))
    return [function for function in inner if isinstance(function, dict)]


def _first_key(fields: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if fields.get(key) is not None), None)


def _function(fields: dict[str, Any]) -> dict[str, Any]:
    found = _first_key(fields, _SCHEMA_KEYS)
    if not found:
        return fields
    schema = decoded(fields[found])
    if isinstance(schema, dict) and schema and all(map(_is_parameter, schema.values())):
        schema = _object_schema(schema)
    renamed = {"parameters" if key == found else key: value for key, value in fields.items()}
    return renamed | {"parameters": schema}


def _is_parameter(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _object_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """xLAM has no schema around its parameters, and gives them Python's types, such as `List[int], optional`."""
    properties = {}
    required = []
    for name, given in parameters.items():
        kind = _OPTIONAL.sub("", given["type"])
        properties[name] = given | _type_schema(kind)
        is_required = kind == given["type"] and "default" not in given
        if isinstance(given.get("required"), bool):
            is_required = properties[name].pop("required")
        if is_required:
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _type_schema(kind: str) -> dict[str, Any]:
    match = _PYTHON_TYPE.fullmatch(kind)
    if not match or match[1].lower() not in _JSON_TYPES:
        return {"type": kind}
    schema: dict[str, Any] = {"type": _JSON_TYPES[match[1].lower()]}
    if match[2] and match[1].lower() == "list":
        schema["items"] = _type_schema(match[2])
    return schema


def _with_json_types(value: Any) -> Any:
    """Gemini writes types in capitals."""
    if isinstance(value, list):
        return list(map(_with_json_types, value))
    if not isinstance(value, dict):
        return value
    fields = {key: _with_json_types(item) for key, item in value.items()}
    return fields | _type_schema(fields["type"]) if _is_parameter(fields) else fields


def _without_nulls(value: Any) -> Any:
    """Data that has been in a table has the keys of all other records, as nulls. A default may be a true null."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if not isinstance(value, dict):
        return value
    is_schema = any(isinstance(value.get(key), str | list) for key in _TYPE_KEYS)
    kept = ("default", "const") if is_schema else ()
    return {key: _without_nulls(item) for key, item in value.items() if item is not None or key in kept}


def openai_calls(given: Any) -> list[Call]:
    """From one call or a list of calls, either of which may be JSON text."""
    calls = _parsed(given) or []
    return list(map(_call, calls if isinstance(calls, list) else [calls]))


def _call(given: Any) -> Call:
    call = _fields(given)
    if "function" in call:
        function = _fields(call["function"])
    else:
        function = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {"id": call["id"]} if "id" in call else {}
    found = _first_key(function, _ARGUMENT_KEYS)
    function = {"arguments" if key == found else key: value for key, value in function.items()}
    function.setdefault("arguments", {})
    call.setdefault("type", "function")
    return call | {"function": function}


def _fields(given: Any) -> dict[str, Any]:
    fields = _parsed(given)
    if not isinstance(fields, dict):
        raise BrokenRecord("its tool_calls are not a list of objects")
    return {key: value for key, value in fields.items() if value is not None}


def without_filled_arguments(call: Call, tools: list[Any]) -> Call:
    """Drops the null arguments that the call's tool does not have, since a table has filled those in."""
    function = call["function"]
    named = (tool for tool in functions_of(tools) if tool.get("name") == function.get("name"))
    schema = next(named, {}).get("parameters")
    return call | {"function": function | {"arguments": _declared(function["arguments"], schema)}}


def _declared(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_declared(item, schema.get("items")) for item in value]
    known = schema.get("properties")
    if not (isinstance(value, dict) and isinstance(known, dict)):
        return value
    return {
        key: _declared(item, known.get(key))
        for key, item in value.items()
        if item is not None or key in known
    }


def with_arguments_as(call: Call, kind: type) -> Call:
    """Gives a call's arguments as an object (`dict`) or as JSON text (`str`)."""
    arguments = call["function"]["arguments"]
    if kind is dict and isinstance(arguments, str):
        arguments = _parsed(arguments or "{}")
    elif kind is str and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError):
        raise BrokenRecord(
            f"a tool call or its arguments are text that is not JSON: {value[:60]!r}"
        ) from None

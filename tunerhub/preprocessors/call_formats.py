"""The ways in which chat templates write tool calls, and how each is read back.

transformers' `parse_response` needs a `response_template`, which few tokenizers have and which knows nothing of our
prelude. So it reads only what none of the formats here does.
"""

import ast
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing import parse_response

from tunerhub.data.rows import Number
from tunerhub.preprocessors.cells import as_json
from tunerhub.textfile import unique_keys

Function = tuple[str, Any]
"""A call's name and arguments."""

_CONSTANTS = {"true": True, "false": False, "null": None}
_MALFORMED = (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(
    parse_float=Number, parse_constant=_refuse_constant, object_pairs_hook=unique_keys, strict=False
)


class Cursor:
    """A place in a reply. Its methods raise `ValueError` where the text is not what they expect."""

    def __init__(self, text: str, schemas: Mapping[str, Any]) -> None:
        """`schemas` has the parameters of each tool on offer."""
        self.text, self.schemas, self.place = text, schemas, 0

    def find(self, pattern: str) -> Any:
        """The match, if the pattern comes next after any white space. The cursor then moves past it."""
        match = regex.compile(rf"\s*(?:{pattern})", regex.DOTALL).match(self.text, self.place)
        if match:
            self.place = match.end()
        return match

    def take(self, pattern: str) -> Any:
        match = self.find(pattern)
        if not match:
            raise ValueError(f"expected {pattern}")
        return match

    def json(self) -> Any:
        self.take("")
        value, self.place = _JSON.raw_decode(self.text, self.place)
        return value


class Format(NamedTuple):
    opening: Any
    """A compiled `regex` for how a call starts."""
    read: Callable[[Cursor], list[Function]]
    """From the start of the opening."""
    is_marked: bool = True
    """False if ordinary text may look so. It then counts only at the start of an answer."""

    def calls(self, text: str, schemas: Mapping[str, Any]) -> tuple[list[dict[str, Any]], int]:
        """The calls at the start of a text, and where they end. None if any is malformed, or of no tool on offer."""
        cursor = Cursor(text, schemas)
        try:
            functions = self.read(cursor)
            as_json(functions).encode()  # An escape may stand for half a character.
        except _MALFORMED:
            return [], 0
        if not all(isinstance(name, str) and name in schemas and isinstance(given, dict) for name, given in functions):
            return [], 0
        calls = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in functions]
        return calls, cursor.place


def _from_object(call: Any) -> Function:
    key = "parameters" if "parameters" in call else "arguments"
    if not isinstance(call, dict) or call.keys() - {"name", key, "id", "type"}:
        raise ValueError("not a call")
    arguments = call.get(key, {})
    return call["name"], _JSON.decode(arguments) if isinstance(arguments, str) else arguments


def _typed(text: str, schema: Any) -> Any:
    """XML writes the text "1" as it does the number, so only the tool's schema tells them apart."""
    types = _types(schema)
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    try:
        value = _JSON.decode(text)
    except ValueError:
        if not text.startswith(("{", "[", "True", "False", "None")):
            return text
        try:
            value = _python_value(ast.parse(text, mode="eval").body)  # As Jinja writes a value by itself.
        except _MALFORMED:
            return text
    return text if isinstance(value, str) else value


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    declared = schema.get("type")
    types = list(declared) if isinstance(declared, list) else [declared]
    if any(isinstance(choice, str) for choice in schema.get("enum", ())):
        types.append("string")
    if schema.get("nullable"):
        types.append("null")
    return types + [name for key in ("anyOf", "oneOf") for choice in schema.get(key, ()) for name in _types(choice)]


def _xml_arguments(cursor: Cursor, name: str, pair: str) -> Function:
    schema = cursor.schemas[name]
    properties = schema.get("properties") if isinstance(schema, dict) else None
    known = properties if isinstance(properties, dict) else {}
    pairs = [match.groups() for match in iter(partial(cursor.find, pair), None)]
    return name, unique_keys([(key, _typed(text, known.get(key))) for key, text in pairs])


def _tagged(cursor: Cursor) -> list[Function]:
    """JSON, as in Hermes, Qwen and our own text; the XML of Qwen3-Coder; or that of GLM."""
    cursor.take("<tool_call>")
    if cursor.find(r"(?=\{)"):
        function = _from_object(cursor.json())
    elif cursor.find("<function="):
        name = cursor.take(r"([^>\n]+)>")[1]
        function = _xml_arguments(cursor, name, r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>")
        cursor.take("</function>")
    else:
        name = cursor.take(r"([^<\n]+)")[1].strip()
        function = _xml_arguments(cursor, name, r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>")
    cursor.take("</tool_call>")
    return [function]


def _mistral(cursor: Cursor) -> list[Function]:
    cursor.take(r"\[TOOL_CALLS\]")
    named = cursor.find(r"([^\[\]{\n]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")
    return [(named[1], cursor.json())] if named else [_from_object(call) for call in cursor.json()]


def _deepseek(cursor: Cursor) -> list[Function]:
    cursor.take("<｜tool▁calls▁begin｜>")
    functions = []
    while cursor.find("<｜tool▁call▁begin｜>"):
        fenced = cursor.find(r"function<｜tool▁sep｜>([^\n]+)\n```json")
        name = (fenced or cursor.take("([^<]+)<｜tool▁sep｜>"))[1]
        functions.append((name, cursor.json()))
        cursor.take(r"(?:```\s*)?<｜tool▁call▁end｜>")
    cursor.take("<｜tool▁calls▁end｜>")
    return functions


def _harmony(cursor: Cursor) -> list[Function]:
    """gpt-oss's. The template names the tool before the channel, and the model after it."""
    header = r"(?:<\|channel\|>\w+ )?to=functions\.([^\s<]+)(?:<\|channel\|>\w+)? ?(?:<\|constrain\|>)?\w*<\|message\|>"
    return [(cursor.take(header)[1], cursor.json())]


def _gemma(cursor: Cursor) -> list[Function]:
    """Gemma 4's: JSON with bare keys, and a token for a quotation mark."""
    name, body = cursor.take(r"<\|tool_call>call:([^{]+)(.*?)<tool_call\|>").groups()
    parts = body.split('<|"|>')
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = [regex.sub(r"([^{}\[\],:]+):", r'"\1":', part) for part in parts[::2]]
    parts[::2] = [regex.sub(r"(?<=[:,\[])None\b", "null", part) for part in parts[::2]]
    return [(name, _JSON.decode("".join(parts)))]


def _python(cursor: Cursor) -> list[Function]:
    """MiniCPM3's, LFM's and OLMo's. The text is only parsed, and nothing of it runs."""
    fenced = r"<\|tool_call_start\|>\s*(?:```python)?(?P<code>.*?)(?:```\s*)?<\|tool_call_end\|>"
    code = cursor.take(f"{fenced}|<function_calls>(?P<code>.*?)</function_calls>")["code"]
    functions = []
    for statement in ast.parse(code.strip()).body:
        value = statement.value if isinstance(statement, ast.Expr) else statement
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError("not a call with named arguments")
            pairs = [(keyword.arg, _python_value(keyword.value)) for keyword in call.keywords]
            functions.append((ast.unparse(call.func), unique_keys(pairs)))
    return functions


def _python_value(node: ast.expr) -> Any:
    return json.loads(json.dumps(ast.literal_eval(_Constants().visit(node)), allow_nan=False))


class _Constants(ast.NodeTransformer):
    """The templates write values as JSON does."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_CONSTANTS[node.id])


def _bare_json(cursor: Cursor) -> list[Function]:
    """Llama 3's."""
    call = cursor.json()
    if call.keys().isdisjoint(("parameters", "arguments")):
        raise ValueError("an answer in JSON")
    cursor.find(";")
    return [_from_object(call)]


def _name_and_json(cursor: Cursor) -> list[Function]:
    """What GLM-4 writes untuned. Its template can't, so a run learns our text."""
    return [(cursor.take(r"([^\n]+)\n")[1], cursor.json())]


def _declared(field: dict[str, Any], cursor: Cursor) -> list[Function]:
    closing = _delimiter(field, "close") or r"\Z"
    template = {"start_anchor": "<tunerhub>", "fields": {"tool_calls": field}}
    tools = [{"name": name, "parameters": schema} for name, schema in cursor.schemas.items()]
    calls = parse_response(cursor.take(f".+?(?:{closing})")[0], template, prefix="", tools=tools)["tool_calls"]
    return [_from_object(call["function"]) for call in (calls if isinstance(calls, list) else [calls])]


def _delimiter(field: dict[str, Any], side: str) -> str:
    literals = field.get(side) or ()
    listed = [literals] if isinstance(literals, str) else literals
    return field.get(f"{side}_pattern") or "|".join(map(regex.escape, listed))


def declared_field(tokenizer: Any) -> dict[str, Any]:
    """How the tokenizer's own `response_template` says that calls are written. Empty if it has none."""
    return (getattr(tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls", {})


def formats(tokenizer: Any, names: list[str]) -> list[Format]:
    """All of them, since a model may have been published with one and tuned on another. `names` are the tools'."""
    known = [
        Format(regex.compile("<tool_call>"), _tagged),
        Format(regex.compile(r"\[TOOL_CALLS\]"), _mistral),
        Format(regex.compile("<｜tool▁calls▁begin｜>"), _deepseek),
        Format(regex.compile(r"<\|channel\|>\w+ to=functions\."), _harmony),
        Format(regex.compile(r"to=functions\."), _harmony, is_marked=False),
        Format(regex.compile(r"<\|tool_call>"), _gemma),
        Format(regex.compile(r"<\|tool_call_start\|>|<function_calls>"), _python),
        Format(regex.compile(r'\{\s*"(?:name"|type":\s*"function")'), _bare_json, is_marked=False),
        Format(regex.compile(rf"(?:{'|'.join(map(regex.escape, names))})\n\{{"), _name_and_json, is_marked=False),
    ]
    field = declared_field(tokenizer)
    opening = _delimiter(field, "open")
    return [*known, Format(regex.compile(opening, regex.DOTALL), partial(_declared, field))] if opening else known

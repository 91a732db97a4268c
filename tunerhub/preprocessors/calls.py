"""Tools, their calls, and which call a result answers."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from tunerhub.errors import RowError, brief, some
from tunerhub.preprocessors import cells, providers
from tunerhub.preprocessors.keys import PREFIX, Keys, is_empty

Call = dict[str, Any]

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)


class Result(NamedTuple):
    what: str
    call_id: str | None
    clues: Sequence[str]
    """Its name and its other keys' values, which may be a call's id or name."""


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for number, item in enumerate(cells.items(value, "tools"), 1):
        given = cells.structure(item, "a tool")
        if not isinstance(given, Mapping):
            raise RowError(f"a tool must be a JSON schema, but is {brief(item, 60)}")
        tools += [_tool(tool, f"tool {number}") for tool in providers.tools(given, f"tool {number}")]
    return tools


def named_tools(value: Any) -> list[dict[str, Any]]:
    """`read_tools`, for tools that a model is to call: each has a name of its own."""
    tools = read_tools(value)
    names = set()
    for number, tool in enumerate(tools, 1):
        name = tool["function"].get("name") if isinstance(tool["function"], Mapping) else None
        if not (name and isinstance(name, str)):
            raise RowError(f"tool {number} has no name")
        if name in names:
            raise RowError(f"two tools are named {brief(name)}")
        names.add(name)
    return tools


def _tool(given: Mapping[str, Any], what: str) -> dict[str, Any]:
    """A schema goes into the prompt whole. Of what is around it, templates write only the type."""
    if given.get("function") is not None:
        wrapper = Keys(given, what)
        kept = {key: wrapper.take(key) for key in list(wrapper.left) if key in ("type", "function", "strict")}
        wrapper.close()
        return kept | {"function": cells.structure(given["function"], what)}
    is_built_in = given.get("type") not in (None, "function") and not given.keys() & {"description", "parameters"}
    if is_built_in or is_empty(given):
        raise RowError(f"{what} is no function with a schema: {brief(given, 60)}. Give its schema, or remove it")
    wrapping = (("type", "function"), ("function", None))
    schema = {key: value for key, value in given.items() if (key, value) not in wrapping}
    return {"type": "function", "function": schema}


def read_calls(value: Any, name: str) -> list[Call]:
    if is_empty(value):
        return []
    return [read_call(item, name) for item in cells.items(value, f"the tool call of {name}")]


def read_call(value: Any, name: str) -> Call:
    what = f"the tool call of {name}"
    given = cells.structure(value, what)
    outer = Keys(given if isinstance(given, Mapping) else {}, what)
    wrapped = outer.take("function") if isinstance(outer.left.get("function"), Mapping) else None
    inner = outer if wrapped is None or is_empty(wrapped) else Keys(wrapped, what)
    function = inner.take("name")
    if not function:
        raise RowError(f"{what} has no name: {brief(value, 60)}")
    arguments = cells.structure(inner.take("arguments", "parameters", "input", "args"), f"the `arguments` of {name}")
    call_id = outer.take("call_id", "tool_call_id", "tool_use_id", "id")
    if outer.left.get("type") in ("function", "function_call", "tool_call", "tool_use"):
        outer.take("type")
    weight = outer.weight() * inner.weight()
    outer.close()
    inner.close()
    call: Call = {} if is_empty(call_id) else {"id": str(call_id)}
    call |= {"type": "function", "function": {"name": function, "arguments": arguments or {}}}
    return with_weight(call, weight)


def with_weight(call: Call, weight: int) -> Call:
    return call if weight else {**call, "weight": 0}


def split_thought(value: Any) -> tuple[str, Any]:
    """The reasoning and the calls in a ShareGPT call, which LLaMA-Factory lets begin with a thought."""
    if not isinstance(value, str):
        return "", value
    match = _THOUGHT.match(value)
    thought = match.group(1).strip("\n") if match else ""
    rest = value[match.end() :] if match else value
    is_tagged = rest.lstrip().startswith("<tool_call>") and not _TAGGED.sub("", rest)
    return thought, _TAGGED.findall(rest) if is_tagged else rest


def order_of(results: Sequence[Result], calls: Sequence[Call]) -> list[int]:
    """The results' indices in the order of the calls, since most templates tie the two by position alone."""
    ids = Counter(call["id"] for call in calls if call.get("id"))
    _check_ids(results, ids)
    if len(calls) < 2:
        return list(range(len(results)))
    by_id = {call["id"]: place for place, call in enumerate(calls) if ids[call.get("id")] == 1}
    taken: dict[int, int] = {}  # The index of each call's result.
    for index, result in enumerate(results):
        call_id = next((clue for clue in (result.call_id, *result.clues) if clue in by_id), None)
        if call_id is not None and taken.setdefault(by_id[call_id], index) != index:
            raise RowError(f"{result.what} is a second result of the call {call_id!r}. Join the two")
    _place_the_rest(results, calls, taken)
    gap = next((place for place in range(len(taken)) if place not in taken), None)
    if gap is not None:
        raise RowError(
            f"{results[taken[max(taken)]].what} answers call {max(taken) + 1} of its turn, but call {gap + 1} "
            f"({calls[gap]['function']['name']}) has no result, so the two would be confused. Add that result"
        )
    return [taken[place] for place in sorted(taken)]


def _check_ids(results: Sequence[Result], ids: Collection[str]) -> None:
    for result in results:
        if ids and result.call_id and result.call_id not in ids:
            raise RowError(
                f"{result.what} answers the call {result.call_id!r}, but the calls before it are "
                f"{some(map(repr, ids))}. Mend the id, or add {PREFIX}tool_call_id to preprocessor.ignore "
                "if the results are in the calls' order"
            )


def _place_the_rest(results: Sequence[Result], calls: Sequence[Call], taken: dict[int, int]) -> None:
    """A result without an id answers the first open call of its name, or else the first open call."""
    placed = set(taken.values())
    by_name: dict[str, list[int]] = {}
    for place in reversed(range(len(calls))):
        if place not in taken:
            by_name.setdefault(str(calls[place]["function"]["name"]), []).append(place)
    unnamed = []
    for index, result in enumerate(results):
        if index in placed:
            continue
        places = next((by_name[clue] for clue in result.clues if by_name.get(clue)), None)
        if places:
            taken[places.pop()] = index
        else:
            unnamed.append(index)
    free = [place for place in range(len(calls) + len(results)) if place not in taken]
    taken.update(zip(free, unnamed, strict=False))

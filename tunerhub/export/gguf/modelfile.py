"""Ollama's Modelfile, with a Go template that writes the prompts of training."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import resources

from tunerhub.export.gguf import FILE
from tunerhub.export.gguf.architectures import Architecture
from tunerhub.export.gguf.turns import END, START, SYSTEM, TOOLS, Case, Turns
from tunerhub.preprocessors.adapting import TOOL
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.renderer import QUESTION, Renderer, TemplateError

_CONDITIONS = ("$.System", "$.Tools", "$last")
"""One for each field of a `Case`."""
# Go would write `required` before `properties`, which nobody's schemas do.
_TOOL = (
    '{{ $schema := .Function.Parameters }}{{ $more := "" }}'
    '{{ with $schema.Required }}{{ $more = printf `,"required":%s` (json .) }}{{ end }}'
    '{{ with $schema.Defs }}{{ $more = printf `%s,"$defs":%s` $more (json .) }}{{ end }}'
    '{{ $tool := printf `{"type":"function","function":{"name":%s,"description":%s,'
    '"parameters":{"type":%s,"properties":%s%s}}}` '
    "(json .Function.Name) (json .Function.Description) (json $schema.Type) (print $schema.Properties) $more }}"
)
# Calling a template that doesn't exist is the one way to fail, and its name is the message.
_FAIL = '{{ template "the template of training has no place for these messages" $ }}'
_THOUGHT = Conversation([QUESTION, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHi"}, dict(QUESTION)])


class Modelfile:
    def __init__(self, renderer: Renderer | None, bos: str, architecture: Architecture) -> None:
        """`bos` is the token that Ollama puts in front by itself, if any. With no renderer, a prompt is continued."""
        self._bos, self._architecture = bos, architecture
        self._is_chat = renderer is not None
        self._has_tools = bool(renderer and renderer.shows("look_up", [QUESTION], [TOOL]))
        self._turns = renderer and ((self._has_tools and _exact(renderer, True)) or _exact(renderer, False))

    @property
    def is_possible(self) -> bool:
        return bool(self._turns) or not self._is_chat

    def text(self, system: str | None, stops: Sequence[str]) -> str:
        template = _Template(self._turns, self._bos).text() if self._turns else "{{ .Prompt }}"
        lines = [f"FROM ./{FILE}", "", f'TEMPLATE """{template}"""', ""]
        if system and self._turns:
            # The template writes it too, for a chat without one. So nothing is lost if it can't be quoted.
            lines += [f'SYSTEM """{system}"""' if _can_quote(system) else "# The system prompt is in the template.", ""]
        lines += [f'PARAMETER stop """{token}"""' for token in stops if _can_quote(token)]
        lines += ["# Greedy, as `tunerhub chat` is.", "PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
        return "\n".join(lines) + "\n"

    def remarks(self) -> Iterator[str]:
        """Where Ollama's prompt is not that of training."""
        turns = self._turns
        if not self.is_possible:
            yield "There is no Modelfile, since Ollama's templates can't write this chat template's prompts."
        if not turns:
            return
        if turns.with_tools:
            yield (
                "Ollama sorts a tool's properties and a call's arguments by name, and drops keys of a schema that it "
                "doesn't know. If the training data had them otherwise, its prompt differs, and so may its calls. "
                "docs/gguf.md says how to write them for Ollama."
            )
        elif self._has_tools:
            yield "Ollama's templates can't write tools as this chat template does, so it refuses requests with tools."
        if not turns.are_exact(" {}\n"):
            yield "In Ollama, white space at the start or end of a message may be trimmed otherwise than in training."
        if not (turns.writes(_THOUGHT) or self._architecture.ollama_drops_thoughts):
            yield "In Ollama, earlier answers keep their <think> text, which the template of training takes out."
        if any("strftime_now" in source for source in turns.renderer.sources):
            yield "Ollama's template has the date of the export, where the chat template writes the day's."


class _Template:
    """Go's text/template. The model's text is all in string literals, so none of it is ever read as code."""

    def __init__(self, turns: Turns, bos: str) -> None:
        self.turns, self.bos = turns, bos

    def text(self) -> str:
        lines = [*self._call_tag(), f'{{{{- $previous := "{START}" }}}}{{{{ $last := false }}}}']
        lines.append("{{- range $at, $message := .Messages }}{{ $last = eq (len (slice $.Messages $at)) 1 }}")
        if not self.turns.may_start_with("assistant"):  # Ollama cuts a long chat anywhere.
            lines.append(f'{{{{- if and (eq $previous "{START}") (ne .Role "user") }}}}{{{{ continue }}}}{{{{ end }}}}')
        lines += ['{{- if eq .Role "user" }}', *self._part("user", ".Content")]
        lines += ['{{- else if eq .Role "assistant" }}{{ if or .Content (not .ToolCalls) }}']
        lines += [*self._part("assistant", ".Content"), "{{- end }}"]
        if self.turns.with_tools:
            lines += ["{{- range .ToolCalls }}", *self._part("name", ".Function.Name")]
            lines += [*self._part("arguments", ".Function.Arguments"), "{{- end }}"]
            lines += ['{{- else if eq .Role "tool" }}', *self._part("tool", ".Content")]
        else:
            lines.append(f"{{{{- if .ToolCalls }}}}{_FAIL}{{{{ end }}}}")
        lines.append(f'{{{{- else if ne .Role "system" }}}}{_FAIL}{{{{ end }}}}{{{{ end }}}}')
        # A last message that is an answer is continued.
        lines.append(f'{{{{- if not (eq $previous "{START}" "assistant") }}}}')
        lines += [*self._gaps(END), "{{- end }}"]
        return "\n".join([*lines, *self._styles()])

    def _part(self, kind: str, value: str) -> Iterator[str]:
        yield from self._gaps(kind)
        yield f'  {{{{- $previous = "{kind}" }}}}{self._styled(kind, value)}'

    def _gaps(self, kind: str) -> Iterator[str]:
        known = {before: texts for (before, after), texts in self.turns.gaps.items() if after == kind}
        for at, (before, texts) in enumerate(known.items()):
            if before == START:
                texts = {case: text.removeprefix(self.bos) for case, text in texts.items()}
            yield f'  {{{{- {"else if" if at else "if"} eq $previous "{before}" }}}}{self._choice(texts)}'
        if kind in ("name", "tool"):  # The chat was cut before them.
            yield f'  {{{{- else if eq $previous "{START}" }}}}{{{{ continue }}}}'
        yield f"  {{{{- else }}}}{_FAIL}{{{{ end }}}}"

    def _choice(self, texts: Mapping[Case, str], field: int = 0) -> str:
        """Asks only what makes a difference."""
        if len(set(texts.values())) == 1:
            return self._literal(next(iter(texts.values())))
        sides = [{case: text for case, text in texts.items() if case[field] == value} for value in (True, False)]
        choices = [self._choice(side, field + 1) for side in sides if side]
        if len(set(choices)) == 1:
            return choices[0]
        return f"{{{{ if {_CONDITIONS[field]} }}}}{choices[0]}{{{{ else }}}}{choices[1]}{{{{ end }}}}"

    def _literal(self, text: str) -> str:
        slots = {SYSTEM: self._styled("system", "$.System")}
        if self.turns.with_tools:
            between = f"{{{{ if $index }}}}{{{{ {_quoted(self.turns.between_tools)} }}}}{{{{ end }}}}"
            tool = f'{_TOOL}{{{{ template "{self.turns.styles["tools"]}" $tool }}}}'
            slots[TOOLS] = f"{{{{ range $index, $_ := $.Tools }}}}{between}{tool}{{{{ end }}}}"
        pieces = filter(None, re.split(f"({SYSTEM}|{TOOLS})", text))
        return "".join(slots.get(piece) or f"{{{{ {_quoted(piece)} }}}}" for piece in pieces)

    def _styled(self, kind: str, value: str) -> str:
        style = self.turns.styles[kind]
        if style == "text":
            return f"{{{{ {value} }}}}"
        if style != "trimmed":
            value = f"(print {value})" if kind == "arguments" else f"(json {value})"
        return f'{{{{ template "{style}" {value} }}}}'

    def _styles(self) -> Iterator[str]:
        used = set(self.turns.styles.values())
        used |= {"json"} if "indented" in used else set()
        definitions = resources.files(__package__).joinpath("styles.gotmpl").read_text("utf-8").strip().split("\n\n")
        return (text for text in definitions if text.split('"')[1] in used)

    def _call_tag(self) -> Iterator[str]:
        """Ollama finds calls in an answer by the first plain text under a test of `.ToolCalls`. This never holds."""
        if self.turns.with_tools:
            call, prompt = (next(iter(self.turns.gaps["user", kind].values())) for kind in ("name", END))
            tag = re.findall(r"[\w<>\[\]|/]+", call.removeprefix(prompt).partition("{")[0])
            yield f"{{{{- if and false .ToolCalls }}}}{tag[-1] if tag else '{ '}{{{{ end }}}}"


def _exact(renderer: Renderer, with_tools: bool) -> Turns | None:
    with suppress(TemplateError):
        turns = Turns(renderer, with_tools)
        if turns.are_exact():
            return turns
    return None


def _quoted(text: str) -> str:
    """A string in Go. A Modelfile's parser drops what can't be printed, and takes three quotes for the end."""
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n"}
    spelt = (escapes.get(letter) or (letter if letter.isprintable() else f"\\U{ord(letter):08x}") for letter in text)
    return f'"{"".join(spelt)}"'


def _can_quote(text: str) -> bool:
    """Between three quotes there are no escapes."""
    return '"""' not in text and text.strip('"') == text and text.replace("\n", "").isprintable()

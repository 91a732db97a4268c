"""The step of the prelude with which an empty system message gives no system prompt at all."""

from contextlib import suppress

from tunerhub.errors import RowError
from tunerhub.preprocessors import prelude
from tunerhub.preprocessors.messages import Message
from tunerhub.preprocessors.renderer import MARK, MARKED_ANSWER, OTHER_MARK, QUESTION, Renderer

STEPS = ("drop_empty_system", "cut_empty_system")
STAYS = "the system prompt is empty, but this template still writes a turn for it, or a default of its own"
_MARKED_QUESTION: Message = {"role": "user", "content": OTHER_MARK}


def step(renderer: Renderer) -> prelude.Prelude:
    """`renderer` has no default system prompt but the template's own.

    Without its message, a template with such a default would write that. So the message stays, and the turn that it
    gives is cut from the text. If that turn can't be told from what is around it, it stays too.
    """
    with suppress(RowError):  # The template may take no system message.
        head, mark, tail = renderer.render(_with_system(MARK)).partition(MARK)
        if mark and len(renderer.render([_MARKED_QUESTION])) > len(head + tail):
            turn = _empty_turn(renderer, head, tail.partition(OTHER_MARK)[0])
            return prelude.cut_empty_system(turn) if turn and turn in renderer.render(_with_system("")) else {}
    return prelude.step("drop_empty_system")


def _with_system(text: str) -> list[Message]:
    return [{"role": "system", "content": text}, _MARKED_QUESTION]


def _empty_turn(renderer: Renderer, head: str, before_question: str) -> str | None:
    """It has only the role's name and a control token, which no message may hold, so it is never a message's text."""
    later = renderer.render([QUESTION, MARKED_ANSWER, _MARKED_QUESTION]).partition(MARK)[2].partition(OTHER_MARK)[0]
    opening = later.removeprefix(renderer.habits.terminator + renderer.habits.closing)
    start = renderer.tokenizer.bos_token or ""
    if head.startswith(start) and not (start and opening.startswith(start)):  # SmolLM2's opens every turn.
        head = head.removeprefix(start)
    turn = head + before_question.removesuffix(opening)
    is_bare = renderer.control.sub("", turn).strip().lower() in ("", "system")
    return turn if is_bare and before_question.endswith(opening) and renderer.control.search(head) else None

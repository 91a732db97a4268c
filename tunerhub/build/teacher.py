"""Opening a trainer's teacher, as any saved model is opened."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tunerhub import console
from tunerhub.build.builder import Builder
from tunerhub.build.saved_model import SavedModel
from tunerhub.config.layers import Trust, from_python
from tunerhub.data.store import Examples
from tunerhub.errors import UserError
from tunerhub.forward.readout import Readout
from tunerhub.models.family import check_length
from tunerhub.runs import signature
from tunerhub.training.teacher import LoadedTeacher

TEACHER = "trainer.teacher"
# What says where and how models run, and so holds for both.
_SHARED = (
    *("hub", "model.attn_implementation", "model.device_map", "model.trust_remote_code", "model.use_kernels"),
    *("train.device", "train.packing", "train.micro_batch_tokens"),
)


def open_teacher(student: Builder) -> SavedModel | None:
    """Without its weights. The student's tokenizer must have its added tokens by now."""
    named = student.trainer.teacher_name
    if named is None:
        return None
    nodes = {node: student.job.config.get(node) for node in _SHARED}
    nodes |= {"model.dtype": student.settings.model.dtype, "model.revision": named.revision}
    if named.bits:
        nodes["tuner"] = {"type": "qlora", "bits": named.bits}
    with _as_the_teachers(named.name):
        teacher = SavedModel(named.name, [from_python("the student", nodes, Trust.LITERAL)])
    if teacher.model_config.is_encoder_decoder or teacher.classifies:
        kind = "a classifier" if teacher.classifies else "an encoder-decoder"
        raise UserError(f"{TEACHER} = {named.name!r} is {kind}, but a teacher must be a causal model.")
    _check_vocabulary(teacher, student)
    return teacher


def fingerprint(teacher: SavedModel | None) -> dict[str, str | None]:
    """For a run's signature."""
    return {TEACHER: signature.weights(teacher.source, None)["model.name"]} if teacher else {}


def load_readout(student: Builder, teacher: SavedModel | None, data: Sequence[Examples]) -> Readout:
    """The trainer's, with its teacher loaded if it has one."""
    if teacher is None:
        return student.trainer.readout(None)
    with _as_the_teachers(teacher.name):
        model = teacher.load().requires_grad_(False)
        if any(np.any(student.trainer.new_tokens(rows)) for rows in data):  # Samples go on to the student's limit.
            _, largest = student.at_their_largest(student.trainer, data)
            check_length(model, teacher.length_limit, max(rows.longest for rows in largest))
        executor = teacher.build_executor(teacher.engine, model, student.trainer, data)
    bits = getattr(teacher.tuner.options, "bits", None)
    console.say(f"teacher: {teacher.name}{f', in {bits} bits' if bits else ''}; {executor.scorer.path}")
    tokens = max(student.tokenizer.get_vocab().values()) + 1
    return student.trainer.readout(LoadedTeacher(executor, tokens))


def _check_vocabulary(teacher: SavedModel, student: Builder) -> None:
    """By the tokenizers, since models of one family pad their embeddings to different sizes."""
    theirs, ours = _tokens_by_id(teacher.tokenizer), _tokens_by_id(student.tokenizer)
    different = [index for index in theirs.keys() | ours.keys() if theirs.get(index) != ours.get(index)]
    if not different:
        return
    first = min(different)
    in_teacher, in_student = (repr(tokens[first]) if first in tokens else "missing" for tokens in (theirs, ours))
    student_name = student.source.named.name or "the student"
    raise UserError(
        f"{TEACHER} = {teacher.name!r} has another tokenizer than {student_name}, so their "
        f"probabilities don't compare. {len(different):,} ids differ: the first, {first}, is {in_teacher} for the "
        f"teacher and {in_student} for the student. Use a teacher of the student's family, and add no tokens. "
        "Or let this one write answers with `tunerhub predict`, and train on those."
    )


def _tokens_by_id(tokenizer: Any) -> dict[int, str]:
    return {index: token for token, index in tokenizer.get_vocab().items()}


@contextmanager
def _as_the_teachers(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        message = str(error).replace("model.name", TEACHER).replace("model.revision", f"{TEACHER}_revision")
        raise UserError(message if TEACHER in message else f"{TEACHER} = {name!r}: {message}") from error

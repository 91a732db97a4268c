"""The flags that choose the objective: `--task_type`, and `--rlhf_type` with each method's own."""

from collections.abc import Callable
from typing import Any

from tunerhub.compat.swift.flags import Flags, Nodes
from tunerhub.compat.swift.updates import Batch

_PROBLEMS = {
    "regression": "regression",
    "single_label_classification": "single_label",
    "multi_label_classification": "multi_label",
}
_REWARDS: dict[str, dict[str, Any]] = {
    "accuracy": {"type": "math", "column": "solution", "extract": r"\A(?:.*?<answer>(.*?)</answer>|(.*))"},
    "format": {"type": "regex", "pattern": r"\A<think>.*?</think>\s*<answer>.*?</answer>\Z"},
    "react_format": {"type": "regex", "pattern": r"\A<think>.*?</think>\s*Action:.*?Action Input:"},
}
_DIVERGENCES = {0: "forward", 0.5: "jsd", 1: "reverse"}


def name_of(flags: Flags) -> str:
    """ms-swift's own word for the method."""
    if flags.command == "rlhf":
        return str(flags["rlhf_type"])
    return "seq_cls" if flags["task_type"] == "seq_cls" or flags.has("num_labels") else "sft"


def trainer(flags: Flags, batch: Batch) -> Nodes:
    nodes = _METHODS[name_of(flags)](flags, batch)
    return nodes | (flags.nodes("router_aux_loss_coef") if flags["router_aux_loss_coef"] else {})


def _loss_type(flags: Flags, *known: str) -> str:
    """The first is the default."""
    name = flags.get("loss_type", known[0])
    if name not in known:
        flags.refuse("loss_type", f"for {name_of(flags)}, tunerhub has only {', '.join(known)}")
    return str(name)


def _sft(flags: Flags, batch: Batch) -> Nodes:
    _loss_type(flags, "cross_entropy")
    return {"trainer.type": "sft"}


def _classify(flags: Flags, batch: Batch) -> Nodes:
    _loss_type(flags, "cross_entropy")
    problem = "regression" if flags["num_labels"] == 1 else "auto"
    nodes = {"trainer.type": "classify", "trainer.problem": _PROBLEMS.get(flags["problem_type"], problem)}
    return nodes | flags.nodes("num_labels")


def _dpo(flags: Flags, batch: Batch) -> Nodes:
    _check_reference(flags)
    loss = _loss_type(flags, "sigmoid", "ipo", "hinge")
    nodes = {"trainer.type": "dpo", "trainer.beta": flags.get("beta", 0.1), "trainer.loss": loss}
    if loss == "ipo":
        nodes["trainer.per_token"] = True
    return nodes | flags.nodes("rpo_alpha", *(["label_smoothing"] if loss == "sigmoid" else []))


def _orpo(flags: Flags, batch: Batch) -> Nodes:
    return {"trainer.type": "orpo", "trainer.beta": flags.get("beta", 0.1)}


def _simpo(flags: Flags, batch: Batch) -> Nodes:
    """ms-swift's SimPO is a loss of its CPO."""
    is_cpo = flags["rlhf_type"] == "cpo"
    if flags.get("loss_type", "sigmoid" if is_cpo else "simpo") != "simpo":
        flags.refuse("loss_type" if flags.has("loss_type") else "rlhf_type", "of CPO's losses, tunerhub has only simpo")
    if flags["label_smoothing"]:
        flags.refuse("label_smoothing", "only DPO has it")
    nodes = {"trainer.type": "simpo", "trainer.beta": flags.get("beta", 0.1 if is_cpo else 2)}
    return nodes | flags.nodes("simpo_gamma", "cpo_alpha")


def _kto(flags: Flags, batch: Batch) -> Nodes:
    _check_reference(flags)
    _loss_type(flags, "kto")
    nodes = {"trainer.type": "kto", "trainer.beta": flags.get("beta", 0.1)}
    return nodes | flags.nodes("desirable_weight", "undesirable_weight")


def _reward_model(flags: Flags, batch: Batch) -> Nodes:
    return {"trainer.type": "reward"}


def _grpo(flags: Flags, batch: Batch) -> Nodes:
    beta = flags.get("beta", 0.04)
    if beta:
        _check_reference(flags)
    if flags["teacher_model"]:
        flags.refuse("teacher_model", "only gkd has a teacher")
    prompts, left_over = divmod(batch.size, max(1, flags["num_generations"]))
    if left_over:
        flags.refuse("num_generations", f"it must divide the {batch.size} samples of an update")
    nodes = {"trainer.type": "grpo", "trainer.rewards": _rewards(flags), "trainer.loss": _grpo_loss(flags, batch)}
    nodes |= flags.nodes("num_generations", "num_iterations", "epsilon", "epsilon_high", "scale_rewards")
    return nodes | {"trainer.beta": beta} | _sampling(flags, batch) | {"train.batch_size": prompts}


def _grpo_loss(flags: Flags, batch: Batch) -> str:
    loss = _loss_type(flags, "grpo", "dapo", "dr_grpo", "bnpo")
    if loss == "bnpo":  # A mean over the tokens of each pass, which is one of the others only at the extremes.
        if batch.per_device not in (1, batch.size):
            flags.refuse("loss_type", "bnpo depends on how an update is cut into passes; dapo is the same without that")
        loss = "grpo" if batch.per_device == 1 else "dapo"
    if flags["importance_sampling_level"] == "token":
        return loss
    if loss != "grpo" and flags["num_iterations"] > 1:  # In a first update all ratios are 1.
        flags.refuse("importance_sampling_level", "it needs --loss_type grpo")
    return "gspo" if loss == "grpo" else loss


def _rewards(flags: Flags) -> dict[str, dict[str, Any]]:
    rewards = {}
    for name in flags["reward_funcs"]:
        if name not in _REWARDS:
            advice = "Write it as in docs/rewards.md, and add --cfg trainer.rewards.NAME.type=FILE.py:CLASS"
            flags.refuse("reward_funcs", f"tunerhub has no {name!r}, but only {', '.join(_REWARDS)}. {advice}")
        rewards[name] = dict(_REWARDS.get(name, {}))
    revisions = iter(flags["reward_model_revision"] or ())
    for number, name in enumerate(flags["reward_model"] or (), 1):
        rewards[f"model_{number}"] = {"type": "model", "name": name, "revision": next(revisions, None)}
    weights = flags.numbers("reward_weights")
    if weights and len(weights) != len(rewards):
        flags.refuse("reward_weights", f"there are {len(rewards)} rewards, but {len(weights)} weights")
    for reward, weight in zip(rewards.values(), weights, strict=False):
        reward["weight"] = weight
    return rewards


def _distill(flags: Flags, batch: Batch) -> Nodes:
    if not flags["teacher_model"]:
        flags.refuse("teacher_model", "it is needed, since a model is not its own teacher here")
    divergence = _DIVERGENCES.get(flags.get("beta", 0.5))
    if divergence is None:
        flags.refuse("beta", "for gkd, tunerhub has only 0, 0.5 and 1")
    nodes = {"trainer.type": "distill", "trainer.divergence": divergence}
    return nodes | flags.nodes("teacher_model", "teacher_model_revision", "lmbda") | _sampling(flags, batch)


def _sampling(flags: Flags, batch: Batch) -> Nodes:
    for name, whole in (("generation_batch_size", batch.size), ("steps_per_generation", batch.passes)):
        if flags.get(name, whole) != whole:
            flags.refuse(name, f"each update draws its own samples, so it must be {whole}")
    if flags.get("top_p", 1) != 1:
        flags.refuse("top_p", "training samples from all tokens, with the probabilities that its loss has")
    return {
        "trainer.max_new_tokens": flags["max_new_tokens"] or flags["max_completion_length"],
        "trainer.temperature": flags.get("temperature", 0.9),
        "train.drop_last": True,
    }


def _check_reference(flags: Flags) -> None:
    """Ours is the model as the run began. ms-swift's has no adapter unless it is named again."""
    if flags.get("ref_model", flags["model"]) != flags["model"]:
        flags.refuse("ref_model", "the reference is the model as the run began, so it must be --model")
    if list(flags["ref_adapters"]) != list(flags["adapters"]):
        flags.refuse("ref_adapters", "the reference is the model as the run began, so it must name --adapters too")


_METHODS: dict[str, Callable[[Flags, Batch], Nodes]] = {
    "sft": _sft,
    "seq_cls": _classify,
    "dpo": _dpo,
    "orpo": _orpo,
    "simpo": _simpo,
    "cpo": _simpo,
    "kto": _kto,
    "rm": _reward_model,
    "grpo": _grpo,
    "gkd": _distill,
}

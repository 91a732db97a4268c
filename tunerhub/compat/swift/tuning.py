"""The flags that say which weights train."""

from tunerhub.compat.swift import model
from tunerhub.compat.swift.flags import Flags, Nodes

# Words that ms-swift expands by the classes of a model's modules.
_CLASSES = ("all-embedding", "all-norm", "all-router")
_EXPERTS = {"experts.gate_up_proj", "experts.down_proj"}


def tuner(flags: Flags, has_dropout: bool) -> Nodes:
    nodes = _whole(flags) if flags["tuner_type"] == "full" else _adapters(flags, has_dropout)
    if not flags["freeze_vit"] and flags["freeze_aligner"]:
        flags.refuse("freeze_vit", "the vision tower trains only with its projector; add --freeze_aligner false")
    if not flags["freeze_aligner"]:
        nodes["tuner.vision"] = "projector" if flags["freeze_vit"] else "all"
    return nodes


def _adapters(flags: Flags, has_dropout: bool) -> Nodes:
    nodes = {"tuner.type": "lora"} | model.quantisation(flags) | flags.nodes("lorap_lr_ratio")
    if not has_dropout:
        nodes["tuner.dropout"] = 0
    if flags["adapters"]:  # An adapter keeps its own shape.
        if len(flags["adapters"]) > 1:
            flags.refuse("adapters", "tunerhub continues one adapter; merge the others into the model first")
        return nodes | {"tuner.init_from": flags["adapters"][0]} if flags["model"] else nodes
    nodes |= flags.nodes("lora_rank", "lora_alpha", *(["lora_dropout"] if has_dropout else []))
    targets = list(flags["target_modules"])
    if targets != ["all-linear"]:
        nodes["tuner.target_modules"] = targets
    for name in ("target_modules", "modules_to_save"):
        for word in filter(_CLASSES.__contains__, flags[name]):
            flags.refuse(name, f"name the modules that {word} stands for")
    if flags["target_parameters"]:
        if {".".join(name.split(".")[-2:]) for name in flags["target_parameters"]} != _EXPERTS:
            flags.refuse("target_parameters", f"it takes {' and '.join(sorted(_EXPERTS))} together, and no others")
        nodes["tuner.experts"] = True
    if flags["init_weights"] == "gaussian":
        nodes["tuner.init"] = "gaussian"
    return nodes | flags.nodes(*filter(flags.has, ("modules_to_save", "use_rslora", "use_dora")))


def _whole(flags: Flags) -> Nodes:
    for name in filter(flags.has, ("quant_method", "quant_bits", "adapters")):
        flags.refuse(name, "it needs --tuner_type lora")
    # ms-swift's names are the starts of weights' names.
    frozen, trained = ([f"{start}*" for start in flags[name]] for name in ("freeze_parameters", "trainable_parameters"))
    share = flags["freeze_parameters_ratio"]
    if share == 1 and trained:
        return {"tuner.type": "freeze", "tuner.train": trained}
    if share:
        flags.refuse("freeze_parameters_ratio", "name the weights, or give 1 here and --trainable_parameters")
    if frozen and trained:
        flags.refuse("trainable_parameters", "name only what is frozen, or give --freeze_parameters_ratio 1")
    return {"tuner.type": "freeze", "tuner.frozen": frozen} if frozen else {"tuner.type": "full"}

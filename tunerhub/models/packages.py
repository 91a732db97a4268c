"""The plugin that a model can't be opened without."""

from transformers import CONFIG_MAPPING

from tunerhub import registry
from tunerhub.errors import UserError
from tunerhub.models.source import ModelSource

# For publishers' checkpoints, which have no record: by model_type, or by architecture where a config may have no type.
_OURS = {
    "baichuan": "tunerhub-baichuan",
    "chatglm": "tunerhub-chatglm",
    "chatglm_6b": "tunerhub-chatglm",
    "MiniCPMForCausalLM": "tunerhub-minicpm",
}
# The second holds a model's own code, which is saved with it.
_STOCK = ("transformers", "transformers_modules")


def behind(*classes: type) -> str | None:
    """The package of the first of these classes that transformers doesn't have."""
    foreign = [cls for cls in classes if cls.__module__.partition(".")[0] not in _STOCK]
    return registry.package_of(foreign[0]) if foreign else None


def check(source: ModelSource, unclaimed: bool) -> None:
    """Refuse a model whose plugin is not at work. `unclaimed` says that no family recognised it, and none was named."""
    kind = str(source.config.get("model_type"))
    signs = [] if kind in CONFIG_MAPPING else [kind, *map(str, source.config.get("architectures") or ())]
    ours = next((_OURS[sign] for sign in signs if sign in _OURS), None)
    if ours in registry.plugin_versions():
        raise UserError(
            f"the plugin {ours} has not taken {source.base.name}: either model.type names another family, or this is "
            "a variant that the plugin doesn't cover. The model's own code runs only with model.trust_remote_code=true."
        )
    if ours:
        raise UserError(
            f"{source.base.name} needs the plugin {ours}. In a clone of tunerhub: pip install plugins/{ours}"
        )
    recorded = source.record().get("plugin") if unclaimed else None
    # Unlike the others, a whole model's classes are at work as soon as they are imported.
    if recorded and (source.adapter or kind not in CONFIG_MAPPING):
        raise UserError(
            f"{source.named.name} needs the plugin {recorded}, but no installed model family recognises it. "
            "Install that plugin, or name its family with --cfg model.type=FAMILY."
        )

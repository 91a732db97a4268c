"""For the tests of tunerhub and of its plugins: tiny models, and a check of each kind's contract.

A check takes a component's name, as a config would spell it, and raises `ContractError` at the first broken promise.
`options` are the component's own. Where a check trains, `model`, `rows` and `cfg` replace its tiny Llama, its few
prompts and its other nodes. Nothing is downloaded, and nothing stays on the disk.
"""

from tunerhub.testing.contract import ContractError
from tunerhub.testing.hooks import check_hook
from tunerhub.testing.models import check_model, check_tuner
from tunerhub.testing.objectives import check_metric, check_trainer
from tunerhub.testing.optim import check_optimizer, check_schedule
from tunerhub.testing.preprocessors import check_preprocessor
from tunerhub.testing.rewards import check_reward
from tunerhub.testing.tiny import tiny_model, tiny_tokenizer

__all__ = [
    "ContractError",
    "check_hook",
    "check_metric",
    "check_model",
    "check_optimizer",
    "check_preprocessor",
    "check_reward",
    "check_schedule",
    "check_trainer",
    "check_tuner",
    "tiny_model",
    "tiny_tokenizer",
]

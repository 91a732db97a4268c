"""Our own components keep their contracts, and each check catches the faults that it is for."""

import itertools
from pathlib import Path

import pytest
import torch
from head_support import with_head
from transformers import AutoModelForCausalLM

import tunerhub
from tunerhub import Example, RowError, registry, testing
from tunerhub.models.family import ModelFamily
from tunerhub.testing import ContractError, tiny_model
from tunerhub.testing.bench import PAIRS, ROWS_FOR
from tunerhub.tuners.full import Full

pytestmark = pytest.mark.slow

CHECKS = {
    "models": testing.check_model,
    "preprocessors": testing.check_preprocessor,
    "tuners": testing.check_tuner,
    "trainers": testing.check_trainer,
    "hooks": testing.check_hook,
    "optimizers": testing.check_optimizer,
    "lr_schedulers": testing.check_schedule,
    "metrics": testing.check_metric,
    "rewards": testing.check_reward,
}
# Two name engines, one draws a new id for each run, and one needs samples, with which its own test checks it.
APART = ("deepspeed", "fsdp", "wandb", "rollouts")
BUILT_IN = [(kind, name) for kind in CHECKS for name in registry.BUILT_IN[kind] if name not in APART]
ARGUMENTS = {
    "text": {"rows": [{"text": "The quick brown fox"}, {"text": "and the lazy dog."}]},
    "tokenized": {"rows": [{"input_ids": [5, 6, 7, 8]}, {"input_ids": [9, 5, 4], "labels": [-100, 5, 4]}]},
    "preference": {"rows": [{"prompt": "Hi", "chosen": "Hello", "rejected": "No"}]},
    "feedback": {"rows": ROWS_FOR["feedback"], "cfg": {"trainer.type": "kto"}},
    "labelled": {"rows": ROWS_FOR["labelled"], "cfg": {"trainer.type": "classify"}},
    "reward_pairs": {"rows": PAIRS, "cfg": {"trainer.type": "reward"}},
    "special_tokens": {"options": {"add": ["<|new|>"]}, "rows": [{"prompt": "Hi <|new|>", "completion": "<|new|>"}]},
    "checkpoint": {"options": {"best": "loss"}},
    "evaluation": {"options": {"interval": 3, "at_start": True}},
    "report": {"options": {"max_new_tokens": 4}},
    "grpo": {"options": {"rewards": {"regex": {"pattern": "[a-m]"}}, "group_size": 4, "max_new_tokens": 3}},
    "regex": {"options": {"pattern": "three"}},
    "math": {"rows": [{"question": "One and two?", "answer": 3}, {"question": "Half of it?", "answer": "3/2"}]},
    "sgd": {"options": {"momentum": 0.9}},
}


def check(kind, name, model, **arguments):
    CHECKS[kind](name, **({} if kind in ("lr_schedulers", "metrics") else {"model": model}), **arguments)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("t5"), "t5", dropout_rate=0.0)


def test_every_kind_has_a_check():
    """A sampler is checked with the trainer that names it."""
    assert CHECKS.keys() == registry.NOUNS.keys() - {"samplers"}


@pytest.mark.parametrize(("kind", "name"), BUILT_IN)
def test_a_built_in_component_keeps_its_contract(kind, name, llama, t5, tmp_path_factory):
    Path("tunerhub.yaml").write_text("this file: is not read")
    arguments = ARGUMENTS.get(name, {})
    if name == "distill":
        teacher = tiny_model(tmp_path_factory.mktemp("teacher"), seed=1)
        arguments = {"options": {"teacher": str(teacher), "on_policy": 0.5, "max_new_tokens": 3}}
    if name == "model":
        arguments = {"options": {"name": str(with_head(tmp_path_factory.mktemp("judge"), "llama", "number"))}}
    check(kind, name, t5 if name == "seq2seq" else llama, **arguments)
    assert [path.name for path in Path().iterdir() if path.name != ".cache"] == ["tunerhub.yaml"]


class WithWeights(tunerhub.Preprocessor):
    """Reads a text and its weight."""

    def encode(self, row):
        return [Example(self.tokenizer.encode(row["text"]), extras={"weight": row["weight"]})]


class Weighted(tunerhub.Trainer):
    """Weighs each example's tokens."""

    preprocessor = "with_weights"
    extras = ("weight",)

    def loss(self, scores):
        weights = [example.extras["weight"] for example in scores.examples]
        return -sum(weight * log_probs.sum() for weight, log_probs in zip(weights, scores.by_example(), strict=True))


class WeightedByBatch(Weighted):
    """Divides by the weights of a micro-batch."""

    def loss(self, scores):
        return super().loss(scores) / sum(example.extras["weight"] for example in scores.examples)


def test_a_trainer_is_checked_on_its_own_preprocessor_and_extras(llama):
    tunerhub.register("preprocessors", "with_weights")(WithWeights)
    tunerhub.register("trainers", "weighted")(Weighted)
    tunerhub.register("trainers", "by_batch")(WeightedByBatch)
    texts = ["The quick brown fox", "and the lazy dog are well.", "Hello there", "The answer is three."]
    rows = [{"text": text, "weight": 0.5 + number} for number, text in enumerate(texts)]
    testing.check_trainer("weighted", model=llama, rows=rows)
    with pytest.raises(ContractError, match="the loss depends on how an update is cut"):
        testing.check_trainer("by_batch", model=llama, rows=rows)
    with pytest.raises(ContractError, match="needs the extra 'weight'"):
        testing.check_trainer("weighted", model=llama, cfg={"preprocessor.type": "chat"})


def test_an_engine_is_listed_and_explained_with_the_hooks_but_not_checked_as_one(cli):
    assert "deepspeed" in cli("list", "hooks")[1]
    explained = cli("explain", "hooks", "deepspeed")[1]
    assert "hears no events" in explained and "offload_optimizer" in explained
    assert "hears no events" not in cli("explain", "hooks", "logging")[1]
    with pytest.raises(tunerhub.UserError, match="'deepspeed' names the run's engine"):
        testing.check_hook("deepspeed")


class Greedy(ModelFamily):
    """Recognises everything."""

    @classmethod
    def recognises(cls, config):
        return True


class Lenient(ModelFamily):
    """Lets transformers make up what is missing."""

    @classmethod
    def recognises(cls, config):
        return config.get("model_type") == "llama"

    def load_model(self, source, config, placement):
        return AutoModelForCausalLM.from_pretrained(**source.base.pretrained(weights=True))


class Unloaded(Lenient):
    """Reads no weights."""

    def load_model(self, source, config, placement):
        return AutoModelForCausalLM.from_config(config)


class Rescaling(Lenient):
    """Converts what it has converted before."""

    def load_model(self, source, config, placement):
        model = ModelFamily.load_model(self, source, config, placement)
        model.lm_head.weight.data *= 2
        return model


class Careless(tunerhub.Preprocessor):
    """Trusts the row to have its column."""

    def encode(self, row):
        return [Example(self.tokenizer.encode(row["prompt"]))]


class Shifting(tunerhub.Preprocessor):
    """Shifts the labels, which the loss does again."""

    def encode(self, row):
        ids = self.tokenizer.encode(row["prompt"])
        return [Example(ids[:-1], ids[1:])]


class Numbering(tunerhub.Preprocessor):
    """Remembers how many rows it has seen."""

    seen = 0

    def encode(self, row):
        if "prompt" not in row:
            raise RowError("it has no prompt")
        self.seen += 1
        return [Example([5, self.seen])]


class Unsaved(tunerhub.PreprocessorPlugin):
    """Changes a row of the head and does not say so."""

    def edit_model(self, model, tokenizer, used):
        model.get_output_embeddings().weight.data[7] += 1
        return []


class Unrepeatable(tunerhub.PreprocessorPlugin):
    """Drops other rows each time."""

    calls = itertools.count()

    def edit_rows(self, rows):
        return itertools.islice(rows, next(self.calls) % 3, None)


class Rounding(Full):
    """Saves in half precision."""

    def save(self, model, folder):
        model.save_pretrained(folder, state_dict={key: one.bfloat16() for key, one in model.state_dict().items()})


class NormsOnly(tunerhub.Tuner):
    """Ignores the added tokens."""

    def apply(self, model, token_ids, source):
        model.requires_grad_(False).model.norm.requires_grad_(True)
        return model


class Mean(tunerhub.Trainer):
    """A mean of means."""

    def loss(self, scores):
        return -scores.log_probs.mean()


class Annealing(tunerhub.Trainer):
    """Counts the updates by itself."""

    updates = 0

    def count(self, examples):
        self.updates += 1
        return super().count(examples)

    def loss(self, scores):
        return -scores.log_probs.sum() / self.updates


class Meddling(tunerhub.Hook):
    """Does part of the update."""

    def after_step(self, run):
        next(one for one in run.model.parameters() if one.requires_grad).data *= 0.9


class Forgetful(tunerhub.Hook):
    """Stops at the third step that it has seen, and saves no count."""

    seen = 0

    def after_step(self, run):
        self.seen += 1
        if self.seen == 3:
            run.stop("enough")


class Masking(tunerhub.Hook):
    """Takes it that there was a step."""

    def after_train(self, run):
        tunerhub.say(f"last loss: {run.update.loss}")


class Lonely(tunerhub.Hook):
    """Generates on one rank."""

    def after_epoch(self, run):
        if run.is_main:
            run.answer("Hello", 1)


class Crowding(tunerhub.Hook):
    """Writes on every rank."""

    def after_train(self, run):
        (run.work_dir / "done.txt").touch()


class Factored(tunerhub.Optimizer):
    """Claims what Adafactor is not."""

    elementwise = True

    def build(self, parameters):
        return torch.optim.Adafactor(parameters, self.options.lr)


class Hiding(tunerhub.Optimizer):
    """Keeps a count outside its state."""

    def build(self, parameters):
        optimizer, steps = torch.optim.SGD(parameters, self.options.lr), itertools.count(1)

        def slow_down(*arguments):
            step = next(steps)
            for parameter in parameters:
                parameter.grad /= step

        optimizer.register_step_pre_hook(slow_down)
        return optimizer


class Stateful(tunerhub.Schedule):
    """Decays with each call."""

    share = 1.0

    def decay(self, progress):
        self.share *= 0.9
        return self.share


class Negative(tunerhub.Schedule):
    """Passes zero half-way."""

    def decay(self, progress):
        return 1 - 2 * progress


class Unexplained(Negative):
    """Has an option with no docstring."""

    class Options(tunerhub.Schedule.Options):
        power: float = 1.0


class Backwards(tunerhub.Metric):
    """Would keep the worst checkpoint."""

    def compute(self, evaluation):
        return evaluation.loss


class FirstOnly(tunerhub.Metric):
    """Depends on which example comes first."""

    def compute(self, evaluation):
        return float(evaluation.log_probs[0].mean())


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (Greedy, "would take other families' models"),
        (Lenient, r"loads a checkpoint without model\.layers\.1\."),
        (Unloaded, "depend on the seed"),
        (Rescaling, "saved model's logits differ"),
        (Careless, "by a RowError failed .KeyError"),
        (Shifting, "labels of row 1 are shifted"),
        (Numbering, "row 1 depend on chance or on other rows"),
        (Unsaved, "`edit_model` must return the ids"),
        (Unrepeatable, "gives other rows each time"),
        (Rounding, "saved model's logits differ"),
        (NormsOnly, "added token's embedding does not train"),
        (Mean, "the loss depends on how an update is cut"),
        (Annealing, "a resumed run's weights differ"),
        (Meddling, "never does the update"),
        (Forgetful, "a run of 3 steps makes 4 if resumed"),
        (Masking, "when a run fails, it hides why with AttributeError"),
        (Lonely, r"at step 2 it calls run\.answer on some ranks only"),
        (Crowding, r"writes done\.txt where run\.is_main is false"),
        (Factored, "claims to be elementwise"),
        (Hiding, "a resumed run's weights differ"),
        (Stateful, "depends on earlier calls"),
        (Negative, "step 6 of 7 has no finite rate above zero"),
        (Unexplained, "no docstring under them: power"),
        (Backwards, "higher_is_better is True"),
        (FirstOnly, "order of the examples"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_component_is_caught(broken, message, llama):
    tunerhub.register(broken.kind, "broken")(broken)
    with pytest.raises(ContractError, match=f"'broken' breaks the contract of {broken.kind}: .*{message}"):
        check(broken.kind, "broken", llama)

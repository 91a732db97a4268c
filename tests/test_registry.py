import json
import sys
from pathlib import Path

import pytest
import torch
from support import chat, metrics, train

import tunerhub
from tunerhub import UserError, registry

HOOK = '''
import pathlib, tunerhub

class Note(tunerhub.Hook):
    """Leaves a note."""

    class Options(tunerhub.Hook.Options):
        text: str = "hello"
        """What the note says."""

    def after_train(self, run):
        pathlib.Path("note.txt").write_text(self.options.text)
'''


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a package as pip would: a module, and a dist-info folder with its entry points."""
    modules = []

    def install(package, source, **groups):
        site, module = tmp_path / f"site-{package}", package.replace("-", "_")
        (info := site / f"{module}-1.2.dist-info").mkdir(parents=True)
        (site / f"{module}.py").write_text(source)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
        points = [f"[tunerhub.{kind}]\n{line.replace('= ', f'= {module}:')}\n" for kind, line in groups.items()]
        (info / "entry_points.txt").write_text("".join(points))
        monkeypatch.syspath_prepend(site)
        modules.append(module)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def test_every_built_in_loads_and_documents_itself(cli):
    assert len(registry.BUILT_IN) == 10
    for kind, names in registry.BUILT_IN.items():
        for name in names:
            component = registry.resolve(kind, name)
            status, out, _ = cli("explain", kind, name)
            assert status == 0 and component.__doc__
            assert all(field.description and key in out for key, field in component.Options.model_fields.items())


def test_an_entry_point_is_listed_without_an_import_and_used_by_name(install, llama, chats, cli):
    install("my-hooks", HOOK, hooks="note = Note")
    assert {"name": "note", "package": "my-hooks"} in json.loads(cli("list", "hooks", "--json")[1])["hooks"]
    train(llama, chats, work_dir="without")
    assert "my_hooks" not in sys.modules
    assert train(llama, chats, {"train.hooks.note.text": "007"}).summary["versions"]["my-hooks"] == "1.2"
    assert Path("note.txt").read_text() == "007"
    assert "What the note says." in cli("explain", "hooks", "note")[1]


@pytest.mark.parametrize(
    "cfg", [{"train.hooks.mine.type": "my/hook.py:Note"}, {"train.hooks": {"my/hook.py:Note": {}}}]
)
def test_a_type_may_be_a_file_and_the_saved_config_finds_it_from_anywhere(llama, chats, cfg, monkeypatch):
    Path("my").mkdir()
    Path("my/hook.py").write_text(HOOK)
    train(llama, chats, cfg)
    assert Path("note.txt").read_text() == "hello"
    monkeypatch.chdir("run")
    assert list(tunerhub.load_config("config.yaml").train.hooks.values())[-1]["text"] == "hello"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hook.py:Nte", "has no 'Nte'. Did you mean 'Note'"),
        ("gone.py:Note", "No such file"),
        ("hook.py:pathlib", "doesn't subclass the base class of hooks"),
    ],
)
def test_a_wrong_file_or_class_is_explained(name, message):
    Path("hook.py").write_text(HOOK)
    with pytest.raises(UserError, match=message):
        registry.resolve("hooks", name)


def test_a_file_may_import_its_neighbours_which_hide_no_library(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    Path("my").mkdir()
    Path("my/notes_beside.py").write_text(HOOK)
    Path("my/colorsys.py").write_text("raise SystemExit")
    Path("my/hook.py").write_text("import colorsys\nfrom notes_beside import Note")
    search_path = list(sys.path)
    assert registry.resolve("hooks", "my/hook.py:Note").__module__ == "notes_beside"
    assert sys.path == search_path


def test_two_claims_to_a_name_are_an_error_only_when_it_is_used(install, llama, chats):
    install("first-pkg", HOOK, hooks="note = Note")
    install("second-pkg", HOOK, hooks="note = Note")
    train(llama, chats)
    with pytest.raises(UserError, match="claimed by second-pkg and first-pkg"):
        registry.resolve("hooks", "note")
    tunerhub.register("hooks", "logging")(type("Mine", (tunerhub.Hook,), {"__module__": "third"}))
    with pytest.raises(UserError, match="claimed by tunerhub and third"):
        registry.resolve("hooks", "logging")


def test_a_package_may_both_register_and_declare_one_class(install):
    install("both-ways", HOOK + "\ntunerhub.register('hooks', 'note')(Note)", hooks="note = Note")
    assert registry.resolve("hooks", "note") is registry.resolve("hooks", "note")


@pytest.mark.parametrize("source", ["import not_installed", "raise SystemExit(3)", "def ("])
def test_a_broken_plugin_breaks_only_itself(install, llama, chats, cli, source):
    install("broken-pkg", source, hooks="bad = Bad", models="bad = Bad")
    assert train(llama, chats).status == "finished"
    assert "broken-pkg" in cli("list")[1]
    status, _, err = cli("explain", "hooks", "bad")
    assert status == 2 and "could not be loaded from broken-pkg" in err


def test_registering_again_replaces_and_a_wrong_kind_is_refused():
    for _ in range(2):
        latest = tunerhub.register("hooks", "cell")(type("Cell", (tunerhub.Hook,), {}))
    assert registry.resolve("hooks", "cell") is latest
    with pytest.raises(UserError, match="Did you mean 'hooks'"):
        tunerhub.register("hook", "cell")
    with pytest.raises(UserError, match="base class of tuners"):
        tunerhub.register("tuners", "cell")(latest)


def test_one_run_with_a_plugin_of_every_kind(llama):
    used = set()

    @tunerhub.register("models", "mine")
    class Family(tunerhub.ModelFamily):
        def load_model(self, source, config, placement):
            used.add("family")
            return super().load_model(source, config, placement)

    @tunerhub.register("preprocessors", "mine")
    class Digits(tunerhub.Preprocessor):
        def encode(self, row):
            return [tunerhub.Example(self.tokenizer.encode(row["digits"]))]

    @tunerhub.register("preprocessors", "double")
    class Double(tunerhub.PreprocessorPlugin):
        def edit_rows(self, rows):
            return ({"digits": row["digits"] * 2} for row in rows)

    @tunerhub.register("tuners", "mine")
    class Norms(tunerhub.Tuner):
        def apply(self, model, token_ids, source):
            model.requires_grad_(False).model.norm.requires_grad_(True)
            return model

    @tunerhub.register("trainers", "mine")
    class Squared(tunerhub.Trainer):
        def loss(self, scores):
            used.add("trainer")
            return scores.log_probs.square().sum()

    @tunerhub.register("optimizers", "mine")
    class RmsProp(tunerhub.Optimizer):
        def build(self, parameters):
            used.add(f"{len(parameters)} parameter")
            return torch.optim.RMSprop(parameters, lr=self.options.lr)

    @tunerhub.register("lr_schedulers", "mine")
    class Half(tunerhub.Schedule):
        def decay(self, progress):
            return 0.5

    @tunerhub.register("metrics", "mine")
    class Tokens(tunerhub.Metric):
        def compute(self, evaluation):
            return sum(map(len, evaluation.log_probs))

    nodes = ("model", "preprocessor", "tuner", "trainer", "train.optimizer", "train.lr_scheduler")
    cfg = {f"{node}.type": "mine" for node in nodes} | {"train.warmup_steps": 0, "preprocessor.plugins.double": {}}
    result = train(llama, [{"digits": "123"}], cfg, {"train.hooks.evaluation.metrics": "mine"}, val=[{"digits": "45"}])
    assert used == {"family", "trainer", "1 parameter"}
    assert (metrics()[0]["lr"], result.summary["tokens"], result.metrics["eval_mine"]) == (1e-5, 6, 3)


def test_two_families_that_recognise_one_model_are_an_error(llama):
    for name in "ab":
        tunerhub.register("models", name)(type(name, (tunerhub.ModelFamily,), {"recognises": lambda config: True}))
    with pytest.raises(UserError, match="families a and b"):
        train(llama, [chat("one", "two")])
    assert train(llama, [chat("one", "two")], {"model.type": "b"}).steps == 1


def test_every_public_name_resolves():
    assert all(getattr(tunerhub, name).__name__ == name for name in tunerhub.__all__)

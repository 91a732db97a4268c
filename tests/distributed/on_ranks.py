"""Runs every case of a JSON file in turn on each rank, since a launch costs more than a case. Also has the hooks."""

import contextlib
import gc
import io
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

if __name__ == "__main__":
    gc.disable()  # The libraries import faster. Each case starts with a collection.

import torch
from transformers import AutoModelForCausalLM

import tunerhub
from tunerhub import registry
from tunerhub.distributed.watchdog import Watchdog
from tunerhub.engines.footprint import footprint


class Mishap(tunerhub.Hook):
    """At a step, one rank sends itself a signal, sleeps, raises or stops the run. It happens once in a folder."""

    class Options(tunerhub.Hook.Options):
        step: int = 2
        rank: int = 0
        what: str = "SIGUSR1"

    def after_step(self, run):
        done, what = run.work_dir / "mishap", self.options.what
        if (run.step, int(os.environ.get("RANK", 0))) != (self.options.step, self.options.rank) or done.exists():
            return
        done.write_text(str(os.getpid()))
        if what == "stop":
            run.stop("asked")
        elif what == "raise":
            raise ConnectionResetError("Connection reset by peer, on purpose")
        elif what.isdigit():
            time.sleep(int(what))
        else:
            os.kill(os.getpid(), signal.Signals[what])


class Answering(tunerhub.Hook):
    def after_step(self, run):
        answer = run.answer("one two", 4) if run.is_main or run.engine.lockstep else None
        if run.is_main:
            with (run.work_dir / "answers").open("a") as file:
                file.write(json.dumps(answer) + "\n")


class Counting(registry.resolve("tuners", "lora")):
    """Says how much of the layers this rank holds just after loading."""

    def apply(self, model, token_ids, source):
        held = sum(getattr(one, "ds_tensor", one).numel() for one in model.model.layers.parameters())
        tunerhub.say(f"holds {held} values")
        return super().apply(model, token_ids, source)


class Spare(registry.resolve("tuners", "lora")):
    """The last layer's MLP is skipped, so no pass uses its adapters."""

    def apply(self, model, token_ids, source):
        tuned = super().apply(model, token_ids, source)
        model.model.layers[-1].mlp.forward = lambda hidden: hidden
        return tuned


class ShortOfMemory(tunerhub.Hook):
    """Rank 1 runs out late in each pass of over 30 tokens that keeps its activations."""

    def before_train(self, run):
        def check(module, arguments):
            if module.training and arguments[0].shape[1] > 30 and not run.model.model.layers[0].gradient_checkpointing:
                raise torch.OutOfMemoryError("CUDA out of memory")

        if not run.is_main:
            run.model.model.norm.register_forward_pre_hook(check)


class RecomputingSome(tunerhub.Hook):
    """Notes for each pass whether it recomputes."""

    def before_train(self, run):
        def note(norm, arguments):
            if norm.training:
                print(f"recomputes: {run.model.model.layers[0].gradient_checkpointing}", file=sys.stderr)

        run.executor.planner.recompute_above = 60
        run.model.model.norm.register_forward_pre_hook(note)


class Weighing(tunerhub.Hook):
    """Notes the bytes of all tensors at the start and after each backward pass, beside what was planned."""

    def before_train(self, run):
        engine, backward = run.engine, run.engine.backward
        planned = footprint(run.model, run.settings.train.optimizer.build(), engine.sharding, engine.dtype)
        self.found = {"planned": vars(planned), "bytes": [self.alive()]}
        engine.backward = lambda loss: (backward(loss), self.found["bytes"].append(self.alive()))

    def after_last_step(self, run):
        self.found["sum"] = sum(float(one.double().sum()) for one in run.model.parameters())
        (run.work_dir / f"weighed.{os.environ['RANK']}").write_text(json.dumps(self.found))

    def alive(self):
        gc.collect()
        tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor) and not one.is_meta]
        tensors += [one.grad for one in tensors if one.is_leaf and one.grad is not None]
        return sum({(held := one.untyped_storage()).data_ptr(): held.nbytes() for one in tensors}.values())


class SavingByHand(tunerhub.Hook):
    def after_step(self, run):
        run.model.save_pretrained("by-hand")


class FailingAlone(registry.resolve("samplers", "local")):
    def draw(self, samples, policy):
        if samples[0].seed[1] == 2 and os.environ["RANK"] == "1":
            raise tunerhub.RunError("it failed on purpose")
        super().draw(samples, policy)


class SlowToSave(tunerhub.Hook):
    def state_dict(self):
        time.sleep(7)
        return {}


class SlowToExplain(tunerhub.Hook):
    """Refuses the run. The rank that is to say why is held up until the other has left and the launcher has reacted."""

    def __init__(self, options):
        def report(watchdog, failure, report=Watchdog.report):
            first = report(watchdog, failure)
            time.sleep(6 * watchdog.should_say())
            return first

        Watchdog.report = report
        raise tunerhub.UserError("refused on purpose")


def run_case(case, rank):
    case = case | (case.pop("on_rank_1", {}) if rank == 1 else {})
    case.pop("on_rank_1", None)
    with contextlib.chdir(case.pop("cwd", ".")), contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            if scale := case.pop("as_object", None):
                case["tokenizer"], case["model"] = case["model"], AutoModelForCausalLM.from_pretrained(case["model"])
                case["model"].lm_head.weight.data *= scale
            outcome = tunerhub.train(*case.pop("files", ()), **case).status
        except (tunerhub.UserError, tunerhub.RunError, SystemExit) as error:
            outcome = f"{type(error).__name__}: {error}"
        except Exception:
            outcome = traceback.format_exc()
    return {"outcome": outcome, "said": said.getvalue()}


if __name__ == "__main__":
    from tunerhub.distributed import agreement
    from tunerhub.forward import head
    from tunerhub.optim import rounding

    head.CHUNK_LOGITS["cpu"] = 2000  # So that ranks use the head different numbers of times.
    rounding._BLOCK = 1 << 14  # Its table of noise would outweigh a tiny model.
    agreement.SEEN_WITHIN = 0.2
    own = int(os.environ["RANK"])
    for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
        print(name, flush=True)
        gc.collect()
        gc.freeze()  # DeepSpeed collects as it starts, and would walk all the libraries' objects.
        Path(f"{name}.{own}.json").write_text(json.dumps(run_case(case, own)))

"""How examples go through the model: the path, the passes, gradient checkpointing, and trying again."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tunerhub import console
from tunerhub.config.schema import TrainOptions
from tunerhub.cpu import threads
from tunerhub.cpu.threads import Backward
from tunerhub.data.examples import Example
from tunerhub.data.images import Image
from tunerhub.data.packing import Batch
from tunerhub.data.store import Examples
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.engines.footprint import Sharding
from tunerhub.errors import RunError
from tunerhub.forward import classifier_probe, image_probe, needs, probe, shortcuts
from tunerhub.forward.images import Vision
from tunerhub.forward.readout import LOG_PROBS, Readout
from tunerhub.forward.scorer import ForwardPath, Scorer, compile_blocks
from tunerhub.forward.shared_prefix import SharedPrefix
from tunerhub.models import parts, placement
from tunerhub.models.processor import Processor
from tunerhub.trainers.base import Trainer
from tunerhub.training import memory
from tunerhub.training.passes import Pass, PassPlan, PassPlanner

Value = TypeVar("Value")


class Outcome(NamedTuple):
    loss: float
    measures: dict[str, float]
    lr: float
    grad_norm: float
    """Before clipping. If it isn't finite, the weights are as they were."""
    computed_tokens: int
    """By this rank."""


class Executor:
    """All ranks make the same calls."""

    def __init__(
        self,
        engine: Engine,
        model: Any,
        trainer: Trainer,
        options: TrainOptions,
        data: Sequence[Examples],
        reserved_bytes: int | None,
        readout: Readout = LOG_PROBS,
        processor: Processor | None = None,
    ) -> None:
        """`reserved_bytes` is what gradients and the optimizer have yet to take. With None, it only scores."""
        self.engine, self.model, self.trainer, self.options = engine, model, trainer, options
        self.readout = readout
        has_images = any(examples.has_images for examples in data)
        needs_others = engine.sharding.splits_weights, engine.sharding.sums_each_pass
        self.vision = Vision(model, processor, *needs_others) if processor and has_images else None
        self._next_images: list[Image] = []
        self._tower_is_idle = False
        longest = max(examples.longest for examples in data)
        path = self._choose_path(data, longest, trains=reserved_bytes is not None)
        self.threads = usable_threads(model, path, engine.device, engine.sharding)
        if self.threads > 1 and engine.call(partial(probe.uses_random_numbers, model, data[0], path)):
            self.threads = 1  # They would draw from the one generator in any order.
        pixel_values = max(examples.pixel_values for examples in data)
        pass_needs = needs.estimate(model, path, engine.dtype, engine.device, longest, pixel_values)
        self.memory_plan = memory.plan_for(model, engine.device, options, pass_needs, data, reserved_bytes)
        router_loss = reserved_bytes is not None and bool(trainer.options.router_loss)
        budget, recompute_above = self.memory_plan.budget, self.memory_plan.recompute_above
        self.planner = PassPlanner(path, budget, recompute_above, router_loss, engine.lockstep)
        self.scorer = Scorer(model, path, router_loss, self.vision)
        self._last_begun: Pass | None = None
        if options.compile and reserved_bytes is not None:
            compile_blocks(model, engine.device)

    def look_ahead(self, rows: Examples) -> None:
        """This rank's images among them are made ready while the coming update runs, for the one after it."""
        share = self.planner.shares(list(rows), ranks.size())[ranks.rank()]
        self._next_images = _images_in(self.planner.simple(share))

    def update(self, examples: Sequence[Example], step: int, lr_factor: float) -> Outcome:
        """One step of the optimizer on these examples. One that has to be tried again skips none of them."""
        count = self.trainer.count(examples)  # Of the whole update, on all ranks.
        # With none to compute, the optimizer still takes its step, by a gradient of zero.
        computed = list(filter(self.trainer.has_gradient, examples)) or [min(examples, key=len)]
        # A tower that got no image has a gradient of zero, as an idle expert has, so that all engines step alike.
        self._tower_is_idle = bool(self.vision and self.vision.trains) and not any(each.images for each in computed)
        while True:
            plan = self._plan_passes(computed)
            sums = self._try_gradients(count, plan, step)
            if sums is None:
                self._use_less_memory(plan)
                continue
            lr, grad_norm = self.engine.step(lr_factor)
            measures = _summed_over_ranks(sums)
            loss = measures.pop("loss")
            overflowed = math.isfinite(loss) and not math.isfinite(grad_norm)
            if not (overflowed and self.engine.lower_loss_scale()):
                return Outcome(loss, measures, lr, grad_norm, plan.tokens)

    def _try_gradients(self, count: float, plan: PassPlan, step: int) -> list[dict[str, Tensor]] | None:
        """Each pass's share of the loss and of the trainer's measures. None if the device ran out of memory."""
        seed = partial(_seed_dropout, self.engine.device, self.options.seed, step, ranks.rank())

        def forward_and_backward(readout: Readout, this: Pass, backward: Backward) -> dict[str, Tensor]:
            self._last_begun = this
            self.scorer.set_recomputing(this.recomputes)
            seed(this.number)
            self.engine.begin_pass(this.is_last)
            loss, measures = self.engine.call(partial(self._loss, this, readout))
            weight = 0 if this.is_filler else 1
            loss = loss * weight / count  # A sum, never a mean of means.
            # Where the loss isn't finite its gradients may still be, and must not count as sound.
            backward(loss * torch.where(loss.isfinite(), 1.0, torch.nan))
            return {name: value * weight / count for name, value in measures.items()} | {"loss": loss.detach()}

        self._last_begun = None
        try:
            readout = self.readout.for_examples(plan.examples)
            seed(-1)  # For a shared prefix.
            return self._for_each_pass(plan, partial(forward_and_backward, readout), training=True)
        except RuntimeError as error:
            if not placement.is_out_of_memory(error):
                raise
            return None  # Leaving this block lets go of the failed pass's tensors.

    def _loss(self, this: Pass, readout: Readout) -> tuple[Tensor, dict[str, Tensor]]:
        batch = this.batch
        zero = self.vision.run_idle() if self.vision and self._tower_is_idle and this.is_last else None
        scores = self.scorer(batch, readout)
        loss = self.trainer.loss(scores)
        if zero is not None:
            loss = loss + zero.to(loss.device)
        if scores.router_loss is not None:
            loss = loss + self.trainer.options.router_loss * self.trainer.count(batch.examples) * scores.router_loss
        with torch.no_grad():
            return loss, self.trainer.measure(scores)

    @torch.no_grad()
    def score(self, examples: Sequence[Example], readout: Readout) -> list[Tensor]:
        """For each example, the readout's rows. Each is computed on one rank, and all get all."""
        numbers = {example: number for number, example in enumerate(examples)}
        own: dict[int, Any] = {}
        for start in range(0, len(examples), readout.examples_at_once):
            plan = self._plan_passes(examples[start : start + readout.examples_at_once])
            read = partial(self._read, readout.for_examples(plan.examples))
            own |= {numbers[example]: rows.numpy() for example, rows in self._by_example(plan, read).items()}
        everyones = {number: rows for part in ranks.gather(own) for number, rows in part.items()}
        return [torch.tensor(everyones[numbers[example]]) for example in examples]

    def log_probs(self, examples: Sequence[Example], temperature: float = 1.0) -> list[Tensor]:
        return [rows[:, 0] for rows in self.score(examples, Readout(temperature))]

    @torch.no_grad()
    def states(self, examples: Sequence[Example]) -> dict[Example, Tensor]:
        """What the head reads before each target, computed by this rank alone."""
        return self._by_example(self._plan_own_passes(examples), self.scorer.states_before_targets)

    def _read(self, readout: Readout, batch: Batch) -> Tensor:
        return self.scorer.read(batch, readout)[0]

    def _by_example(self, plan: PassPlan, compute: Callable[[Batch], Tensor]) -> dict[Example, Tensor]:
        """`compute` gives a row for each target. They are kept on the host."""

        def forward(this: Pass, backward: Backward) -> dict[Example, Tensor]:
            examples = this.batch.examples
            rows = self.engine.call(partial(compute, this.batch)).cpu()
            pieces = rows.split([example.targets for example in examples])
            return {} if this.is_filler else dict(zip(examples, pieces, strict=True))

        found = self._for_each_pass(plan, forward, training=False)
        return {example: rows for part in found for example, rows in part.items()}

    def _choose_path(self, data: Sequence[Examples], longest: int, trains: bool) -> ForwardPath:
        engine, options = self.engine, self.options
        budget = memory.largest_budget(options, engine.device.type).most
        largest_pass = max(budget, *(examples.largest for examples in data))
        choose_path = classifier_probe.choose_path if parts.classifies(self.model.config) else probe.choose_path
        choose = partial(choose_path, self.model, data[0], options.packing, engine.dtype, longest, largest_pass)
        path = engine.call(choose)
        if self.vision:
            path = engine.call(
                partial(image_probe.choose_path, self.model, self.vision, path, options.packing, engine.dtype)
            )
        if not may_save_memory(options, engine.sharding):
            return path
        with_liger = trains and options.liger
        return engine.call(partial(shortcuts.add_to, path, self.model, data[0], engine.dtype, longest, with_liger))

    def _plan_passes(self, examples: Sequence[Example]) -> PassPlan:
        share = self.planner.shares(examples, ranks.size())[ranks.rank()]
        if self.engine.lockstep:
            return self.planner.in_lockstep(share, filler=min(examples, key=len))
        return self._plan_own_passes(share)

    def _plan_own_passes(self, share: Sequence[Example]) -> PassPlan:
        is_threaded = self.threads > 1 and threads.are_safe(self.model, self.trainer)
        return self.planner.cheapest(share, self.threads if is_threaded else 1)

    def _for_each_pass(self, plan: PassPlan, run: Callable[[Pass, Backward], Value], training: bool) -> list[Value]:
        """The prefix goes forward before all the passes, and backward after them."""
        queues = plan.passes()
        if self.vision:
            self.vision.loader.expect(_images_in(plan) + (self._next_images if training else []))
        with self.scorer.mode(training, always_recomputes=self.planner.recompute_above == 0):
            if plan.prefix or len(queues) > 1:
                self.scorer.set_recomputing(False)
            prefix = SharedPrefix()
            if plan.prefix:
                with prefix.recording():
                    self.engine.call(partial(self.scorer.states, plan.prefix))

            def run_behind_prefix(this: Pass, backward: Backward) -> Value:
                with prefix.in_front() if plan.prefix else nullcontext():
                    return run(this, backward)

            if len(queues) == 1:
                values = [run_behind_prefix(this, self.engine.backward) for this in queues[0]]
            else:
                leaves = [weight for weight in self.model.parameters() if weight.requires_grad] + prefix.leaves
                values = threads.side_by_side(queues, run_behind_prefix, leaves, self.engine.loss_scale)
            prefix.backward()
        return values

    def _use_less_memory(self, plan: PassPlan) -> None:
        """Smaller passes, or else gradient checkpointing. A rank does this alone, having sent no gradients yet."""
        planner, failed = self.planner, self._last_begun
        batch = failed.batch if failed else max(plan.batches, key=lambda batch: batch.held)
        tokens = batch.held + plan.prefix_tokens
        recomputed = failed is not None and failed.recomputes
        can_recompute = self.options.gradient_checkpointing == "auto" and self.model.supports_gradient_checkpointing
        can_divide = len(batch.examples) > 1 and planner.budget.most > 1
        if self.engine.lockstep or not (can_divide or (can_recompute and not recomputed)):  # Its sums can't be undone.
            node = "train.micro_batch_tokens" if len(batch.examples) > 1 else "preprocessor.sequence_length"
            if batch.images and len(batch.examples) == 1:
                node = "preprocessor.max_pixels"
            more = "" if recomputed else ", or set train.gradient_checkpointing=true"
            raise RunError(f"the device ran out of memory in a pass of {tokens:,} tokens. Lower {node}{more}.")
        if can_divide:
            planner.budget = planner.budget._replace(most=min(tokens, planner.budget.most)).halved()
            how = f"in passes of up to {planner.budget.most:,} tokens"
        else:
            planner.recompute_above = min(tokens, planner.recompute_above) // 2
            how = f"with gradient checkpointing from now on in passes of over {planner.recompute_above:,.0f} tokens"
        where = f" on rank {ranks.rank()}" if ranks.size() > 1 else ""
        console.warn_on_any_rank(f"out of memory{where}; making the same update again, {how}.")
        self.engine.forget_gradients()
        if self.engine.device.type != "cpu":
            torch.get_device_module(self.engine.device).empty_cache()  # cuBLAS allocates outside torch's cache.


def may_save_memory(options: TrainOptions, sharding: Sharding) -> bool:
    """ZeRO-3 needs each of an adapter's parts to be called, and the compiler makes savings of its own."""
    return options.packing != "off" and not options.compile and not sharding.needs_each_module_called


def usable_threads(model: Any, path: ForwardPath, device: torch.device, sharding: Sharding) -> int:
    return threads.available(model, device) if path.packed and path.saves_memory and not sharding.sums_each_pass else 1


def _images_in(plan: PassPlan) -> list[Image]:
    return [image for batch in plan.batches for _, image in batch.images]


def _summed_over_ranks(passes: list[dict[str, Tensor]]) -> dict[str, float]:
    own: dict[str, Any] = defaultdict(float)
    for values in passes:
        for name, value in values.items():
            own[name] = own[name] + value
    sums: dict[str, float] = defaultdict(float)
    for part in ranks.gather({name: float(value) for name, value in own.items()}):
        for name, number in part.items():
            sums[name] += number
    return dict(sums)


def _seed_dropout(device: torch.device, *parts: int) -> None:
    """Dropout depends on these alone, so a checkpoint needs no random state."""
    # torch.manual_seed would also keep the seed, with a formatted traceback, for each kind of device that is absent.
    seed = int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        getattr(module, "manual_seed_all", module.manual_seed)(seed)

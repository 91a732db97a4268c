"""The config's fixed nodes. The options under a node with a `type` are declared by the component it names."""

import codecs
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from tunerhub.component import BaseOptions, Component, Mark, MaybePath
from tunerhub.config.spans import SpanOrZero

IN_BUNDLE, ON_RESUME = Mark.IN_BUNDLE, Mark.ON_RESUME


class Choice:
    """A component that the config names, with its validated options."""

    def __init__(self, name: str, component: type[Component], options: BaseOptions) -> None:
        self.name = name
        self.component = component
        self.options = options

    def build(self) -> Any:
        return self.component(self.options)


@dataclass(frozen=True)
class Slot:
    """Marks a node that holds one component."""

    kind: str
    default: str
    auto: str | None = None
    """The name that `auto` stands for, where `auto` is not itself a component."""


@dataclass(frozen=True)
class Slots:
    """Marks a node that holds several components, each under a key that is also its default type."""

    kind: str
    defaults: tuple[str, ...]

    @property
    def default(self) -> dict[str, dict[str, object]]:
        """As a file would write it."""
        return {key: {} for key in self.defaults}


def _switch(value: object) -> object:
    return {"true": "on", "yes": "on", "false": "off", "no": "off"}.get(str(value).lower(), value)


def _dtype(value: object) -> object:
    return {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(str(value).removeprefix("torch."), value)


def _int_if_whole(value: float) -> float:
    return int(value) if value == int(value) else value


def _rows_or_share(value: float) -> float:
    if value >= 1 and value != int(value):
        raise ValueError("must be a whole number of rows, or a share below 1")
    return _int_if_whole(value)


def _encoding(name: str) -> str:
    try:
        codecs.lookup(name)
    except LookupError:
        raise ValueError("is not an encoding that Python knows") from None
    return name


HeldOut = Annotated[float, Field(ge=0), AfterValidator(_rows_or_share)]


class ModelOptions(BaseOptions):
    name: Annotated[str | None, ON_RESUME, MaybePath()] = None
    """A hub id, a model or adapter folder, a run folder or a checkpoint."""
    type: str = "auto"
    """A registered family. With auto, a family that recognises config.json takes it, else transformers."""
    revision: Annotated[str | None, ON_RESUME] = None
    """A branch, tag or commit on the hub. A run saves the commit that it used."""
    base: Annotated[str | None, ON_RESUME, MaybePath()] = None
    """The base model of an adapter, where that has moved."""
    tokenizer: Annotated[str | None, MaybePath()] = None
    """Another tokenizer than the model's own."""
    dtype: Annotated[Literal["auto", "fp32", "bf16", "fp16"], BeforeValidator(_dtype), IN_BUNDLE] = "auto"
    """The precision of the computation. auto is fp32 on a CPU; elsewhere bf16, else fp16 unless the model overflows."""
    attn_implementation: Annotated[str, ON_RESUME] = "auto"
    """transformers' attention back end, for the plain path and generation. The packed path brings its own."""
    use_kernels: bool = False
    """Let transformers download GPU kernels from the hub, and run them in place of the layers' own code."""
    device_map: Annotated[str | dict[str, int | str] | None, ON_RESUME] = None
    """Spread the layers over several devices in one process, as transformers does."""
    config_overrides: dict[str, Any] = Field(default_factory=dict)
    """Changes to the transformers config, such as RoPE scaling."""
    trust_remote_code: bool = False
    """Allow the model's repository to run its own Python."""
    use_config: Annotated[bool, ON_RESUME] = True
    """false skips the model's bundled configuration.json, and the args.json that ms-swift saves."""


class Source(BaseOptions):
    """One entry of `dataset.train` or `dataset.val`."""

    name: str
    """A file, a folder, a glob or a hub id."""
    subset: str | list[str] | None = None
    """A hub data set's subset, or a workbook's sheet. Several are read as one source."""
    split: str | None = None
    """The split, where the source has several. By default train, or for dataset.val validation, else test."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Columns to rename, as {old: new}."""
    other_columns: Literal["keep", "drop"] = "keep"
    """What becomes of the columns that `columns` doesn't name."""
    val_size: HeldOut = 0
    """Rows of this source to hold out, as dataset.val_size does for all of them."""
    limit: PositiveInt | None = None
    """Read only this many rows."""
    sample: PositiveInt | None = None
    """Take this many rows at random, any held-out ones included. A smaller source is repeated up to that number."""
    weight: PositiveFloat = 1.0
    """How often an epoch sees each row: 2 repeats them, 0.5 takes half. Streamed, its share of the examples."""
    image_folder: str | None = None
    """Where the relative paths of its images start. If that is relative too, it starts at the data file's folder."""
    format: Literal["json", "csv", "text", "lines"] | None = None
    """How to read a text file, where its content doesn't tell. text is one document, and lines one for each line."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """The text encoding, where it can't be recognised."""


class DatasetOptions(BaseOptions):
    train: Annotated[list[str | Source], ON_RESUME, MaybePath()] = Field(default_factory=list)
    """The training data: paths, globs, hub ids, or entries with a `name` and options."""
    val: Annotated[list[str | Source], ON_RESUME, MaybePath()] = Field(default_factory=list)
    """The validation data, in the same form."""
    val_size: HeldOut = 0
    """Training rows to hold out: a number, or a share below 1. The same rows whatever train.seed is."""
    val_fallback: Annotated[HeldOut, ON_RESUME] = 0
    """Takes the place of val_size if `val` has only training rows, as when both name a file with no splits."""
    val_rounding: Literal["nearest", "down"] = "nearest"
    """How a share to hold out becomes a number of rows. It is at least one."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides which rows are held out, and which a source's `sample` or `weight` takes."""
    limit: PositiveInt | None = None
    """Read at most this many rows of each source, for a quick trial."""
    max_dropped: Annotated[float, Field(ge=0, le=1), ON_RESUME] = 0.05
    """Losing a larger share of the rows is an error."""
    bad_rows: Annotated[Literal["error", "skip"], ON_RESUME] = "error"
    """skip drops and counts the rows that can't be read, up to max_dropped."""
    image_folder: Annotated[str | None, ON_RESUME, MaybePath()] = None
    """Where the relative paths of images start; null is the folder of each data file."""
    fetch_urls: Annotated[bool, ON_RESUME] = False
    """Download the images that rows name by http or https URLs."""
    cache_dir: Annotated[str | None, ON_RESUME, MaybePath()] = None
    """Where encoded examples are kept; null is tunerhub/ under $XDG_CACHE_HOME or ~/.cache."""
    cache_gb: Annotated[float, Field(ge=0), ON_RESUME] = 20.0
    """The most gigabytes that the cache keeps. The least recently used entries go first, and never one in use."""
    streaming: bool = False
    """Read and encode the training data as the run goes, and never whole. It needs train.max_steps."""
    shuffle_buffer: PositiveInt = 10_000
    """How many streamed rows are shuffled together. They take at most 2,000 characters each on average."""
    retries: Annotated[NonNegativeInt, ON_RESUME] = 6
    """How often a stream's failed read is tried again, after 1, 2, 4 and so on up to 60 seconds."""
    changed_files: Annotated[Literal["error", "accept"], ON_RESUME] = "error"
    """accept resumes a stream although its files have changed, as when a bad row has been mended."""


class PreprocessorOptions(BaseOptions):
    sequence_length: Annotated[Literal["auto"] | Annotated[int, Field(ge=2)], IN_BUNDLE] = "auto"
    """The most tokens in an example; auto is the model's limit."""
    overflow: Annotated[Literal["cut", "drop", "error"], IN_BUNDLE] = "cut"
    """What happens to a longer example."""
    ignore: Annotated[list[str], Mark.VERBATIM] = Field(default_factory=list)
    """Columns to train without, and keys of messages as `messages.KEY`. Others that nothing accounts for are errors."""
    unused_columns: Literal["error", "warn"] = "error"
    """warn trains without such columns, and names them. One that changes what a row means is still an error."""
    plugins: Annotated[dict[str, Choice], Slots("preprocessors", ("special_tokens",))] = Field(default_factory=dict)
    """Preprocessing plugins, in order. The key is the default type, and null removes one."""


class WarmupCurve(BaseOptions):
    shape: Literal["constant", "linear", "exponential"] = "linear"
    """How the rate gets from its start to the schedule's."""
    start: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The first step's share of the schedule's rate."""


class TrainOptions(BaseOptions):
    work_dir: Annotated[str | None, ON_RESUME, MaybePath()] = None
    """The run's folder; null is a new one under runs/, named by date and time."""
    seed: Annotated[int, Field(ge=0, lt=2**32), IN_BUNDLE] = 42
    """Decides the adapter's first weights, the order of the rows, and dropout."""
    device: Annotated[str, ON_RESUME] = "auto"
    """A torch device, such as cpu or cuda:1. auto is the accelerator, if any; one that torch can't use is an error."""
    max_epochs: Annotated[PositiveFloat, AfterValidator(_int_if_whole), IN_BUNDLE, ON_RESUME] = 1
    """Passes over the data. A fraction of one is rounded up to a whole update."""
    max_steps: Annotated[PositiveInt | None, IN_BUNDLE, ON_RESUME] = None
    """Updates to make. Wins over max_epochs when set."""
    steps_per_epoch: Annotated[PositiveInt | None, IN_BUNDLE] = None
    """Cuts each epoch short after this many updates."""
    batch_size: Annotated[PositiveInt, IN_BUNDLE] = 16
    """Examples per update, over all ranks together. Left unset, it is at least one a rank."""
    pack_length: Literal["auto"] | PositiveInt | None = None
    """Makes batch_size count packs of examples, each of at most this many tokens; auto is the sequence length."""
    micro_batch_tokens: Annotated[Literal["auto"] | PositiveInt, IN_BUNDLE, ON_RESUME] = "auto"
    """The most tokens in a forward pass; auto follows the free memory. It doesn't change the objective."""
    shuffle: Annotated[bool, IN_BUNDLE] = True
    """Visit the examples in a new order in each epoch."""
    drop_last: Annotated[bool, IN_BUNDLE] = False
    """Leave out an epoch's last update if it would be smaller than the others."""
    packing: Annotated[Literal["auto", "on", "off"], BeforeValidator(_switch), ON_RESUME] = "auto"
    """off is the plain padded path; on makes a fall-back to it an error."""
    gradient_checkpointing: Annotated[Literal["auto"] | bool, IN_BUNDLE, ON_RESUME] = "auto"
    """Recompute activations to save memory. auto does so only in passes where they would not fit."""
    compile: Annotated[bool, ON_RESUME] = False
    """Run the MLPs and norms through torch.compile, which takes a while at the start."""
    liger: Annotated[bool, ON_RESUME] = True
    """On a GPU, use those of Liger's fused kernels that pass the probe, if `liger-kernel` is installed."""
    max_grad_norm: Annotated[PositiveFloat | None, IN_BUNDLE] = 1.0
    """Clip the gradient to this norm; null is no clipping."""
    optimizer: Annotated[Choice, Slot("optimizers", "adamw")]
    """The optimizer and its options."""
    decay_norms_and_biases: bool = True
    """false keeps weight decay off them, as transformers' Trainer does."""
    lr_scheduler: Annotated[Choice, Slot("lr_schedulers", "linear")]
    """How the learning rate moves after the warm-up."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1), IN_BUNDLE] = 0.03
    """The share of the steps, rounded up, over which the rate rises to its peak."""
    warmup_steps: Annotated[SpanOrZero | None, IN_BUNDLE] = None
    """The same in steps, or such as `2 epochs`. Wins over warmup_ratio when set."""
    warmup_curve: Annotated[WarmupCurve | None, IN_BUNDLE] = None
    """ModelScope's kind of warm-up, which scales a schedule that already runs. null rises from zero before it."""
    warmup_as_transformers: bool = False
    """Warm up as transformers' Trainer does: one step later, so that the first update has a rate of zero."""
    timeout: Annotated[PositiveFloat, ON_RESUME] = 600.0
    """Seconds to wait for other ranks during a step. One process never waits."""
    hooks: Annotated[dict[str, Choice], Slots("hooks", ("logging", "checkpoint", "evaluation", "report")), ON_RESUME]
    """What happens between updates. The key is the default type, and null removes one."""


class Settings(BaseOptions):
    """A whole validated config."""

    hub: Annotated[Literal["huggingface", "modelscope"], ON_RESUME] = "huggingface"
    """Where hub ids are looked up. TUNERHUB_HUB sets the default, and modelscope://owner/name picks for one item."""
    model: ModelOptions
    dataset: DatasetOptions
    preprocessor: Annotated[Choice, Slot("preprocessors", "auto")]
    """How rows become examples."""
    tuner: Annotated[Choice, Slot("tuners", "lora")]
    """Which weights train."""
    trainer: Annotated[Choice, Slot("trainers", "auto", auto="sft")]
    """The objective."""
    train: TrainOptions

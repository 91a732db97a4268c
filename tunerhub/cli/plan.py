"""`tunerhub plan`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace

import psutil
import torch
from pydantic import ByteSize, TypeAdapter, ValidationError

from tunerhub import console
from tunerhub.build.implied import completed
from tunerhub.build.peek import peek
from tunerhub.cli.arguments import planned_ranks
from tunerhub.cli.output import columns, stdout
from tunerhub.cli.training import layers_from
from tunerhub.commands.plan import Forecast, Hardware, forecast
from tunerhub.commands.plan_advice import Nodes, advise
from tunerhub.cpu import host
from tunerhub.errors import UserError
from tunerhub.models import placement
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors import audit

# What the driver, its libraries' workspaces and loaded kernels take of a GPU, outside torch's own count.
DRIVER_BYTES = 700_000_000
USUAL_NODE = 8


def plan(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr), quiet_libraries():  # A plugin may print.
        count = _device_count(arguments)
        asked = completed(peek(layers_from(arguments), count), arguments.resume)
        hardware = _hardware(arguments, asked.get("train.device"), count)
        hardware = replace(hardware, per_node=_per_node(arguments, count))
        planned = forecast(asked, hardware, arguments.resume)

        def with_nodes(nodes: Nodes) -> Forecast:
            typed = Namespace(**vars(arguments) | {"cfg": [*(arguments.cfg or ()), *nodes]})
            return forecast(completed(peek(layers_from(typed), count), arguments.resume), hardware, arguments.resume)

        advice = {} if planned.fits else advise(planned, with_nodes)
    if arguments.json:
        shown = {"fits": planned.fits, "bytes": _bytes(planned) | {"total": planned.total}, "steps": planned.steps}
        if planned.held.offloaded:
            shown["offloaded_bytes"] = planned.held.offloaded
        if planned.rows.has_images:
            shown |= {key: int(planned.rows.records[key].sum()) for key in ("images", "image_tokens")}
        print(json.dumps(shown | {"advice": [" ".join(nodes) for nodes in advice]}, indent=2))
    else:
        _show(planned, advice)


def _device_count(arguments: Namespace) -> int:
    launched = planned_ranks(arguments)
    if arguments.gpus and launched not in (None, arguments.gpus):
        raise UserError(f"--gpus is {arguments.gpus}, but the launch flags start {launched} ranks. Leave one out.")
    return arguments.gpus or launched or 1


def _per_node(arguments: Namespace, count: int) -> int:
    """Unless the launch flags say, nodes are taken to be of the usual size, or as near as divides the devices."""
    per_node, nodes = arguments.nproc_per_node or "", arguments.nnodes or ""
    if per_node.isdecimal():
        return int(per_node)
    if nodes.isdecimal():
        return max(1, count // int(nodes))
    return max(size for size in range(1, USUAL_NODE + 1) if count % size == 0)


def _hardware(arguments: Namespace, named: str, count: int) -> Hardware:
    if arguments.gpu_memory:
        return Hardware(torch.device("cuda"), _size(arguments.gpu_memory) - DRIVER_BYTES, count)
    device = placement.choose_device(named)
    memory = placement.device_memory(device)
    if memory:
        return Hardware(device, memory[0], count)
    if arguments.gpus or device.type != "cpu":
        raise UserError("there is no GPU here to ask for its memory. Give that with --gpu-memory, such as 24GB.")
    console.note("this is a plan for this machine's CPU. For a GPU, add --gpu-memory, such as 24GB.")
    return Hardware(device, (host.free_bytes() + psutil.Process().memory_info().rss) // count, count)


def _size(text: str) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(text.upper()))
    except ValidationError:
        size = 0
    number = text.replace(" ", "").upper().rstrip("KMGTIB")
    if size <= DRIVER_BYTES or not number.replace(".", "", 1).isdecimal():
        raise UserError(f"--gpu-memory {text!r} is not the size of a GPU. Write it as 24GB, 22.5GiB or 23028MiB.")
    return size


def _bytes(planned: Forecast) -> dict[str, int]:
    held = {part: getattr(planned.held, part) for part in ("weights", "gradients", "optimizer")}
    return held | {"activations": planned.activations}


def _show(planned: Forecast, advice: dict[Nodes, Forecast]) -> None:
    hardware = planned.hardware
    if hardware.device.type == "cpu":
        where = f"each of {hardware.count} ranks" if hardware.count > 1 else "the CPU"
    else:
        where = f"each of {hardware.count} GPUs" if hardware.count > 1 else "the GPU"
    verdict = "fits" if planned.fits else "does not fit"
    stdout.print(f"{verdict}: about {_gb(planned.total)} of the {_gb(hardware.memory)} usable on {where}", style="bold")
    notes = {
        "weights": f"with {_gb(planned.teacher)} for the teacher" if planned.teacher else "",
        "activations": f"with {_gb(planned.process)} for Python and the libraries" if planned.process else "",
    }
    parts = [(f"  {part}", _gb(size).rjust(9), notes.get(part, "")) for part, size in _bytes(planned).items()]
    columns(parts, ("cyan", "", "dim"))
    if planned.held.offloaded and hardware.device.type != "cpu":
        each, node = planned.held.offloaded, planned.held.offloaded * hardware.per_node
        stdout.print(
            f"offloaded to the host: {_gb(each)} for each GPU, so {_gb(node)} on a node of {hardware.per_node}"
        )
    precision = str(planned.dtype).removeprefix("torch.")
    passes = f"; {planned.passes}" if planned.fits else ""
    stdout.print(f"{planned.settings.tuner.name}: {planned.steps:,} steps in {precision}{passes}")
    if planned.rows.has_images:
        stdout.print(audit.describe_images(planned.rows))
    if not planned.fits and planned.total <= hardware.memory:
        stdout.print("that leaves too little room for the estimate's error")
    if advice:
        stdout.print("it fits with any one of these, added at the end:")
        rows = [(f"  --cfg {console.command_line(*nodes)}", _gb(changed.total)) for nodes, changed in advice.items()]
        columns(rows, ("", "dim"), widest=100)
    elif not planned.fits:
        stdout.print("no settings were found with which it fits. It needs more memory, or a smaller model.")


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"

"""What `turnout quantize` does and prints."""

from pathlib import Path

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress

from ..checkpoints.files import Checkpoint
from ..checkpoints.quantizing import CheckpointQuantizer
from ..checkpoints.writing import check_new_folder, new_folder
from ..errors import bad_value


def _parse_block(text: str | None) -> tuple[int | None, ...] | None:
    if text is None:
        return None
    sides = text.lower().replace(",", "x").split("x")
    if len(sides) != 2 or not all(side == "all" or (side.isdecimal() and int(side) > 0) for side in sides):
        raise bad_value("--block", "outputs x inputs, such as 128x128, 1x32 or 1xall", repr(text))
    return tuple(None if side == "all" else int(side) for side in sides)


def quantize_checkpoint(
    source: str,
    dest: Path,
    format: str,
    block: str | None,
    zero_point: bool,
    device: torch.device,
    out: Console,
    err: Console,
) -> None:
    sides, dest = _parse_block(block), dest.expanduser()
    check_new_folder(dest)
    with err.status("Reading the checkpoint"):
        quantizer = CheckpointQuantizer(Checkpoint(source, None), format, sides, zero_point)
    before = after = 0
    with new_folder(dest) as folder, Progress(console=err, transient=True, redirect_stdout=out.is_terminal) as progress:
        task = progress.add_task(f"Rounding on {device}", total=len(quantizer.layers) + 1)
        for report in quantizer.write(folder, device):
            before, after = before + report.before, after + report.after
            sizes = f"{decimal(report.before)} to {decimal(report.after)}"
            out.print(f"layer {report.layer:>3}   rounding error {report.error:6.2%}   {sizes}")
            progress.advance(task)
    change = f"saves {decimal(before - after)}" if after <= before else f"adds {decimal(after - before)}"
    total = decimal(sum(file.stat().st_size for file in dest.glob("*.safetensors")))
    out.print(f"The experts went from {decimal(before)} to {decimal(after)}, which {change}.", soft_wrap=True)
    out.print(f"Wrote {dest}: {total} of weights, with quant_method {quantizer.export.method!r}", soft_wrap=True)
    if quantizer.export.caution:
        out.print(quantizer.export.caution, soft_wrap=True)

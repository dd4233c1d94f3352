"""The `turnout` command."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer
from rich.console import Console
from rich.progress import track

from .. import __version__
from ..compat.flashinfer.solution import solution
from ..dryrun.explain import explain
from ..errors import bad_value, check_choice
from ..formats import QUANTIZED
from . import report
from .baseline import Baseline
from .measurement import Measurement, measure
from .outputs import check_output, write_output
from .roofline import ceilings_of
from .workload import Workload, choose_device, open_workload

app = typer.Typer(
    help="Run, check, time and quantise Mixture-of-Experts layers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_out, _err = (Console(stderr=stderr, markup=False, highlight=False, emoji=False) for stderr in (False, True))

ModelArgument = Annotated[
    str, typer.Argument(help="A preset (see `turnout presets`), or a checkpoint's folder or hub id.")
]
LayerOption = Annotated[int | None, typer.Option(min=0, help="Which layer of a checkpoint.")]
DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the best one present")]
PrecisionOption = Annotated[
    Literal["fast", "high", "fp8"],
    typer.Option(
        help="Where activations may be rounded to FP8: beside FP8 weights, nowhere, or beside MXFP4 too.",
        show_default="fast, or the preset's own",
    ),
]
BackendOption = Annotated[
    Literal["hopper", "ampere", "triton", "torch"] | None, typer.Option(show_default="the best one")
]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]

_DEFAULT_MODEL = "granite-1b"
_CPU_SWEEP = (1, 8, 64, 256)
_GPU_SWEEP = (*_CPU_SWEEP, 1024, 4096, 16384)


def _print_version(asked: bool) -> None:
    if asked:
        _out.print(f"turnout {__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


@app.command()
def run(
    context: typer.Context,
    model: ModelArgument = _DEFAULT_MODEL,
    layer: LayerOption = None,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens in the batch.")] = 64,
    device: DeviceOption = None,
    precision: PrecisionOption = "fast",
    backend: BackendOption = None,
) -> None:
    """Run one layer, and print its error against the oracle, its time and its kernels."""
    with _plain_errors(), _err.status("Loading, compiling and timing"):
        workload = open_workload(model, layer, device, backend)
        options = _options(context, workload, precision, backend)
        explanation = explain(**workload.batch(tokens), **options)
        ceilings = ceilings_of(workload.device)
        result = measure(workload, tokens, options, ceilings)
    _out.print(report.summary(workload, result, ceilings, explanation))
    _say_if_on_a_cpu(workload)
    _fail_if_wrong([result])


@app.command()
def bench(
    context: typer.Context,
    model: ModelArgument = _DEFAULT_MODEL,
    layer: LayerOption = None,
    tokens: Annotated[
        str | None, typer.Option(help="Token counts, with commas.", show_default="1 to 16384; to 256 on a CPU")
    ] = None,
    device: DeviceOption = None,
    precision: PrecisionOption = "fast",
    backend: BackendOption = None,
    json_path: Annotated[Path | None, typer.Option("--json", help="Write the results to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw them in this .png, .svg or .pdf file.")] = None,
    force: ForceOption = False,
) -> None:
    """Time a layer over a range of token counts, beside a plain PyTorch loop."""
    with _plain_errors():
        counts = None if tokens is None else _parse_counts(tokens)
        if plot:
            check_choice("--plot's file type", plot.suffix.lower(), (".png", ".svg", ".pdf"))
            if json_path and json_path.resolve() == plot.resolve():
                raise bad_value("--json and --plot", "two different files", f"{plot} for both")
        for path in filter(None, (json_path, plot)):
            check_output(path, overwrite=force)
        with _err.status("Loading"):
            workload = open_workload(model, layer, device, backend)
            options = _options(context, workload, precision, backend)
            options["backend"] = explain(**workload.batch(1), **options).backend
            ceilings, baseline = ceilings_of(workload.device), Baseline(workload.layer.experts)
        steps = counts or (_CPU_SWEEP if workload.device.type == "cpu" else _GPU_SWEEP)
        sweep = [
            measure(workload, count, options, ceilings, baseline)
            for count in track(steps, "Compiling and timing", console=_err, transient=True)
        ]
        title = f"{workload.name}, on {workload.device_name}\n{workload.describe()}; {options['backend']} backend"
        _out.print(title, report.sweep_table(sweep))
        _say_if_on_a_cpu(workload)
        if json_path:
            _write(json_path, report.sweep_json(workload, sweep, ceilings, options), force)
        if plot:
            from .plot import draw  # matplotlib is slow to import

            _write(plot, draw(title, sweep, plot.suffix[1:].lower()), force)
    _fail_if_wrong(sweep)


@app.command()
def quantize(
    source: Annotated[str, typer.Argument(help="A checkpoint's folder or hub id.")],
    dest: Annotated[Path, typer.Argument(help="The folder to write, which must be new or empty.")],
    format: Annotated[str, typer.Option(help=f"One of {', '.join(QUANTIZED)}.")],
    block: Annotated[
        str | None,
        typer.Option(help="The outputs x inputs that share a scale, as 1x32 or 1xall.", show_default="the format's"),
    ] = None,
    zero_point: Annotated[bool, typer.Option("--zero-point", help="Give each group of INT4 a zero point.")] = False,
    device: DeviceOption = None,
) -> None:
    """Round a checkpoint's routed experts to nearest, with no calibration, and write it in a published layout."""
    from .quantizing import quantize_checkpoint  # the other commands may do without the configs' schemas

    with _plain_errors():
        quantize_checkpoint(source, dest, format, block, zero_point, choose_device(device), _out, _err)


@app.command("presets")
def list_presets() -> None:
    """List the layers that `run` and `bench` know by name."""
    _out.print(report.presets_table())


@app.command()
def export_solution(
    path: Annotated[Path, typer.Argument(help="The JSON file to write.")] = Path("solution.json"),
    precision: Annotated[
        Literal["fast", "high"], typer.Option(help="Whether the intermediate may be rounded to FP8.")
    ] = "fast",
    name: Annotated[str | None, typer.Option(help="The solution's name.", show_default="turnout_PRECISION")] = None,
    author: Annotated[str, typer.Option(help="The solution's author.")] = "turnout",
    force: ForceOption = False,
) -> None:
    """Write a self-contained FlashInfer-Bench solution for DeepSeek-V3's FP8 layer."""
    with _plain_errors():
        check_output(path, overwrite=force)
        document = solution(name=f"turnout_{precision}" if name is None else name, author=author, precision=precision)
        _write(path, (json.dumps(document, indent=2) + "\n").encode(), force)


def main() -> None:
    app(prog_name="turnout")


def _options(context: typer.Context, workload: Workload, precision: str, backend: str | None) -> dict[str, Any]:
    """A preset's own precision gives way only to one that was typed."""
    source = context.get_parameter_source("precision")
    is_typed = source is not None and source.name != "DEFAULT"
    return {"precision": precision if is_typed else workload.precision, "backend": backend}


def _parse_counts(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise bad_value("--tokens", "positive whole numbers such as 1,64,4096", repr(text))
    return sorted(set(map(int, words)))


def _write(path: Path, content: bytes, force: bool) -> None:
    write_output(path, content, overwrite=force)
    _out.print(f"Wrote {path}", soft_wrap=True)


def _say_if_on_a_cpu(workload: Workload) -> None:
    if workload.device.type == "cpu":
        _out.print("On a CPU, this backend is for checking only. Its times say nothing of Turnout's speed on a GPU.")


def _fail_if_wrong(results: list[Measurement]) -> None:
    if wrong := [str(result.tokens) for result in results if not result.right]:
        _err.print(f"Error: the result is over its error limit at {', '.join(wrong)} tokens", style="red")
        raise typer.Exit(1)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Bad input ends in one message, without a traceback."""
    try:
        yield
    except (ValueError, TypeError, OSError, torch.OutOfMemoryError) as error:
        _err.print(f"Error: {error}", style="red", soft_wrap=True)
        raise typer.Exit(2) from error

"""A sweep as a picture."""

import io
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator, PercentFormatter

from .measurement import Measurement


def draw(title: str, sweep: Sequence[Measurement], file_type: str) -> bytes:
    figure = Figure(figsize=(10, 4.2), dpi=140, layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    times, shares = figure.subplots(1, 2)
    tokens, floors = [point.tokens for point in sweep], [point.floor.seconds for point in sweep]
    for label, color, seconds in (
        ("Turnout", "tab:blue", [point.seconds for point in sweep]),
        ("plain PyTorch", "tab:orange", [point.baseline_seconds or float("nan") for point in sweep]),
    ):
        times.plot(tokens, seconds, "o-", color=color, label=label)
        shares.plot(tokens, [floor / time for floor, time in zip(floors, seconds, strict=True)], "o-", color=color)
    times.plot(tokens, floors, ".--", color="gray", label="roofline")
    shares.axhline(1, linestyle="--", color="gray")

    times.set(yscale="log", ylabel="time (lower is better)")
    times.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=20))
    times.yaxis.set_major_formatter(EngFormatter(unit="s"))
    times.yaxis.set_minor_locator(NullLocator())
    times.legend()
    shares.set(ylabel="share of the roofline (higher is better)", ylim=(0, None))
    shares.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for axes in (times, shares):
        axes.set(xscale="log", xlabel="tokens")
        axes.set_xticks(tokens, [str(count) for count in tokens])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format=file_type)
    return picture.getvalue()

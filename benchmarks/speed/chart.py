"""The main comparison as a picture: a panel for each kind of work, and a bar for each side."""

from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.speed.report import format_amount
from benchmarks.speed.rows import FLIGHT, OURS, SIDES, ReportRows

_COLOURS = {OURS: "#0969da", FLIGHT: "#d0d7de"}
_PEER_COLOUR, _TEXT_COLOUR = "#8c959f", "#1f2328"
_STYLE = {
    "font.size": 9,
    "text.color": _TEXT_COLOUR,
    "ytick.labelcolor": _TEXT_COLOUR,
    "svg.hashsalt": "chart",  # the same figures give the same file
}


def draw_chart(results, rows, file):
    """It has its own white ground, so that it reads the same on a light page and a dark one."""
    compared = ReportRows(rows).compared()
    with rc_context(_STYLE):
        figure = Figure(figsize=(9, 7.5), layout="constrained", facecolor="white")
        figure.get_layout_engine().set(w_pad=0.15, h_pad=0.08)
        figure.suptitle(f"{rows:,} rows, merge-on-read. Shorter is better.", fontsize=12)
        figure.supxlabel(
            f"{OURS} and {FLIGHT} are timed over the wire, the others in process. "
            "Each panel has its own scale.",
            fontsize=8,
        )
        panels = figure.subplots(len(compared) // 2, 2).T.flat
        for panel, row in zip(panels, compared, strict=True):
            figures = {side: row.figure(results, side) for side in SIDES}
            _draw(panel, row, {s: median(f) for s, f in figures.items() if isinstance(f, list)})
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def _draw(panel, row, medians):
    colours = [_COLOURS.get(side, _PEER_COLOUR) for side in medians]
    bars = panel.barh(range(len(medians)), list(medians.values()), color=colours, height=0.75)
    panel.bar_label(bars, [format_amount(row, value) for value in medians.values()], padding=3)
    panel.set_title(row.label, loc="left", fontsize=10, fontweight="bold")
    panel.set_yticks(range(len(medians)), list(medians))
    panel.set(xticks=[], xlim=(0, 1.25 * max(medians.values(), default=1)))
    panel.set_ylim(len(SIDES) - 0.5, -0.5)
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)

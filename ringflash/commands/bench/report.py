"""Where a benchmark's figures go: the console, a JSON file, a plot and W&B."""

import json
import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.table import Table
from rich.text import Text

from ringflash.commands import outputs
from ringflash.commands.limits import Checked

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ReportOptions(Checked):
    """The options of every benchmark."""

    json: str | None = None
    """Write the figures, with the hardware and versions, to this file."""
    plot: str | None = None
    """Draw the figures into this .png, .svg or .pdf file."""
    wandb_project: str | None = None
    """Log the figures to this W&B project."""

    def __post_init__(self) -> None:
        super().__post_init__()
        outputs.prepare_plot(self.plot)
        outputs.prepare_output(self.json)


class Figure(NamedTuple):
    case: str
    entrant: str  # in each case, the first is compared with the others
    metric: str  # with its unit, such as "forward TFLOP/s"
    value: float


def report(title: str, figures: Iterable[Figure], options: ReportOptions) -> None:
    """Collect the figures and publish them. If one fails, those before it are still published."""
    taken: list[Figure] = []
    try:
        taken.extend(figures)
    finally:
        if taken:
            _publish(title, taken, options)


def environment() -> dict[str, Any]:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in ("ringflash", "triton")}
    versions = {name: package.version for name, package in found.items() if package}
    if cudnn := torch.backends.cudnn.version():
        versions["cudnn"] = cudnn
    return {"device": device, "torch": str(torch.__version__), **versions}


def _publish(title: str, figures: Sequence[Figure], options: ReportOptions) -> None:
    setting = environment()
    console = outputs.console()
    console.print(Text(f"{title}: " + ", ".join(f"{name} {value}" for name, value in setting.items())))
    for metric, cases in _by_metric(figures).items():
        console.print(_table(metric, cases))
    if options.json:
        rows = [figure._asdict() for figure in figures]
        record = {"format_version": FORMAT_VERSION, "title": title, "environment": setting, "figures": rows}
        Path(options.json).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    if options.plot:
        draw(f"{title}, {setting['device']}", figures, options.plot)
    if options.wandb_project:
        _log(title, figures, setting, options.wandb_project)


Cases = dict[str, dict[str, float]]  # the value by case, then entrant


def _by_metric(figures: Sequence[Figure]) -> dict[str, Cases]:
    metrics: dict[str, Cases] = {}
    for case, entrant, metric, value in figures:
        metrics.setdefault(metric, {}).setdefault(case, {})[entrant] = value
    return metrics


def _entrants(cases: Iterable[Cases]) -> list[str]:
    return list(dict.fromkeys(name for table in cases for values in table.values() for name in values))


def _table(metric: str, cases: Cases) -> Table:
    entrants = _entrants([cases])
    caption = "In brackets: the first figure over this one." if len(entrants) > 1 else None
    table = Table(caption=caption, box=None, caption_justify="left")
    for n, heading in enumerate([metric, *entrants]):
        table.add_column(Text(heading), justify="right" if n else "left", overflow="fold")
    for case, values in cases.items():
        first, *others = values
        cells = {name: _rounded(value) for name, value in values.items()}
        cells |= {
            name: f"{cells[name]} ({values[first] / values[name]:.2f})" for name in others if values[name]
        }
        table.add_row(Text(case), *(cells.get(name, "") for name in entrants))
    return table


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def draw(title: str, figures: Sequence[Figure], path: str) -> None:
    """Draw bars, in one panel for each metric."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure as Canvas

    metrics = _by_metric(figures)
    entrants, cases = _entrants(metrics.values()), list(dict.fromkeys(figure.case for figure in figures))
    height = 0.8 / len(entrants)
    with rc_context(outputs.PLOT_STYLE):
        size = (2.5 + 3.5 * len(metrics), 1.5 + len(cases) * (0.15 + 0.16 * len(entrants)))
        canvas = Canvas(size, layout="constrained")
        panels, bars = canvas.subplots(1, len(metrics), sharey=True, squeeze=False)[0], {}
        for panel, (metric, table) in zip(panels, metrics.items(), strict=True):
            for n, name in enumerate(entrants):
                at = {
                    row + n * height: table[c][name]
                    for row, c in enumerate(cases)
                    if name in table.get(c, {})
                }
                if at:
                    bars[name] = panel.barh(list(at), list(at.values()), height, color=f"C{n}", align="edge")
                    panel.bar_label(bars[name], fmt=_rounded, fontsize=8, padding=2)
            panel.set(xlabel=metric, xmargin=0.12)
        panels[0].set_yticks([row + 0.4 for row in range(len(cases))], cases)
        panels[0].invert_yaxis()
        canvas.legend(
            bars.values(), bars, loc="outside lower center", ncols=1 + 2 * len(metrics), frameon=False
        )
        canvas.suptitle(title)
        canvas.savefig(path, dpi=120)


def _log(title: str, figures: Sequence[Figure], setting: dict[str, Any], project: str) -> None:
    import wandb

    with wandb.init(project=project, name=title, job_type="bench", config=setting) as run:
        run.log({f"{case}/{entrant}/{metric}": value for case, entrant, metric, value in figures})

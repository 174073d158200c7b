"""The comparison's figures as tables and as a chart."""

import itertools
import math
from dataclasses import asdict, dataclass
from html import escape

from cases import PATHS

_WIDTH, _LABELS, _BARS, _ROW = 920, 290, 380, 38
_COLOURS = {"kvmesh": "#1f6fd0", "rival": "#a3a9b1", "machine's limit": "#c2410c"}


@dataclass
class Line:
    """One operation of one case on one path. Figures are medians over the rounds."""

    path: str
    case: str
    operation: str
    unit: str
    kvmesh: float
    rival: float | None
    """The figure of Mooncake, or of the baseline build."""
    limit: float | None
    """In GB/s: the bare operation that bounds the path."""
    rounds: dict[str, list[float]]

    @property
    def ratio(self) -> float | None:
        """How many times as fast kvmesh is."""
        if self.rival is None or self.unit == "%":
            return None
        return self.rival / self.kvmesh if self.unit == "µs" else self.kvmesh / self.rival

    def as_json(self, rival: str) -> dict[str, object]:
        """Its fields, with the rival's figure under the rival's name."""
        fields = {rival if name == "rival" else name: it for name, it in asdict(self).items()}
        return fields | {"ratio": self.ratio}


def _number(figure: float | None) -> str:
    if figure is None:
        return ""
    digits = 2 - math.floor(math.log10(abs(figure))) if figure else 0
    return f"{figure:,.{min(max(digits, 0), 2)}f}"


def _sections(lines: list[Line], rival: str) -> list[tuple[str, list[Line]]]:
    runs = itertools.groupby(lines, lambda line: line.path)
    return [(PATHS[path].title if rival == "mooncake" else path, list(run)) for path, run in runs]


def tables(lines: list[Line], rival: str) -> str:
    """One Markdown table for each path."""
    text = []
    for title, section in _sections(lines, rival):
        text.append(f"{title}\n")
        text.append(f"| Case | | Unit | kvmesh | {rival.title()} | Ratio | Of the limit |")
        text.append("|---|---|---|--:|--:|--:|--:|")
        for line in section:
            cells = [line.case, line.operation, line.unit, _number(line.kvmesh)]
            cells += [_number(line.rival), f"{line.ratio:.2f}x" if line.ratio else ""]
            cells.append(f"{line.kvmesh / line.limit:.0%}" if line.limit else "")
            text.append(f"| {' | '.join(cells)} |")
        text.append("")
    return "\n".join(text)


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def _bar(x: float, y: float, width: float, height: float, who: str) -> str:
    return (
        f'<rect x="{x:.0f}" y="{y}" width="{width:.1f}" height="{height}" fill="{_COLOURS[who]}"/>'
    )


def _row(line: Line, top: int) -> list[str]:
    """Each row has its own scale, as the units differ."""
    scale = _BARS / max(line.kvmesh, line.rival or 0, line.limit or 0)
    parts = [_text(_LABELS - 10, top + 18, f"{line.case}, {line.operation}", 'text-anchor="end"')]
    for y, who, figure in ((top, "kvmesh", line.kvmesh), (top + 15, "rival", line.rival)):
        if figure is not None:
            parts.append(_bar(_LABELS, y, figure * scale, 13, who))
            parts.append(_text(_LABELS + _BARS + 12, y + 11, f"{_number(figure)} {line.unit}"))
    if line.limit:
        parts.append(_bar(_LABELS + line.limit * scale - 1, top - 2, 2, 32, "machine's limit"))
    if line.ratio:
        style = 'text-anchor="end" font-weight="bold"'
        parts.append(_text(_WIDTH - 20, top + 18, f"{line.ratio:.1f}x as fast", style))
    return parts


def chart(lines: list[Line], caption: str, rival: str) -> str:
    """An SVG with a pair of bars for each line."""
    parts, top = [_text(20, 26, caption)], 40
    for x, who in zip(itertools.count(20, 110), _COLOURS, strict=False):
        label = rival.title() if who == "rival" else who
        parts += [_bar(x, top, 12, 12, who), _text(x + 18, top + 11, label)]
    parts.append(
        _text(_WIDTH - 20, top + 11, "Longer is better, except for µs", 'text-anchor="end"')
    )
    top += 16
    for title, section in _sections([line for line in lines if line.unit != "%"], rival):
        parts.append(_text(20, top + 26, title, 'font-size="15" font-weight="bold"'))
        top += 40
        for line in section:
            parts += _row(line, top)
            top += _ROW
    size = f'width="{_WIDTH}" height="{top + 10}"'
    font = 'font-family="sans-serif" font-size="12" fill="#1b1f24"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}><rect {size} fill="white"/>'
    return "\n".join([head, *parts, "</svg>\n"])

"""Small bar charts in one SVG. It paints its own ground, so it is legible on any page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

_COLUMNS, _PANEL_WIDTH, _PANEL_HEIGHT, _MARGIN = 2, 420, 104, 20
_NAME_WIDTH, _BAR_WIDTH, _BAR_STEP = 62, 260, 21
_STYLE = """
text { font: 13px sans-serif; fill: #1f2328 }
.ground { fill: #ffffff } .faint { fill: #59636e; font-size: 11px }
.heading { font-size: 17px; font-weight: bold } .title { font-weight: bold }
.bar { fill: #9aa4af } .shardkv { fill: #2f81f7 } line { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .ground { fill: #0d1117 } .faint { fill: #9198a1 } line { stroke: #e6edf3 }
}
"""


@dataclass(frozen=True)
class Bar:
    name: str
    value: float
    least: float
    most: float
    label: str


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    bars: list[Bar]


def draw(sections: Mapping[str, Sequence[Panel]], notes: Sequence[str]) -> str:
    shapes, y = [], _MARGIN
    for heading, panels in sections.items():
        shapes.append(_text(_MARGIN, y + 14, heading, "heading"))
        for number, panel in enumerate(panels):
            row, column = divmod(number, _COLUMNS)
            shapes += _panel(panel, _MARGIN + column * _PANEL_WIDTH, y + 44 + row * _PANEL_HEIGHT)
        y += 32 + -(-len(panels) // _COLUMNS) * _PANEL_HEIGHT
    shapes += [_text(_MARGIN, y + 16 * n, note, "faint") for n, note in enumerate(notes)]
    width, height = 2 * _MARGIN + _COLUMNS * _PANEL_WIDTH, y + 16 * len(notes)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img">',
            f"<title>shardkv beside its peers</title><style>{_STYLE}</style>",
            f'<rect class="ground" width="{width}" height="{height}" rx="6"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _panel(panel: Panel, x: float, y: float) -> Iterator[str]:
    yield (
        f'<text x="{x}" y="{y}"><tspan class="title">{escape(panel.title)}</tspan>'
        f'<tspan class="faint" dx="8">{escape(panel.unit)}</tspan></text>'
    )
    left, scale = x + _NAME_WIDTH, _BAR_WIDTH / max((bar.most for bar in panel.bars), default=1)
    for number, bar in enumerate(panel.bars):
        top = y + 9 + number * _BAR_STEP
        least, most = left + bar.least * scale, left + bar.most * scale
        yield _text(x, top + 12, bar.name)
        yield (
            f'<rect class="bar {escape(bar.name)}" x="{left}" y="{top}" '
            f'width="{bar.value * scale:.1f}" height="15" rx="2"/>'
        )
        yield f'<line x1="{least:.1f}" x2="{most:.1f}" y1="{top + 7.5}" y2="{top + 7.5}"/>'
        yield _text(most + 6, top + 12, bar.label)


def _text(x: float, y: float, words: str, style: str = "plain") -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}">{escape(words)}</text>'

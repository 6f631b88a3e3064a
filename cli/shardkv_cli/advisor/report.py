"""The advice as one HTML page that needs nothing else. It has no scripts.

The page is built as a tree, so whatever the rows held can only ever be text.
"""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

from shardkv_cli.advisor.model import Advice, CandidateKey, ColumnProfile
from shardkv_cli.advisor.phrases import basis, percent, trend, verdict

_COLOURS = ("#2563a8", "#e08a2b", "#3d9970", "#a4569e", "#c9484d", "#5fb3c9", "#8a7a4a", "#8894a4")
_VALUE_CHARACTERS_MAX = 32
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2733; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; } h2 { margin-top: 2.2rem; } h1, td, li, h3 { overflow-wrap: anywhere; }
h3 { font: 600 .85rem/1.4 ui-monospace, monospace; margin: 0; min-height: 2.8em; }
table { border-collapse: collapse; width: 100%; } .wide { overflow-x: auto; }
.wide table { min-width: 42rem; }
th, td { text-align: left; vertical-align: top; padding: .4rem .8rem .4rem 0;
         border-bottom: 1px solid #dde2e8; }
th, .quiet { color: #5a6675; font-size: .85rem; } .short { white-space: nowrap; }
.choice { font-weight: 600; width: 32%; }
.summary { font-size: 1.15rem; margin: .3rem 0; }
pre { background: #f3f5f8; padding: .8rem 1rem; white-space: pre-wrap; overflow-wrap: anywhere; }
.warnings { background: #fdf6e7; border-left: 4px solid #e08a2b; padding: .6rem 1rem .6rem 2rem; }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); gap: 1rem; }
.card { border: 1px solid #dde2e8; border-radius: 6px; padding: .8rem; break-inside: avoid; }
.card p { margin: .2rem 0; font-size: .85rem; } .best { border: 2px solid #3d9970; }
.good { color: #23704d; font-weight: 600; } .bad { color: #b3262c; font-weight: 600; }
svg { width: 100%; display: block; } svg text { font-size: 10px; fill: #5a6675; }
"""


def render(advice: Advice) -> str:
    title, chosen = f"A design for {advice.table}", advice.recommendation
    policy = {"http-equiv": "Content-Security-Policy"}
    head = _tag(
        "head",
        _tag("meta", charset="utf-8"),
        _tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("meta", **policy, content="default-src 'none'; style-src 'unsafe-inline'"),
        _tag("title", title),
        _tag("style", _STYLE),
    )
    decisions: list[list[Element | str]] = [
        [
            _tag("td", d.topic.capitalize(), class_="short"),
            _tag("td", d.choice, class_="choice"),
            d.reason,
        ]
        for d in chosen.decisions
    ]
    warnings = [_tag("li", warning) for warning in advice.warnings]
    body = _tag(
        "body",
        _tag("h1", title),
        _tag("p", f"{basis(advice)}.", class_="quiet"),
        _tag("h2", "Recommendation"),
        *(_tag("p", sentence, class_="summary") for sentence in chosen.summary),
        *_section("Check first", _tag("ul", *warnings, class_="warnings"), bool(warnings)),
        *_section("Commands", _tag("pre", "\n".join(chosen.commands)), bool(chosen.commands)),
        _tag("h2", "Why"),
        _table(["Topic", "Choice", "Reason"], decisions),
        _tag("h2", "Keys that were tried"),
        _tag(
            "p",
            "Each chart shows which node takes the writes as time goes by, with a colour for each "
            "node. Even bands are good. A block of one colour is a time when one node does all "
            "the work.",
        ),
        _tag("div", *(_card(c, advice.candidates[0]) for c in advice.candidates), class_="cards"),
        _tag("h2", "Fields"),
        _table(
            ["Field", "Type", "Values", "Missing", "Over time", "Commonest values"],
            map(_column, advice.columns),
        ),
    )
    page = tostring(_tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{page}\n"


def _section(heading: str, content: Element, is_shown: bool) -> list[Element]:
    return [_tag("h2", heading), content] if is_shown else []


def _card(candidate: CandidateKey, best: CandidateKey) -> Element:
    tone = "good" if candidate is best else "" if candidate.unique else "bad"
    writes, data = percent(candidate.write_share), percent(candidate.data_share)
    return _tag(
        "section",
        _tag("h3", candidate.label),
        _tag("p", verdict(candidate, best).capitalize(), class_=tone),
        _chart(candidate),
        _tag("p", f"Busiest node: {writes} of writes, {data} of data"),
        *(_tag("p", f"{r.pattern}: by {r.through}", class_="quiet") for r in candidate.reach),
        class_="card best" if candidate is best else "card",
    )


def _chart(candidate: CandidateKey) -> Element:
    """A stacked bar for each window of time, and one apart for the data."""
    width = 210 / len(candidate.windows)
    bars = [(32 + n * width, width - 1, shares) for n, shares in enumerate(candidate.windows)]
    marks = []
    for x, breadth, shares in [*bars, (256, 24, candidate.node_shares)]:
        top = 108.0
        for node, share in enumerate(shares):
            top -= 100 * share
            box = {"x": x, "y": top, "width": breadth, "height": 100 * share}
            if share:
                hint = _tag("title", f"node {node + 1}: {percent(share)}")
                place = {name: f"{value:.1f}" for name, value in box.items()}
                marks.append(_tag("rect", hint, **place, fill=_COLOURS[node % len(_COLOURS)]))
    labels = [(0, 14, "100%"), (5, 61, "50%"), (11, 108, "0%")]
    labels += [(32, 122, "writes, first to last"), (257, 122, "data")]
    marks += [_tag("text", text, x=str(x), y=str(y)) for x, y, text in labels]
    described = {"role": "img", "aria-label": "Each node's share of the writes and of the data"}
    return _tag("svg", *marks, viewBox="0 0 282 128", **described)


def _column(column: ColumnProfile) -> list[Element | str]:
    heaviest = [
        f"{_cut(str(heavy.value))} ({percent(heavy.share)})" for heavy in column.heaviest[:3]
    ]
    short = [
        column.type,
        "" if column.distinct is None else f"{column.distinct:,}",
        f"{column.missing:,}",
    ]
    cells = [_tag("td", text, class_="short") for text in short]
    return [column.name, *cells, trend(column), ", ".join(heaviest)]


def _cut(text: str) -> str:
    return text if len(text) <= _VALUE_CHARACTERS_MAX else f"{text[:_VALUE_CHARACTERS_MAX]}…"


def _table(headings: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    lines = [_tag("tr", *(_tag("td", c) if isinstance(c, str) else c for c in row)) for row in rows]
    heading = _tag("tr", *(_tag("th", text) for text in headings))
    return _tag("div", _tag("table", heading, *lines), class_="wide")


def _tag(tag: str, /, *content: Element | str, **attributes: str) -> Element:
    """It holds either text or elements."""
    element = Element(tag, {name.rstrip("_"): value for name, value in attributes.items()})
    for each in content:
        if isinstance(each, str):
            element.text = "".join(c if c.isprintable() or c == "\n" else "\ufffd" for c in each)
        else:
            element.append(each)
    return element

"""Tables as HTML. All text goes through `_text`, and there is no script, so a notebook keeps it."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Each rule is scoped, and takes its colours from the text's, so that it suits any notebook's theme.
_STYLE = """
.crossfuse { font: 14px/1.4 system-ui, sans-serif; }
.crossfuse h1 { font-size: 1.5em; margin: 0 0 .3em; overflow-wrap: anywhere; }
.crossfuse p { margin: .3em 0; opacity: .75; }
.crossfuse .figures { display: flex; flex-wrap: wrap; gap: .7em; margin: 1em 0; }
.crossfuse .figures div { border: 1px solid #8885; border-radius: 6px; padding: .5em .9em; }
.crossfuse .figures b { display: block; font-size: 1.25em; }
.crossfuse > details { margin: 1.2em 0; overflow-x: auto; }
.crossfuse summary { cursor: pointer; }
.crossfuse > details > summary { font-size: 1.15em; font-weight: 600; }
.crossfuse table { width: 100%; border-collapse: collapse; table-layout: auto; font-size: 1em; }
.crossfuse th, .crossfuse td { padding: .3em .6em; text-align: left; vertical-align: top;
  border-bottom: 1px solid #8883; }
.crossfuse td { overflow-wrap: anywhere; white-space: pre-line; min-width: 11em; max-width: 32em; }
.crossfuse .number { text-align: right; white-space: nowrap; min-width: 0; width: 1%;
  font-variant-numeric: tabular-nums; }
.crossfuse small, .crossfuse td details { display: block; font-size: .85em; opacity: .7; }
.crossfuse .bar { height: 5px; margin: 3px 0 0 auto; background: #e0661a; border-radius: 2px; }
"""


@dataclass(frozen=True)
class Cell:
    text: str
    note: str = ""
    more: Sequence[str] = ()  # Folded away.
    bar: float = 0  # Its length, up to 1.


@dataclass(frozen=True)
class Table:
    title: str
    about: str
    headings: list[str]
    rows: list[list[Cell]]
    numbers: int = 0  # How many of the first columns hold figures.


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, scale in ("us", 1e6), ("ms", 1e3):
        if seconds * scale < 999.5:
            return f"{round(seconds * scale, 2):.3g} {unit}"
    return f"{seconds:.3g} s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def report(
    title: str, notes: Sequence[str], figures: Mapping[str, str], tables: Sequence[Table]
) -> str:
    """An element that can stand in another page. Empty tables are left out."""
    cards = "".join(f"<div><b>{_text(x)}</b>{_text(name)}</div>" for name, x in figures.items())
    parts = [f"<style>{_STYLE}</style>", f"<h1>{_text(title)}</h1>"]
    parts += [f"<p>{_text(note)}</p>" for note in notes]
    parts += [f'<div class="figures">{cards}</div>', *(_table(x) for x in tables if x.rows)]
    # The last two classes keep Jupyter from reading dollar signs as mathematics.
    return '<div class="crossfuse tex2jax_ignore mathjax_ignore">' + "\n".join(parts) + "</div>"


def document(title: str, body: str) -> str:
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_text(title)}</title>
<body style="max-width: 85rem; margin: 2rem auto; padding: 0 1rem">
<style>:root {{ color-scheme: light dark; }}</style>
{body}
</body>
</html>
"""


def _text(text: str) -> str:
    """It is ASCII, so the page can be written in any encoding."""
    return html.escape(text).encode("ascii", "xmlcharrefreplace").decode()


def _table(table: Table) -> str:
    def row(tag: str, contents: Sequence[str]) -> str:
        kinds = [' class="number"' * (i < table.numbers) for i in range(len(contents))]
        cells = (f"<{tag}{kind}>{x}</{tag}>" for kind, x in zip(kinds, contents, strict=True))
        return f"<tr>{''.join(cells)}</tr>\n"

    head = row("th", [*map(_text, table.headings)])
    body = "".join(row("td", [*map(_cell, cells)]) for cells in table.rows)
    return (
        f"<details open><summary>{_text(table.title)}</summary><p>{_text(table.about)}</p>"
        f"<table><thead>{head}</thead><tbody>{body}</tbody></table></details>"
    )


def _cell(cell: Cell) -> str:
    parts = [_text(cell.text)]
    if cell.note:
        parts.append(f"<small>{_text(cell.note)}</small>")
    if cell.more:
        names = _text("\n".join(cell.more))
        parts.append(f"<details><summary>and {len(cell.more)} more</summary>{names}</details>")
    if cell.bar:
        parts.append(f'<div class="bar" style="width: {4 * cell.bar:.2f}em"></div>')
    return "".join(parts)

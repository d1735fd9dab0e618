#!/usr/bin/env python3
"""Rewrites the tables and charts of docs/benchmarks.md from decoded-bench's or peers.py's JSON.

A family's part of the page lies between <!-- FAMILY --> and <!-- /FAMILY -->. Families that the
JSON lacks stay as they are. A family with a failed row is refused, so the page never hides one.
"""

import argparse
import json
import math
import re
import sys
from html import escape
from pathlib import Path
from typing import Any

Row = dict[str, Any]

FAMILIES = {
    "mla": "MLA decode",
    "gqa": "GQA",
    "gemv": "GEMV",
    "experts": "Experts",
    "gdn": "Gated DeltaNet",
    "sample": "Sampling",
}

WIDTH, LEFT, RIGHT, TOP, BOTTOM, LINE = 760, 190, 24, 76, 48, 20
INK, FAINT, OURS, ALLOWED = "#1f2328", "#d8dee4", "#0b62d6", "#cfe9d4"
PEER_COLOURS = ["#d55e00", "#8250df", "#6e7781", "#bf3989"]
# Marks around the origin, so that peers differ in shape as well as in colour.
PEER_SHAPES = ["M0-5L5 4H-5Z", "M-4-4H4V4H-4Z", "M0-5L5 0L0 5L-5 0Z", "M0 5L5-4H-5Z"]
OUR_SHAPE = "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0"
TICKS = [0.8, 0.9, 1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32]


def peer_times(row: Row) -> dict[str, float]:
    return {name: figures["us"] for name, figures in row.get("peers", {}).items()}


def peer_names(rows: list[Row]) -> list[str]:
    return sorted({name for row in rows for name in peer_times(row)})


def microseconds(us: float) -> str:
    return f"{us:.2f}" if us < 10 else f"{us:.1f}"


def table_line(row: Row, peers: list[str]) -> list[str]:
    times = peer_times(row)
    excess = row["us"] / row["target_us"] - 1
    return [
        f"`{row['name']}`",
        f"**{microseconds(row['us'])}**",
        microseconds(row["floor_us"]),
        f"{row['us'] / row['floor_us']:.2f}",
        microseconds(row["target_us"]),
        "yes" if excess <= 0 else f"no, +{math.ceil(excess * 100)}%",
        *(microseconds(times[name]) if name in times else "" for name in peers),
    ]


def table(rows: list[Row]) -> str:
    peers = peer_names(rows)
    head = ["row", "decoded", "floor", "x floor", "target", "met", *peers]
    rule = ["---", *["--:"] * (len(head) - 1)]
    lines = [head, rule, *(table_line(row, peers) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def summary(rows: list[Row]) -> str:
    met = sum(row["us"] <= row["target_us"] for row in rows)
    text = f"Times in µs on one {rows[0]['device']}. {met} of {len(rows)} rows meet their target."
    rivalled = [row for row in rows if peer_times(row)]
    ahead = sum(row["us"] < min(peer_times(row).values()) for row in rivalled)
    if rivalled:
        text += f" decoded is the fastest on {ahead} of the {len(rivalled)} rows that have a peer."
    return text


def label(x: float, y: float, text: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}"{style}>{escape(text)}</text>'


def mark(x: float, y: float, shape: str, colour: str) -> str:
    return f'<path transform="translate({x:.1f} {y:.1f})" d="{shape}" fill="{colour}"/>'


def band(left: float, right: float, y: float) -> str:
    size = f'width="{right - left:.1f}" height="12"'
    return f'<rect x="{left:.1f}" y="{y - 6:.1f}" {size} fill="{ALLOWED}"/>'


class Chart:
    """A line for each row, with times as multiples of its floor on a logarithmic axis."""

    def __init__(self, title: str, rows: list[Row]) -> None:
        self.title = title
        self.rows = rows
        self.bottom = TOP + LINE * len(rows)
        self.styles = {
            name: (PEER_SHAPES[i % len(PEER_SHAPES)], PEER_COLOURS[i % len(PEER_COLOURS)])
            for i, name in enumerate(peer_names(rows))
        }
        ratios = [
            us / row["floor_us"]
            for row in rows
            for us in (row["us"], row["target_us"], *peer_times(row).values())
        ]
        self.least = min(1, *ratios) / 1.03
        self.most = max(ratios) * 1.05

    def x(self, ratio: float) -> float:
        part = math.log(ratio / self.least) / math.log(self.most / self.least)
        return LEFT + part * (WIDTH - LEFT - RIGHT)

    def legend(self) -> list[str]:
        y = TOP - 22
        parts = [band(LEFT, LEFT + 20, y), label(LEFT + 26, y, "floor to target")]
        for i, (name, style) in enumerate({"decoded": (OUR_SHAPE, OURS), **self.styles}.items()):
            x = LEFT + 140 + 100 * i
            parts += [mark(x, y, *style), label(x + 10, y, name)]
        return parts

    def axis(self) -> list[str]:
        caption = "time as a multiple of the memory floor (lower is better)"
        parts = [label((LEFT + WIDTH - RIGHT) / 2, self.bottom + 32, caption, "middle")]
        for tick in (tick for tick in TICKS if self.least <= tick <= self.most):
            x = self.x(tick)
            colour = INK if tick == 1 else FAINT
            parts.append(f'<path d="M{x:.1f} {TOP}V{self.bottom}" stroke="{colour}"/>')
            parts.append(label(x, self.bottom + 12, "floor" if tick == 1 else f"{tick}x", "middle"))
        return parts

    def line(self, row: Row, y: float) -> list[str]:
        floor = row["floor_us"]
        return [
            label(LEFT - 10, y, row["name"].split("/", 1)[1], "end"),
            f'<path d="M{LEFT} {y}H{WIDTH - RIGHT}" stroke="{FAINT}" stroke-dasharray="1 3"/>',
            band(self.x(1), self.x(row["target_us"] / floor), y),
            *(mark(self.x(us / floor), y, *self.styles[n]) for n, us in peer_times(row).items()),
            mark(self.x(row["us"] / floor), y, OUR_SHAPE, OURS),
        ]

    def svg(self) -> str:
        height = self.bottom + BOTTOM
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
            f'width="{WIDTH}" font-family="sans-serif" font-size="12" fill="{INK}">',
            f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
            label(LEFT, 22, self.title, style=' font-size="15" font-weight="bold"'),
            *self.legend(),
            *self.axis(),
        ]
        for i, row in enumerate(self.rows):
            parts += self.line(row, TOP + LINE * (i + 0.5))
        return "\n".join([*parts, "</svg>\n"])


def require_measured(rows: list[Row]) -> None:
    for row in rows:
        for who, figures in {"decoded": row, **row.get("peers", {})}.items():
            if figures["us"] is None or row["floor_us"] is None:
                cause = figures.get("failure", "it was not timed")
                raise ValueError(f"{row['name']} has no time for {who}: {cause}")


def update(page: Path, rows: list[Row]) -> None:
    require_measured(rows)
    text = page.read_text(encoding="utf-8")
    charts = {}
    for family, title in FAMILIES.items():
        own = [row for row in rows if row["name"].startswith(f"{family}/")]
        if not own:
            continue
        part = re.search(f"<!-- {family} -->\n(.*)<!-- /{family} -->", text, re.DOTALL)
        if not part:
            raise ValueError(f"{page} has no <!-- {family} --> part")
        chart = f"charts/{family}.svg"
        charts[page.parent / chart] = Chart(f"{title}, {own[0]['device']}", own).svg()
        body = f"{summary(own)}\n\n![{title} against its floor]({chart})\n\n{table(own)}\n"
        text = text[: part.start(1)] + body + text[part.end(1) :]
    for path, svg in charts.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(svg, encoding="utf-8")
    page.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="for a repeated row, the last counts")
    parser.add_argument(
        "--page", type=Path, default=Path(__file__).resolve().parent / "../../docs/benchmarks.md"
    )
    arguments = parser.parse_args()
    try:
        rows = [row for path in arguments.results for row in json.loads(path.read_text())]
        update(arguments.page, list({row["name"]: row for row in rows}.values()))
    except (OSError, ValueError) as error:
        sys.exit(f"report.py: {error}")


if __name__ == "__main__":
    main()

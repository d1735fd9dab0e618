"""The benchmarks' rows as SVG charts."""

import math
from html import escape
from typing import Any

Row = dict[str, Any]

WIDTH, LEFT, RIGHT, TOP, BOTTOM, LINE = 760, 230, 24, 76, 48, 20
INK, FAINT, OURS = "#1f2328", "#d8dee4", "#0b62d6"
PEER_COLOURS = ["#d55e00", "#8250df", "#6e7781", "#bf3989"]
# Marks around the origin, so that peers differ in shape as well as in colour.
PEER_SHAPES = ["M0-5L5 4H-5Z", "M-4-4H4V4H-4Z", "M0-5L5 0L0 5L-5 0Z", "M0 5L5-4H-5Z"]
OUR_SHAPE = "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0"
TICKS = [0.8, 0.9, 1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32]


def peer_times(row: Row) -> dict[str, float]:
    return {name: figures["us"] for name, figures in row.get("peers", {}).items()}


def peer_names(rows: list[Row]) -> list[str]:
    return sorted({name for row in rows for name in peer_times(row)})


def label(x: float, y: float, text: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}"{style}>{escape(text)}</text>'


def mark(x: float, y: float, shape: str, colour: str) -> str:
    return f'<path transform="translate({x:.1f} {y:.1f})" d="{shape}" fill="{colour}"/>'


def band(left: float, right: float, y: float, colour: str) -> str:
    size = f'width="{right - left:.1f}" height="12"'
    return f'<rect x="{left:.1f}" y="{y - 6:.1f}" {size} fill="{colour}"/>'


def picture(title: str, height: float, parts: list[str]) -> str:
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height:.0f}" '
        f'width="{WIDTH}" font-family="sans-serif" font-size="12" fill="{INK}">',
        f'<rect width="{WIDTH}" height="{height:.0f}" fill="white"/>',
        label(LEFT, 22, title, style=' font-size="15" font-weight="bold"'),
    ]
    return "\n".join([*frame, *parts, "</svg>\n"])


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
            us / row["floor_us"] for row in rows for us in (row["us"], *peer_times(row).values())
        ]
        self.least = min(1, *ratios) / 1.03
        self.most = max(ratios) * 1.05

    def x(self, ratio: float) -> float:
        part = math.log(ratio / self.least) / math.log(self.most / self.least)
        return LEFT + part * (WIDTH - LEFT - RIGHT)

    def legend(self) -> list[str]:
        y = TOP - 22
        parts = []
        for i, (name, style) in enumerate({"decoded": (OUR_SHAPE, OURS), **self.styles}.items()):
            x = LEFT + 130 * i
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
            *(mark(self.x(us / floor), y, *self.styles[n]) for n, us in peer_times(row).items()),
            mark(self.x(row["us"] / floor), y, OUR_SHAPE, OURS),
        ]

    def svg(self) -> str:
        parts = [*self.legend(), *self.axis()]
        for i, row in enumerate(self.rows):
            parts += self.line(row, TOP + LINE * (i + 0.5))
        return picture(self.title, self.bottom + BOTTOM, parts)


def model_chart(rows: list[Row]) -> str:
    """Bars of tokens a second for the `b1` rows, on a scale for each whose end is the floor."""
    span, y = WIDTH - LEFT - RIGHT - 110, TOP - 20.0
    parts = []
    for row in (row for row in rows if row["name"].endswith("/b1")):
        parts.append(label(LEFT - 10, y + LINE / 2, row["name"].split("/")[1], "end"))
        times = {"decoded": row["us"], **peer_times(row), "floor": row["floor_us"]}
        for who, us in times.items():
            end = LEFT + span * row["floor_us"] / us
            colour = {"decoded": OURS, "floor": FAINT}.get(who, PEER_COLOURS[0])
            parts += [band(LEFT, end, y, colour), label(end + 6, y, f"{1e6 / us:.0f} {who}")]
            y += LINE - 4
        y += LINE - 4
    return picture(f"Tokens a second for one user, {rows[0]['device']}", y, parts)

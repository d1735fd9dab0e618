#!/usr/bin/env python3
"""Rewrites the tables and charts of a page of benchmarks from JSON rows.

The rows come from decoded-bench, peers.py or `decodectl bench`. Those of one name are merged, so a
peer's times may come in a file of their own. A family's part of the page lies between
<!-- FAMILY --> and <!-- /FAMILY -->. Families that the JSON lacks stay as they are. A family with a
failed row is refused, so the page never hides one.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from charts import Chart, Row, model_chart, peer_times

FAMILIES = {
    "model": "Whole models",
    "mla": "MLA decode",
    "gqa": "GQA",
    "gemv": "GEMV",
    "experts": "Experts",
    "gdn": "Gated DeltaNet",
    "sample": "Sampling",
}


def microseconds(us: float) -> str:
    return f"{us:.2f}" if us < 10 else f"{us:.1f}" if us < 1000 else f"{us:,.0f}"


def best_peer(row: Row) -> list[str]:
    times = peer_times(row)
    if not times:
        return ["", ""]
    name = min(times, key=times.__getitem__)
    speed = times[name] / row["us"]
    return [f"{name}, {microseconds(times[name])}", f"{speed:.2f}" + (", slower" * (speed < 1))]


def table(rows: list[Row]) -> str:
    head = ["row", "decoded", "floor", "x floor", "best peer", "our speed over its"]
    lines = [head, ["---", *["--:"] * (len(head) - 1)]]
    for row in rows:
        us, floor = row["us"], row.get("floor_us")
        bound = [microseconds(floor), f"{us / floor:.2f}"] if floor else ["", ""]
        lines.append([f"`{row['name']}`", f"**{microseconds(us)}**", *bound, *best_peer(row)])
    columns = len(head) if any(map(peer_times, rows)) else len(head) - 2
    return "\n".join(f"| {' | '.join(cells[:columns])} |" for cells in lines)


def summary(rows: list[Row]) -> str:
    text = f"Times in µs on one {rows[0]['device']}."
    rivalled = [row for row in rows if peer_times(row)]
    ahead = sum(row["us"] < min(peer_times(row).values()) for row in rivalled)
    if rivalled:
        text += f" decoded is the fastest on {ahead} of the {len(rivalled)} rows that have a peer."
    return text


def draw(family: str, rows: list[Row]) -> str:
    if family == "model":
        return model_chart(rows)
    return Chart(f"{FAMILIES[family]}, {rows[0]['device']}", rows).svg()


def require_measured(rows: list[Row]) -> None:
    for row in rows:
        for who, figures in {"decoded": row, **row.get("peers", {})}.items():
            if figures.get("us") is None or row.get("floor_us", 0) is None:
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
        charts[page.parent / chart] = draw(family, own)
        body = f"{summary(own)}\n\n![{title}: a chart]({chart})\n\n{table(own)}\n"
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
        rows: dict[str, Row] = {}
        for path in arguments.results:
            for row in json.loads(path.read_text()):
                rows.setdefault(row["name"], {}).update(row)
        update(arguments.page, list(rows.values()))
    except (OSError, ValueError) as error:
        sys.exit(f"report.py: {error}")


if __name__ == "__main__":
    main()

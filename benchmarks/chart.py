"""Draws docs/performance.svg from the rows of docs/performance.md that have a target ratio."""

import html
import math
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
TIMES = "\N{MULTIPLICATION SIGN}"
ROW = re.compile(
    rf"^\| (.+?) \|.*\| ([\d.]+){TIMES} \| ([\d.]+){TIMES}(, \*\*missed\*\*)? \|$", re.M
)
LEFT, WIDTH, STEP = 330, 400, 22


def x_of(ratio: float) -> float:
    return LEFT + WIDTH * math.log10(ratio) / math.log10(100)


def draw(page: str) -> str:
    rows = [row for row in ROW.findall(page) if float(row[2]) >= 1]
    height = STEP * (len(rows) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 50}" height="{height}"'
        ' font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="16" font-weight="bold">Times better than torchmonarch, on a log scale.'
        " The mark is the target, and orange is a miss.</text>",
    ]
    for number, (label, ratio, target, missed) in enumerate(rows, 1):
        y, end, mark = STEP * number + 10, x_of(float(ratio)), x_of(float(target))
        name, colour = html.escape(label.replace("`", "")), "#e08a2e" if missed else "#3b7dc4"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{end - LEFT:.0f}" height="16" fill="{colour}"/>',
            f'<rect x="{mark:.0f}" y="{y - 2}" width="2" height="20"/>',
            f'<text x="{max(end, mark) + 8:.0f}" y="{y + 12}">{ratio}{TIMES}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw((DOCS / "performance.md").read_text()))

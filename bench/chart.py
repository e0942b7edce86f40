"""Draws the ratios of the GPU's tables: `python3 bench/chart.py < docs/performance.md > docs/images/gpu-speed.svg`."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator

from gpu_cases import TITLES

TABLE = re.compile(rf"^\| ({'|'.join(TITLES.values())}) \(batch\) .*\n((?:\|.*\n)+)", re.MULTILINE)
ROW = re.compile(r"^\| (\S+ \(\d+(?:, \w+)?\)) \| \S+ \| \S+ \| ([\d.]+)", re.MULTILINE)

WIDTH, LEFT, RIGHT, LINE = 720, 170, 60, 22


def shapes(rows: list[tuple[str, str, str]], height: int) -> Iterator[str]:
    unit = (WIDTH - LEFT - RIGHT) / max(float(ratio) for *_, ratio in rows)
    yield f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>'
    yield '<text x="12" y="24" font-size="15" font-weight="bold">Speed as a multiple of torch.compile with CUDA graphs</text>'
    y = 36
    for table, members in itertools.groupby(rows, lambda row: row[0]):
        y += LINE + 6
        yield f'<text x="12" y="{y}" font-weight="bold">{table}</text>'
        for _, net, ratio in members:
            y += LINE
            length = unit * float(ratio)
            yield f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{net}</text>'
            yield f'<rect x="{LEFT}" y="{y - 13}" width="{length:.0f}" height="16" fill="#c2571f"/>'
            yield f'<text x="{LEFT + max(length, unit) + 6:.0f}" y="{y}">{ratio}</text>'
    yield f'<path d="M{LEFT + unit:.0f} 58V{y + 10}" stroke="#222" stroke-dasharray="4 3"/>'
    yield f'<text x="{LEFT + unit:.0f}" y="{y + 26}" text-anchor="middle">PyTorch</text>'


def main() -> None:
    rows = [(title, net, ratio) for title, body in TABLE.findall(sys.stdin.read()) for net, ratio in ROW.findall(body)]
    if not rows:
        sys.exit(__doc__)
    height = 76 + LINE * len(rows) + (LINE + 6) * len({row[0] for row in rows})
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">')
    print(*shapes(rows, height), "</svg>", sep="\n")


if __name__ == "__main__":
    main()

"""The README's charts: a panel of bars for each figure."""

from collections.abc import Mapping

PANEL, LABELS, LONGEST_BAR = 250, 90, 180


def chart(panels: Mapping[str, Mapping[str, float]]) -> str:
    shapes = []
    for column, (title, values) in enumerate(panels.items()):
        left = LABELS + PANEL * column
        shapes.append(f'<text x="{left}" y="22" font-weight="bold">{title}</text>')
        for row, (name, value) in enumerate(values.items()):
            top, width = 34 + 26 * row, LONGEST_BAR * value / max(values.values())
            colour, text = (
                "#1f6fd0" if name == "grug" else "#9aa4b0",
                f"{value:,.0f}" if value >= 100 else f"{value:.2f}",
            )
            shapes.append(f'<rect x="{left}" y="{top}" width="{width:.1f}" height="19" fill="{colour}"/>')
            shapes.append(f'<text x="{left + width + 6:.1f}" y="{top + 14}">{text}</text>')
            if column == 0:
                shapes.append(f'<text x="{left - 8}" y="{top + 14}" text-anchor="end">{name}</text>')
    size = f'width="{LABELS + PANEL * len(panels)}" height="{42 + 26 * max(map(len, panels.values()))}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1c2128">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])

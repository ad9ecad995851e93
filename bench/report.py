"""Results as a Markdown table and a chart."""

from statistics import median

PEERS = ["llama-server", "Ollama", "mlx_lm.server"]
HEADER = f"| workload | mlxrunner | {' | '.join(PEERS)} | against the best peer | share of limit |\n{'|---' * 7}|"


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class Row:
    def __init__(self, title, results):
        """`results` has each (name, flags) entrant's values by round, ours first."""
        self.title, (self.ours, *_) = title, results.values()
        self._sign = -1 if title.endswith(("seconds", "MB")) else 1
        ranked = sorted(results.items(), key=lambda item: self._sign * median(item[1]))
        self.peers = {name: values for (name, _), values in ranked if name in PEERS}  # each with its best flags
        best = max(self.peers.values(), key=lambda values: self._sign * median(values), default=[])
        self.ratios = [(own / theirs) ** self._sign for own, theirs in zip(self.ours, best)]

    def markdown(self, share):
        cells = [_number(median(values)) if values else "" for values in (self.ours, *map(self.peers.get, PEERS))]
        ratio = f"{median(self.ratios):.2f}x" if self.ratios else ""
        spread = f" ({min(self.ratios):.2f} to {max(self.ratios):.2f})" if len(self.ratios) > 1 else ""
        return f"| {self.title} | {' | '.join(cells)} | {ratio}{spread} | {f'{share:.0%}' if share else ''} |"


def chart(rows):
    rows, left, unit = [row for row in rows if row.ratios], 440, 80
    height = 24 * len(rows) + 40
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" font-size="13">'
    ]
    parts.append(f'<rect width="900" height="{height}" fill="white"/>')
    for i, row in enumerate(rows):
        y, ratio = 24 * i + 10, median(row.ratios)
        width = min(ratio, 5) * unit
        parts.append(f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{row.title}</text>')
        parts.append(f'<rect x="{left}" y="{y}" width="{width:.0f}" height="17" fill="#3572b0"/>')
        parts.append(f'<text x="{left + max(width, unit) + 6:.0f}" y="{y + 13}">{ratio:.2f}x</text>')
    parts.append(f'<path d="M{left + unit} 4V{height - 26}" stroke="black" stroke-dasharray="3"/>')
    parts.append(
        f'<text x="{left + unit}" y="{height - 10}" text-anchor="middle">the best peer; longer is better</text>'
    )
    return "\n".join([*parts, "</svg>\n"])

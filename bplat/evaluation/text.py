"""An evaluation as `bplat eval` prints it."""

from rich.cells import cell_len

from bplat.evaluation.accuracy import with_interval
from bplat.evaluation.summary import Evaluation
from bplat.progress import printable


def as_text(result: Evaluation) -> str:
    sections = [_accuracy(result), _classes(result), _mistakes(result), _confidence(result)]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _accuracy(result: Evaluation) -> list[str]:
    return [
        f"split: {result.split}, {result.images} images; 95% intervals are in brackets",
        f"top-1: {with_interval(result.top1, result.top1_interval, 2)}, "
        f"balanced: {with_interval(result.balanced, result.balanced_interval, 2)}, "
        f"the largest class: {result.largest_class:.2%}",
    ]


def _classes(result: Evaluation) -> list[str]:
    rows = [("class", "images", "precision", "recall")]
    for row in result.classes:
        precision = with_interval(row.precision, row.precision_interval)
        recall = with_interval(row.recall, row.recall_interval)
        rows.append((printable(row.label), str(row.images), precision, recall))
    width = max(cell_len(name) for name, *_ in rows)  # on a terminal, a Japanese character is two cells wide
    return [
        f"{name}{' ' * (width - cell_len(name))}  {images:>6}  {precision:>22}  {recall:>22}"
        for name, images, precision, recall in rows
    ]


def _mistakes(result: Evaluation) -> list[str]:
    if not result.mistakes:
        return ["mistakes: 0"]
    pairs = [printable(f"{pair.images:>6}  {pair.label} taken for {pair.predicted}") for pair in result.most_confused]
    return [f"mistakes: {result.mistakes}, most often", *pairs]


def _confidence(result: Evaluation) -> list[str]:
    temperature = f"at temperature {result.temperature:.3g}" if result.temperature else "the model has no temperature"
    lines = [f"calibration error: {result.calibration_error:.3f} ({temperature})"]
    for cut_off in result.cut_offs:
        outcome: str = cut_off.status
        if cut_off.status == "reached":
            outcome = f"min_score {cut_off.min_score:g} keeps {cut_off.kept:.1%} of the images"
        lines.append(f"{cut_off.precision:.0%} precision: {outcome}")
    return lines

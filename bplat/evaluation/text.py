"""An evaluation as `bplat eval` prints it."""

from bplat.evaluation.accuracy import with_interval
from bplat.evaluation.confidence import RULE, TO_PROVE, Positive
from bplat.evaluation.summary import Comparison, Evaluation
from bplat.progress import aligned, printable

CHANGES_SHOWN = 10


def as_text(result: Evaluation) -> str:
    sections = [_accuracy(result), _classes(result), _mistakes(result), _confidence(result)]
    if result.positive:
        sections.append(_alarms(result.positive))
    if result.baseline:
        sections.append(_comparison(result.baseline))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _accuracy(result: Evaluation) -> list[str]:
    groups = f" in {result.groups} independent groups" if result.groups < result.images else ""
    lines = [f"split: {result.split}, {result.images} images{groups}; 95% intervals are in brackets"]
    if result.left_out:
        lines.append(f"left out: {result.left_out} images that were trained on, or are related to such")
    lines.append(
        f"top-1: {with_interval(result.top1, result.top1_interval, 2)}, "
        f"balanced: {with_interval(result.balanced, result.balanced_interval, 2)}, "
        f"the largest class: {result.largest_class:.2%}"
    )
    if whole := result.whole_split:
        lines.append(f"the whole split, {whole.images} images: top-1 {whole.top1:.2%}, balanced {whole.balanced:.2%}")
    return lines


def _classes(result: Evaluation) -> list[str]:
    rows = [("class", "images", "precision", "recall")]
    for row in result.classes:
        precision = with_interval(row.precision, row.precision_interval)
        rows.append((row.label, str(row.images), precision, with_interval(row.recall, row.recall_interval)))
    return aligned(rows)


def _mistakes(result: Evaluation) -> list[str]:
    if not result.mistakes:
        return ["mistakes: 0"]
    pairs = [printable(f"{pair.images:>6}  {pair.label} taken for {pair.predicted}") for pair in result.most_confused]
    return [f"mistakes: {result.mistakes}, most often", *pairs]


def _confidence(result: Evaluation) -> list[str]:
    temperature = f"at temperature {result.temperature:.3g}" if result.temperature else "the model has no temperature"
    rows = [("min_score", "kept", "right")]
    for row in result.min_scores:
        rows.append((f"{row.min_score:g}", f"{row.kept:.1%}", with_interval(row.right, row.right_interval)))
    return [
        f"calibration error: {result.calibration_error:.3f} ({temperature})",
        *aligned(rows),
        RULE,
        *(f"{cut_off.precision:.0%} precision: {cut_off.verdict}" for cut_off in result.cut_offs),
        *([TO_PROVE] if any(cut_off.more_images for cut_off in result.cut_offs) else []),
        "Set it with `bplat classify --min-score`, `/classify?min_score=` or `classify(image, min_score=...)`.",
    ]


def _alarms(positive: Positive) -> list[str]:
    rows = [("threshold", "misses", f"of its {positive.images}", "false alarms", f"of the other {positive.others}")]
    for row in positive.thresholds:
        miss_rate = with_interval(row.miss_rate, row.miss_rate_interval)
        false_alarm_rate = with_interval(row.false_alarm_rate, row.false_alarm_rate_interval)
        rows.append((f"{row.threshold:g}", str(row.misses), miss_rate, str(row.false_alarms), false_alarm_rate))
    return [f"with an alarm whenever the score of {printable(positive.label)} reaches the threshold:", *aligned(rows)]


def _comparison(baseline: Comparison) -> list[str]:
    low, high = (100 * bound for bound in baseline.difference_interval)
    lines = [
        f"baseline: {printable(baseline.model)}, top-1 {baseline.top1:.2%} on the same images",
        f"difference: {100 * baseline.difference:+.2f} points ({low:+.2f} to {high:+.2f}), "
        f"with {baseline.fixed} fixed and {baseline.broken} broken",
    ]
    rows = [("class", "images", "fixed", "broken", "recall, in points")]
    for row in baseline.classes[:CHANGES_SHOWN]:
        change = 100 * (row.fixed - row.broken) / row.images
        rows.append((row.label, str(row.images), str(row.fixed), str(row.broken), f"{change:+.1f}"))
    if baseline.classes:
        lines += aligned(rows)
    if len(baseline.classes) > CHANGES_SHOWN:
        lines.append(f"and {len(baseline.classes) - CHANGES_SHOWN} more classes, which --json lists")
    return [*lines, baseline.verdict]

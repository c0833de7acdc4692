"""Whether a low or a high value of a metric is better, as far as its name says."""

import re

_WORDS = {"min": r"loss|error|perplexity", "max": r"accuracy|\bacc\b|f1|auc|precision|recall|reward"}
_SCORES = {  # for a name that has none of those words, unlike "dice loss"
    "min": r"\b(r?mse|mae|wer|cer|nll|ppl)$",
    "max": r"(auroc|exact match|^(sacre)?bleu( ?score)?|^rouge\w*( fmeasure)?|\b(m?iou|dice|mcc|r2))$",
}


def direction_of(metric: str) -> str | None:
    """Return "min" or "max", whichever is better for this metric; None if its name leaves any doubt."""
    words = metric.rpartition("/")[2].lower().replace("_", " ")
    for patterns in (_WORDS, _SCORES):
        if likely := [mode for mode, pattern in patterns.items() if re.search(pattern, words)]:
            return likely[0] if len(likely) == 1 else None
    return None

"""An evaluation as lines for a terminal or a log."""

from pegasus.evaluation import names
from pegasus.evaluation.cases import clipped
from pegasus.evaluation.evaluator import Evaluation
from pegasus.text.display import one_line


def headline(evaluation: Evaluation) -> str:
    scores = evaluation.scores
    rouge, lead = (
        "/".join(f"{100 * scores[f'{who}{kind}-F']:.2f}" for kind in names.ROUGE_TYPES[:3])
        for who in ("", "lead-")
    )
    return f"{_title(evaluation)}: loss {scores['loss']:.4f}  ROUGE-1/2/L {rouge}  (lead {lead})"


def samples(evaluation: Evaluation) -> str:
    return "\n".join(
        f"  {title:10} {clipped(one_line(text), 160)}"
        for case in evaluation.gallery.samples()
        for title, text in [
            ("Input:", case.inputs),
            ("Reference:", case.targets),
            ("Summary:", case.prediction.text),
        ]
    )


def table(evaluation: Evaluation) -> str:
    scores = evaluation.scores
    lines = [_title(evaluation), f"  {'':10} {'model':>6}  {'95% interval':>13}  {'lead':>6}"]
    for kind in names.ROUGE_TYPES:
        low, high = evaluation.intervals[f"{kind}-F"]
        model, lead = 100 * scores[f"{kind}-F"], 100 * scores[f"lead-{kind}-F"]
        interval = f"{100 * low:.2f}-{100 * high:.2f}"
        lines.append(
            f"  {kind.replace('rouge', 'ROUGE-'):10} {model:6.2f}  {interval:>13}  {lead:6.2f}"
        )
    lines.append(
        f"  BLEU {scores['bleu']:.2f}, loss {scores['loss']:.4f}, perplexity "
        f"{scores['perplexity']:.4g}, token accuracy {scores['token_accuracy']:.1%}"
    )
    lines.append(
        f"  {scores['word-P']:.1f} words a summary ({scores['word-T']:.1f} a reference), "
        f"{scores['coverage-P']:.0%} of them from the input; {scores['empty-P']:.1%} are empty"
    )
    return "\n".join(lines)


def _title(evaluation: Evaluation) -> str:
    dataset = evaluation.dataset
    count, available = len(dataset.source), dataset.available
    extent = f"{count:,}" if count == available else f"{count:,} of {available:,}"
    return f"{dataset.name} at step {evaluation.step}, {extent} examples"

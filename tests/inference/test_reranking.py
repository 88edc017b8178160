import hypothesis
import pytest
from hypothesis import strategies as st
from rouge_score import rouge_scorer

import pegasus
from pegasus.errors import UserError
from pegasus.inference import faithfulness, reranking
from pegasus.params import registry
from tests import support

TEXTS = [text for text, _ in support.dev_pairs()[:8]]


@hypothesis.given(st.lists(st.lists(st.sampled_from("abc"), max_size=6).map(" ".join), max_size=5))
def test_agreement_is_rouge_against_the_others(texts):
    scorer = rouge_scorer.RougeScorer(["rouge1", "rouge2"])
    expected = [
        sum(
            s.fmeasure
            for other in texts[:at] + texts[at + 1 :]
            for s in scorer.score(other, text).values()
        )
        for at, text in enumerate(texts)
    ]
    assert reranking.agreement(texts) == pytest.approx(expected)


@pytest.mark.parametrize("changes", ["beam_size=1", "beam_size=2,rerank_candidates=3"])
def test_it_needs_candidates(changes):
    with pytest.raises(UserError, match=r"rerank needs several candidates\. Set beam_size="):
        registry.get_params("demo")(f"rerank=mbr,{changes}").validate()


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "search"),
    [("mbr", {"beam_size": 1, "temperature": 1.0}), ("faithfulness", {"beam_size": 4})],
)
def test_the_summary_is_the_best_candidate(tmp_path, kind, search):
    model, judge = support.reference_run(tmp_path / "run"), support.write_chat_model(tmp_path / "j")
    summarizer = pegasus.load(model, param_overrides={"faithfulness_model": judge} | search)
    each = [[c.summary for c in own] for own in summarizer.candidates(TEXTS, 4)]
    merits = list(map(reranking.agreement, each))
    if kind == "faithfulness":
        checker = faithfulness.FaithfulnessChecker(judge, support.cpu())
        merits = [
            list(map(faithfulness.score, checker.check((text, summary) for summary in own)))
            for text, own in zip(TEXTS, each, strict=True)
        ]
    best = [own[scores.index(max(scores))] for own, scores in zip(each, merits, strict=True)]
    assert summarizer.summarize([*TEXTS, " "], rerank=kind) == [*best, ""]
    assert best != [own[0] for own in each]
    assert [own[0].summary for own in summarizer.candidates(TEXTS, 2, rerank=kind)] == best

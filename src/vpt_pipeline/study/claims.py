"""Verdicts on the paper's claims, computed from the exhibits' scores."""

from collections.abc import Mapping
from statistics import mean
from typing import NamedTuple

from vpt_pipeline.errors import format_list
from vpt_pipeline.study.design import Claim, StudyDesign
from vpt_pipeline.study.scores import NOT_RUN, ArmScore

SUPPORTED = "supported"
MIXED = "mixed"
INCONCLUSIVE = "inconclusive"
NOT_SUPPORTED = "not supported"
_MIN_CONCLUSIVE_MARGIN = 1.0  # in percentage points; a smaller one is within the sampling error of 1,000 test rows


class ClaimResult(NamedTuple):
    """The field names are the columns of claims.csv."""

    exhibit: str
    claim: str
    verdict: str
    evidence: str


class _ScorePair(NamedTuple):
    """The claim's arm and its most accurate competitor, on one dataset."""

    dataset: str
    accuracy: float
    competitor: str
    competitor_accuracy: float

    @property
    def margin(self) -> float:
        return self.accuracy - self.competitor_accuracy


def evaluate_claims(design: StudyDesign, scores: Mapping[str, list[ArmScore]]) -> list[ClaimResult]:
    """Return the verdict on each claim of `design`. `scores` is keyed by exhibit name."""
    return [
        ClaimResult(name, claim.says, *_evaluate_claim(design, name, claim, scores))
        for name, exhibit in design.exhibits.items()
        for claim in exhibit.claims
    ]


def _evaluate_claim(
    design: StudyDesign, exhibit_name: str, claim: Claim, scores: Mapping[str, list[ArmScore]]
) -> tuple[str, str]:
    """Return the verdict and the evidence, from the datasets on which the arm and a competitor have results."""
    competitor_exhibit = claim.over_exhibit or exhibit_name
    competitor_scores = scores.get(competitor_exhibit, [])
    arm_scores = [score for score in scores[exhibit_name] if score.arm == claim.arm]
    competitor_arms = claim.over or {score.arm for score in competitor_scores} - {claim.arm}
    competitor_scores = [score for score in competitor_scores if score.arm in competitor_arms]
    known_arms = {score.arm for score in arm_scores + competitor_scores}
    if unknown_arms := [arm for arm in (claim.arm, *claim.over) if arm not in known_arms]:
        return NOT_RUN, f"The design has no arm {format_list(map(repr, unknown_arms))}"

    pairs = []
    for score in arm_scores:
        accuracies = {
            competitor.arm: competitor.accuracy
            for competitor in competitor_scores
            if competitor.dataset == score.dataset and competitor.accuracy is not None
        }
        if accuracies and score.accuracy is not None:
            best_arm = max(accuracies, key=accuracies.__getitem__)
            sweep = design.exhibits[competitor_exhibit].sweep
            label = f"{design.get_setting_label(sweep.setting)} = {best_arm}" if sweep else best_arm
            pairs.append(_ScorePair(score.dataset, score.accuracy, label, accuracies[best_arm]))
    if not pairs:
        # A remark explains the verdict only if it applies to a whole side.
        sides = (side for side in (arm_scores, competitor_scores) if side and all(score.remark for score in side))
        remark = next((side[0].remark for side in sides), "")
        return NOT_RUN, remark[:1].upper() + remark[1:]
    verdict = _select_verdict(claim, [pair.margin for pair in pairs])
    return verdict, _describe_evidence(claim, pairs, has_several_competitors=len(competitor_arms) > 1)


def _select_verdict(claim: Claim, margins: list[float]) -> str:
    mean_margin = mean(margins)
    if claim.tolerance:
        within_count = sum(margin >= -claim.tolerance for margin in margins)
        if within_count == len(margins):
            return SUPPORTED
        return MIXED if 2 * within_count > len(margins) else NOT_SUPPORTED
    if claim.gain:
        if mean_margin >= claim.gain:
            return SUPPORTED
        if mean_margin >= _MIN_CONCLUSIVE_MARGIN:
            return MIXED
        return INCONCLUSIVE if claim.gain - mean_margin < _MIN_CONCLUSIVE_MARGIN else NOT_SUPPORTED
    if all(abs(margin) < _MIN_CONCLUSIVE_MARGIN for margin in margins):
        return INCONCLUSIVE
    if min(margins) > 0:
        return SUPPORTED
    return MIXED if mean_margin > 0 else NOT_SUPPORTED


def _describe_evidence(claim: Claim, pairs: list[_ScorePair], has_several_competitors: bool) -> str:
    """Return the mean accuracies of both sides, and the datasets on which the claim holds."""
    accuracy = mean(pair.accuracy for pair in pairs)
    competitor_accuracy = mean(pair.competitor_accuracy for pair in pairs)
    competitor = ""
    if has_several_competitors:
        competitor = f" for {pairs[0].competitor}" if len(pairs) == 1 else " for each dataset's best alternative"
    comparison = (
        f"{accuracy:.1f} against {competitor_accuracy:.1f}{competitor} ({accuracy - competitor_accuracy:+z.1f})"
    )
    if len(pairs) == 1:
        return f"On {pairs[0].dataset}, {comparison}"
    if claim.tolerance:
        worst = min(pairs, key=lambda pair: pair.margin)
        within_count = sum(pair.margin >= -claim.tolerance for pair in pairs)
        return (
            f"Within {claim.tolerance:g} points or higher on {within_count} of {len(pairs)} datasets; "
            f"its worst difference is {worst.margin:+z.1f}, on {worst.dataset}"
        )
    win_count = sum(pair.margin > 0 for pair in pairs)
    return f"Higher on {win_count} of {len(pairs)} datasets; mean {comparison}"

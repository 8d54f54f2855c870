"""The evaluation of a training run: after each epoch, and at its end."""

from collections.abc import Sequence

from common.evaluation.blind import predict_blind_answers
from common.evaluation.evaluator import Evaluator
from common.jobs import outputs
from common.jobs.run import Run
from common.runtime.metric_logger import LogLine
from data import Split
from eval import Score

VALIDATION_SPLITS = ("heldout", "val")


def score_validation_splits(evaluator: Evaluator) -> dict[str, float]:
    """Return the accuracy on each of VALIDATION_SPLITS that has questions to score."""
    accuracies = {}
    for name in VALIDATION_SPLITS:
        split = evaluator.splits.get(name)
        if split and split.annotations:
            score = evaluator.score(name, evaluator.predict(split))
            if score and score["questions"]:
                accuracies[name] = score["all"]
    return accuracies


def compare_with_blind_prior(evaluator: Evaluator, train: Split, score: Score | None) -> list[str]:
    """Return a remark if the held-out `score` is below that of each type's most common answer."""
    if not (score and score["questions"]):
        return []
    heldout_types = evaluator.splits["heldout"].question_types
    blind_answers = predict_blind_answers(train, train.question_types, heldout_types)
    blind_score = evaluator.score("heldout", blind_answers)
    if not blind_score or score["all"] >= blind_score["all"]:
        return []
    subsets = [name for name, count in score["counts"].items() if count]
    better_subsets = [name for name in subsets if score[name] > blind_score[name]]
    if better_subsets:
        cause = f"it is ahead only on {' and '.join(better_subsets)} questions"
    else:
        cause = "it has flipped the prior, or needs more --epochs"
    return [
        f"the model's held-out score is under the blind prior's {blind_score['all']:.1f}: {cause}"
    ]


def finish_training(
    run: Run,
    evaluator: Evaluator,
    train: Split,
    log_lines: Sequence[LogLine],
    remarks: list[str],
) -> None:
    """Score and save the last epoch's model. This is the first use of the test split."""
    evaluator.record_priors(train)
    scores = {
        name: evaluator.evaluate(name) for name in VALIDATION_SPLITS if name in evaluator.splits
    }
    answers, scores["test"] = evaluator.predict_and_evaluate("test")
    remarks = remarks + compare_with_blind_prior(evaluator, train, scores["heldout"])
    outputs.write_results(run, evaluator, "test", [[answer] for answer in answers])
    outputs.finish_run(
        run, evaluator, evaluator.checkpoint, log_lines, scores | {"remarks": remarks}
    )

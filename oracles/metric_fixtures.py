"""Write scikit-learn's reference values for the tests of fulmen's metrics.

Requires scikit-learn: `python oracles/metric_fixtures.py`.
"""

import json
from pathlib import Path

import numpy as np
from scipy.special import softmax
from sklearn import metrics

FIXTURE = Path(__file__).resolve().parent.parent / "crates/fulmen/tests/fixtures/metrics.json"
SAMPLE_COUNT, CLASS_COUNT = 41, 6


def main() -> None:
    rng = np.random.default_rng(1)
    # Class 3 is never predicted, class 4 is never the target, and class 5 is neither.
    labels = rng.choice(4, SAMPLE_COUNT, p=[0.5, 0.2, 0.2, 0.1])
    logits = (
        rng.normal(size=(SAMPLE_COUNT, CLASS_COUNT))
        + np.eye(CLASS_COUNT)[labels]
        - [0, 0, 0, 9, 0, 9]
    )
    logits = logits.round(3)
    predicted, probabilities = logits.argmax(1), softmax(logits, axis=1)
    assert set(labels) == {0, 1, 2, 3} and set(predicted) == {0, 1, 2, 4}
    binary_labels = labels == 0
    tied_scores = logits[:, 0].round() + 0.5
    # The offset causes catastrophic cancellation in a sum-of-squares variance of column 1.
    values = (rng.normal(size=(SAMPLE_COUNT, 2)) * [5, 1] + [0, 1e8]).round(2)
    estimates = (values + rng.normal(size=values.shape) * [2, 0.5]).round(2)

    classes = list(range(CLASS_COUNT))
    one_vs_rest_aurocs = [metrics.roc_auc_score(labels == c, probabilities[:, c]) for c in range(4)]
    expected = {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "top_2": metrics.top_k_accuracy_score(labels, logits, k=2, labels=classes),
        "auroc": np.mean(one_vs_rest_aurocs),
        "binary_auroc": metrics.roc_auc_score(binary_labels, tied_scores),
        "perplexity": np.exp(metrics.log_loss(labels, probabilities, labels=classes)),
        "mae": metrics.mean_absolute_error(values, estimates),
        "mse": metrics.mean_squared_error(values, estimates),
        "rmse": metrics.root_mean_squared_error(values, estimates),
        "r2": metrics.r2_score(values, estimates),
        "r2_of_one": metrics.r2_score(values[:, 0], estimates[:, 0]),
    }
    for name in ("precision", "recall", "f1"):
        score = getattr(metrics, f"{name}_score")
        for average in ("macro", "weighted", "micro"):
            expected[f"{name}_{average}"] = score(
                labels, predicted, average=average, zero_division=0
            )
        expected[f"{name}_class"] = score(labels, predicted, average=None, zero_division=0)[2]
        expected[f"{name}_binary"] = score(binary_labels, tied_scores > 0)
    fixture = {
        "logits": logits.tolist(),
        "labels": labels.tolist(),
        "tied": tied_scores.tolist(),
        "values": values.tolist(),
        "estimates": estimates.tolist(),
        "confusion": metrics.confusion_matrix(labels, predicted, labels=classes).tolist(),
        "expected": expected,
    }
    FIXTURE.parent.mkdir(exist_ok=True)
    FIXTURE.write_text(json.dumps(fixture, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()

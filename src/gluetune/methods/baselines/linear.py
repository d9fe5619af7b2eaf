"""Solving for a linear layer: logistic regression on embeddings, an SVM on terms, ridge for numbers."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC

from gluetune.tasks.task import Kind

Floats = NDArray[np.floating[Any]]

# The score of an answer that no training row has, or minus that of one that they all have.
_NEVER = -10.0


class Layer(NamedTuple):
    weight: Floats  # [answers, inputs]
    bias: Floats  # [answers]

    def __call__(self, features: Any) -> Floats:
        return np.asarray(features @ self.weight.T + self.bias, dtype=np.float32)


def strengths(features: Any) -> tuple[float, ...]:
    """The values of C worth trying, from the most regularised. The second is a sound guess."""
    return (0.25, 1.0) if sparse.issparse(features) else (1.0, 4.0, 16.0, 64.0, 256.0)


def solve(kind: Kind, features: Any, gold: NDArray[Any], strength: float) -> Layer:
    """`gold` marks each row's classes, or holds its number."""
    centre, scale = np.zeros(features.shape[1], dtype=np.float32), 1.0
    if not sparse.issparse(features):  # Rows of about unit length, so that one grid suits every encoder.
        centre = features.mean(0)
        scale = float(np.sqrt(features.var(0).sum())) or 1.0
        features = (features - centre) / scale
    if kind == "number":
        ridge = Ridge(alpha=1 / strength).fit(features, gold)
        weight, bias = ridge.coef_[None], np.atleast_1d(ridge.intercept_)
    elif kind == "class":
        weight, bias = _classify(features, gold.argmax(1), gold.shape[1], strength)
    else:
        each = [_classify(features, column.astype(int), 2, strength) for column in gold.T]
        weight, bias = (np.stack([own[1] - own[0] for own in values]) for values in zip(*each, strict=True))
    return Layer((weight / scale).astype(np.float32), (bias - weight @ centre / scale).astype(np.float32))


def _classify(features: Any, labels: NDArray[Any], classes: int, strength: float) -> Layer:
    weight, bias = np.zeros((classes, features.shape[1]), dtype=np.float32), np.full(classes, _NEVER)
    seen = np.unique(labels)
    if len(seen) == 1:
        bias[seen] = 0
        return Layer(weight, bias)
    if sparse.issparse(features):
        classifier = LinearSVC(C=strength, tol=1e-2, dual=True, random_state=0)
    else:
        classifier = LogisticRegression(C=strength, max_iter=200)
    with warnings.catch_warnings():
        # Held-out rows judge the fit, so neither an early stop nor many small classes is news.
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        classifier.fit(features, labels)
    shares = np.array([-0.5, 0.5]) if len(seen) == 2 else np.ones(len(seen))
    weight[seen], bias[seen] = shares[:, None] * classifier.coef_, shares * classifier.intercept_
    return Layer(weight, bias)

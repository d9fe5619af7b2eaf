"""Fit a linear layer with scikit-learn: logistic regression, an SVM on sparse terms, or ridge regression."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC

from gluetune.core.estimator import Layer
from gluetune.tasks.task import Kind

# This is the logit of a class that no training row has.
_UNSEEN_LOGIT = -10.0


def c_values(features: Any) -> tuple[float, ...]:
    """Return the values of C to try, from the most regularised. The second is the default."""
    return (0.25, 1.0) if sparse.issparse(features) else (1.0, 4.0, 16.0, 64.0, 256.0)


def solve(kind: Kind, features: Any, gold: NDArray[Any], c: float) -> Layer:
    """Fit and return a linear layer.

    Args:
        kind: The task's kind of label.
        features: `[E, inputs]`, dense or sparse.
        gold: `[E, classes]`, a mask of each row's classes, or `[E]` numbers.
        c: The inverse of the regularisation strength.
    """
    centre, scale = np.zeros(features.shape[1], dtype=np.float32), 1.0
    if not sparse.issparse(features):  # Rows are scaled to about unit length, so one grid of C suits all.
        centre = features.mean(0)
        scale = float(np.sqrt(features.var(0).sum())) or 1.0
        features = (features - centre) / scale
    if kind == "number":
        ridge = Ridge(alpha=1 / c).fit(features, gold)
        weight, bias = ridge.coef_[None], np.atleast_1d(ridge.intercept_)
    elif kind == "class":
        weight, bias = _classify(features, gold.argmax(1), gold.shape[1], c)
    else:
        binary = [_classify(features, column.astype(int), 2, c) for column in gold.T]
        weight, bias = (np.stack([yes - no for no, yes in values]) for values in zip(*binary, strict=True))
    return Layer((weight / scale).astype(np.float32), (bias - weight @ centre / scale).astype(np.float32))


def _classify(features: Any, labels: NDArray[Any], classes: int, c: float) -> Layer:
    """Fit a classifier to integer `labels`, with one row of weights for each class, seen or not."""
    weight, bias = np.zeros((classes, features.shape[1]), dtype=np.float32), np.full(classes, _UNSEEN_LOGIT)
    seen = np.unique(labels)
    if len(seen) == 1:
        bias[seen] = 0
        return Layer(weight, bias)
    if sparse.issparse(features):
        classifier = LinearSVC(C=c, tol=1e-2, dual=True, random_state=0)
    else:
        classifier = LogisticRegression(C=c, max_iter=200)
    with warnings.catch_warnings():
        # Held-out rows measure the fit, so warnings of an early stop or of many classes would add nothing.
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        classifier.fit(features, labels)
    factors = np.array([-0.5, 0.5]) if len(seen) == 2 else np.ones(len(seen))
    weight[seen], bias[seen] = factors[:, None] * classifier.coef_, factors * classifier.intercept_
    return Layer(weight, bias)

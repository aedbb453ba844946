"""Sadorsky's classifiers on 13 indicators: the probability that the price rises over `horizon` bars."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from paperdesk.config import models
from paperdesk.market.bars import Bars, Floats, Mask, round_output
from paperdesk.market.calendar import Span
from paperdesk.signals.indicators import (
    INDICATOR_WARM_UP_BARS,
    compute_indicators,
    compute_scale_free_indicators,
)
from paperdesk.signals.model import MIN_SAMPLES, InsufficientHistoryError, ModelRuntime, SignalModel, Weights


@dataclass(frozen=True)
class Forest(SignalModel):
    params: models.ForestSettings

    def fit(self, histories: list[Bars], seed: int, runtime: ModelRuntime) -> Weights:
        (bars,) = histories
        features, labels = self.build_samples(bars)
        if len(labels) < MIN_SAMPLES:
            raise InsufficientHistoryError(len(labels))
        recent = slice(-self.params.train_bars, None)
        return export_classifier(self.create_classifier(seed).fit(features[recent], labels[recent]))

    def predict_each(
        self, fits: list[Weights], histories: list[Bars], span: Span, runtime: ModelRuntime
    ) -> list[Bars]:
        from paperdesk.signals.forest_inference import predict_up_probability
        from paperdesk.signals.tensors import select_device

        device = select_device(runtime.device)
        outputs = []
        for weights, bars in zip(fits, histories, strict=True):
            rows = bars.get_row_slice(span)
            probability = predict_up_probability(weights, self.compute_features(bars)[rows], device)
            outputs.append(Bars(bars.days[rows], {"up_probability": round_output(probability)}))
        return outputs

    def compute_features(self, bars: Bars) -> Floats:
        if self.params.indicators == "scale-free":
            return compute_scale_free_indicators(bars)
        raw_features: Floats = np.nan_to_num(np.column_stack([*compute_indicators(bars).values()]))
        return raw_features

    def build_samples(self, bars: Bars) -> tuple[Floats, Mask]:
        """Return the features of each warmed-up bar whose horizon has ended, and whether price rose."""
        horizon, index = self.params.horizon, bars["index"]
        labels = index[INDICATOR_WARM_UP_BARS + horizon :] > index[INDICATOR_WARM_UP_BARS:-horizon]
        return self.compute_features(bars)[INDICATOR_WARM_UP_BARS:-horizon], labels

    def create_classifier(self, seed: int) -> Any:
        from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        params = self.params
        tree_options = {
            "n_estimators": params.trees,
            "min_samples_leaf": params.min_leaf,
            "random_state": seed,
        }
        if params.method == "logit":
            return make_pipeline(StandardScaler(), LogisticRegression(alpha=0, max_iter=1000))
        if params.method == "boosting":
            # As in R's gbm, `depth` is the number of splits per tree.
            size_limits = {"max_depth": None, "max_leaf_nodes": params.depth + 1}
            return GradientBoostingClassifier(learning_rate=0.2, subsample=0.5, **size_limits, **tree_options)
        max_features = "sqrt" if params.method == "forest" else None
        return RandomForestClassifier(max_depth=params.depth, max_features=max_features, **tree_options)


def export_classifier(classifier: Any) -> Weights:
    """Convert a fitted binary scikit-learn classifier to arrays.

    If the result has a `bias`, the outputs are log odds to sum; otherwise they are probabilities to average.
    """
    if hasattr(classifier, "steps"):
        scaler, logit = classifier
        slopes = logit.coef_[0] / scaler.scale_
        return {"slopes": slopes, "bias": logit.intercept_ - slopes @ scaler.mean_}
    trees = [estimator.tree_ for estimator in np.ravel(classifier.estimators_)]
    if hasattr(classifier, "init_"):
        down_prior, up_prior = classifier.init_.class_prior_
        increments = [tree.value[:, 0, 0] * classifier.learning_rate for tree in trees]
        return _flatten_trees(trees, increments) | {"bias": np.log([up_prior / down_prior])}
    return _flatten_trees(trees, [tree.value[:, 0] @ classifier.classes_ for tree in trees])


def _flatten_trees(trees: list[Any], leaf_values: list[Floats]) -> Weights:
    roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
    children = []
    for root, tree in zip(roots, trees, strict=True):
        pairs = np.column_stack([tree.children_left, tree.children_right])
        # A leaf is its own child, so every tree can be traversed for the same number of steps.
        children.append(root + np.where(pairs < 0, np.arange(tree.node_count)[:, None], pairs))
    return {
        "roots": roots.astype(np.int32),
        "depth": np.array([max(tree.max_depth for tree in trees)], dtype=np.int32),
        "children": np.concatenate(children).astype(np.int32),
        "feature": np.concatenate([tree.feature.clip(min=0) for tree in trees]).astype(np.int32),
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        # Sums of float32 values are exact in float64, so the summation order does not affect the result.
        "up": np.concatenate(leaf_values).astype(np.float32),
    }

"""Construction of a job's model. The imports are lazy because each model loads large libraries."""

import json
from functools import lru_cache

from paperdesk.config import models
from paperdesk.portfolio.agents.spec import BookSpec, SlotSpec
from paperdesk.signals.model import Model
from paperdesk.signals.volatility import VOLATILITY_WINDOW
lazy from paperdesk.portfolio.agents.models import BookAgent, SlotAgent
lazy from paperdesk.signals.bilstm import BiLSTM
lazy from paperdesk.signals.forest import Forest

# The slowest of the indicators' exponential averages gives a bar this old a weight below 1e-17.
_INDICATOR_LOOKBACK_BARS = 600
# The "paper" group has a 200-bar exponential average, whose weights take decades to decay that far.
_FINITE_LOOKBACK_GROUPS = {"indicators", "volatility", "forecast", "forest"}


def create_model(name: str, params: str) -> Model:
    """Return the signal model or agent called `name`. `params` is its settings or specification as JSON."""
    if name == "bilstm":
        return BiLSTM(models.BiLSTMSettings.model_validate_json(params))
    if name == "forest":
        return Forest(models.ForestSettings.model_validate_json(params))
    if json.loads(params)["kind"] == "book":
        return BookAgent(BookSpec.model_validate_json(params))
    return SlotAgent(SlotSpec.model_validate_json(params))


@lru_cache(maxsize=64)
def get_lookback_bars(name: str, params: str) -> int | None:
    """Return the number of earlier bars that can affect a day's output, or None if it is unbounded."""
    settings = json.loads(params)
    if name == "bilstm":
        return max(int(settings["window"]), VOLATILITY_WINDOW)
    if name == "forest":
        # The raw OBV and WAD indicators are cumulative sums from the first bar.
        return _INDICATOR_LOOKBACK_BARS if settings["indicators"] == "scale-free" else None
    return _INDICATOR_LOOKBACK_BARS if set(settings["features"]) <= _FINITE_LOOKBACK_GROUPS else None

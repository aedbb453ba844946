"""The settings of the signal models."""

from typing import Annotated, Literal

from pydantic import Field

from paperdesk.config.base import BarCount, Multiple, StrictModel, create_upper_bound


class BiLSTMSettings(StrictModel):
    horizon: BarCount = Field(5, ge=1)
    window: int = Field(256, ge=32, le=4096)
    modes: int = Field(11, ge=1, le=32)
    lookback: int = Field(14, ge=1, le=32)
    hidden: int = Field(11, ge=1, le=1024)
    learning_rate: Multiple = Field(0.01, gt=0)
    epochs: Annotated[int, create_upper_bound(100_000)] = Field(20, ge=1)
    train_bars: BarCount = Field(2520, ge=250)


class ForestSettings(StrictModel):
    method: Literal["forest", "bagging", "boosting", "logit"] = "forest"
    indicators: Literal["scale-free", "raw"] = "scale-free"
    horizon: BarCount = Field(20, ge=1)
    trees: int = Field(100, ge=1, le=5000)
    depth: int = Field(5, ge=1, le=64)
    min_leaf: BarCount = Field(40, ge=1)
    train_bars: BarCount = Field(2520, ge=250)


class SignalSettings(StrictModel):
    bilstm: BiLSTMSettings = Field(default_factory=BiLSTMSettings)
    forest: ForestSettings = Field(default_factory=ForestSettings)

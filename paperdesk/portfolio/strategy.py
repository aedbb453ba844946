"""The base class of built-in and user strategies."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic import ConfigDict

from paperdesk.config.base import StrictModel
from paperdesk.market.calendar import RebalancePeriod
from paperdesk.market.targets import Keep, Target
from paperdesk.portfolio.agents.spec import AgentSpec
from paperdesk.portfolio.view import TradingParameters, View


class Strategy(StrictModel):
    """Subclass it, annotate parameters as class attributes, and write `decide`.

    Instances are frozen. Keep values for later decisions in `view.state`, which the ledger stores.
    """

    # Parameters are stored as JSON, so strict validation would reject dates and tuples.
    model_config = ConfigDict(strict=False)

    signals: ClassVar[Sequence[str]] = ()
    """The signals that `view.signals` should hold. No others are computed."""
    rebalance_every: ClassVar[int] = 1
    """Applies if neither the book nor `rebalance` sets a schedule."""
    # It has no default, so that a subclass can still use the name for a method or a numeric parameter.
    rebalance: ClassVar[RebalancePeriod | None]
    """The period on whose last session the strategy decides, if the book sets no schedule."""
    reads_account: ClassVar[bool] = False
    """Whether a built-in strategy needs `view.account`. A user's strategy always has it."""

    @abstractmethod
    def decide(self, view: View) -> Mapping[str, float | Target | Keep] | None:
        """Return target weights as fractions of equity, negative for short, or None to hold.

        An instrument that is left out gets a weight of 0. A `Target` adds price conditions to a weight, and
        `KEEP` holds one instrument.
        """

    def validate_parameters(self, parameters: TradingParameters, /) -> None:
        """Raise `ValueError` if the strategy's `params` are invalid for the book's trading `parameters`."""

    def get_agent_specs(self, parameters: TradingParameters, /) -> Mapping[str, AgentSpec]:
        """Return the agents that workers should fit, by their names in `view.get_policy_output`."""
        return {}

    def get_candidate_books(self) -> Sequence[str]:
        """Return the books that must decide first, for `view.get_candidate_weights`."""
        return ()

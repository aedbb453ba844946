"""The signal stage: it runs each instrument's models and adds their signals to the market data as columns."""

from dataclasses import dataclass

from msgspec.structs import replace

from paperdesk.config.models import SignalSettings
from paperdesk.engine.models import ModelRequest, ModelRunner
from paperdesk.ledger.database import Ledger, rows_to_bars
from paperdesk.ledger.inputs import store_fits
from paperdesk.ledger.results import read_signal
from paperdesk.logs import DetailCallback
from paperdesk.market.bars import Bars
from paperdesk.market.calendar import Day, Span, format_day
from paperdesk.market.data import MarketData
from paperdesk.market.results import SignalResults
from paperdesk.signals.registry import MODEL_BY_SIGNAL, MODEL_OUTPUTS, add_signal_columns
from paperdesk.signals.walk_forward import get_first_signal_day, get_next_refit_day

_ModelOutputs = dict[str, dict[str, Bars]]
"""Model outputs by instrument and then by model."""


@dataclass(frozen=True)
class SignalStage:
    models_by_instrument: dict[str, list[str]]
    """Omits the instruments that have no model."""
    settings: SignalSettings
    seed: int
    change_days: dict[str, Day]
    """The day on which each model's settings last changed."""
    model_runner: ModelRunner

    def compute_signals(
        self, earlier_market: MarketData, market: MarketData, span: Span, report: DetailCallback
    ) -> SignalResults:
        """Return the signals of `span`.

        `earlier_market` ends before `span` and has signal columns. `market` includes `span` and has none.
        """
        requests = self._create_requests(self.models_by_instrument, market, span)
        new_outputs, run = self.model_runner.run_models(requests, span, self.seed, report)
        outputs = {
            name: {
                model: earlier_market.bars[name].select_columns([MODEL_OUTPUTS[model].signal])
                for model in models
            }
            for name, models in self.models_by_instrument.items()
        }
        _append_outputs(outputs, requests, new_outputs)
        signals = {name: self._derive_signals(market.bars[name], outputs[name], span) for name in outputs}
        return SignalResults(signals, run)

    def restore_signals(
        self, market: MarketData, ledger: Ledger, change_day: Day | None, report: DetailCallback
    ) -> tuple[MarketData, dict[str, Bars]]:
        """Return `market` with the ledger's signals, and the warm-up signals for the caller to commit.

        Warm-up signals are the earlier values of the signals that a configuration change on `change_day` is
        the first to require.
        """
        stored = {model: read_signal(ledger, output.signal) for model, output in MODEL_OUTPUTS.items()}
        outputs = {
            name: {
                model: stored[model].get(name, rows_to_bars([], [MODEL_OUTPUTS[model].signal]))
                for model in models
            }
            for name, models in self.models_by_instrument.items()
        }
        warm_up_signals = {}
        if change_day is not None:
            warm_up_signals = self._compute_warm_up_signals(market, outputs, change_day, ledger, report)
        histories = {
            name: add_signal_columns(market.bars[name], outputs[name], self.settings) for name in outputs
        }
        return replace(market, bars=market.bars | histories), warm_up_signals

    def _compute_warm_up_signals(
        self,
        market: MarketData,
        outputs: _ModelOutputs,
        change_day: Day,
        ledger: Ledger,
        report: DetailCallback,
    ) -> dict[str, Bars]:
        """Fill the empty entries of `outputs` in place, each year from a fit on the years before it."""
        new_models = {name: [model for model, bars in outputs[name].items() if not bars] for name in outputs}
        first_day = get_first_signal_day(change_day)
        warm_up_span = Span(first_day, change_day - 1)
        while first_day < change_day:
            year = Span(first_day, min(get_next_refit_day(first_day), change_day) - 1)
            requests = self._create_requests(new_models, market, year)
            new_outputs, run = self.model_runner.run_models(requests, year, self.seed, report)
            # The next year uses these weights if its fit fails. No processed day's hash covers them, so they
            # can be stored before the span's commit.
            with ledger.begin_transaction():
                store_fits(ledger, [fit._replace(first_used=format_day(change_day)) for fit in run.fits])
            _append_outputs(outputs, requests, new_outputs)
            first_day = year.last + 1
        return {
            name: self._derive_signals(
                market.bars[name], {model: outputs[name][model] for model in models}, warm_up_span
            )
            for name, models in new_models.items()
            if models and market.bars[name].select_span(warm_up_span)
        }

    def _create_requests(
        self, models_by_instrument: dict[str, list[str]], market: MarketData, span: Span
    ) -> list[ModelRequest]:
        params = {model: getattr(self.settings, model).model_dump_json() for model in MODEL_OUTPUTS}
        return [
            ModelRequest(model, name, params[model], {name: market.bars[name]}, self.change_days[model])
            for name, models in models_by_instrument.items()
            if market.bars[name].select_span(span)
            for model in models
        ]

    def _derive_signals(self, bars: Bars, outputs_by_model: dict[str, Bars], span: Span) -> Bars:
        names = [signal for signal, model in MODEL_BY_SIGNAL.items() if model in outputs_by_model]
        return (
            add_signal_columns(bars, outputs_by_model, self.settings).select_span(span).select_columns(names)
        )


def _append_outputs(
    outputs: _ModelOutputs, requests: list[ModelRequest], new_outputs: list[list[Bars] | None]
) -> None:
    for request, new_output in zip(requests, new_outputs, strict=True):
        if new_output:
            outputs_by_model = outputs[request.subject]
            outputs_by_model[request.model] = outputs_by_model[request.model].concat_rows(new_output[0])


def join_signals(earlier_market: MarketData, market: MarketData, results: SignalResults) -> MarketData:
    """Return `market` with signal columns: the rows of `earlier_market` followed by those of `results`."""
    histories = dict(market.bars)
    for name, signals in results.signals.items():
        histories[name] = histories[name].assign_columns(
            earlier_market.bars[name].concat_rows(signals).columns
        )
    return replace(market, bars=histories)

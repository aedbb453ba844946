-- The current ledger format. `tables.py` says how to add a table, and `migrations.py` how to change one.
-- Dates are YYYY-MM-DD, times are UTC, and money is in the book's currency, to its minor unit.
-- `contract` is empty for equities and crypto, and in `orders`, whose quantities are units of the instrument.

-- `kind` is live or replay. Inputs are stored through the date `sealed`, and processed through `settled`.
CREATE TABLE desk (kind TEXT NOT NULL, sealed TEXT, settled TEXT);

-- Inputs: all external data. A row never changes once the inputs of its day are stored.

-- Each applies from `effective` until the next. `body` is JSON: the settings and users' strategy files.
CREATE TABLE configs (effective TEXT PRIMARY KEY, recorded_at TEXT NOT NULL, body TEXT NOT NULL);
-- `command` is a `CommandKind`: halt, flatten or resume for one `book` or all, or accept, reject or replace for an
-- instrument's suspect `bar`. `date` is the first day to which it applies, and null until the daemon has read it.
-- It can also be deposit or withdraw, with a positive `amount` in the currency of `book`.
CREATE TABLE commands (
    number INTEGER PRIMARY KEY, date TEXT, recorded_at TEXT NOT NULL, command TEXT NOT NULL, book TEXT NOT NULL,
    instrument TEXT NOT NULL, contract TEXT NOT NULL, bar TEXT, open REAL, close REAL, amount REAL
);
-- `held_month` is the delivery month that a futures file says to hold, counted from January of year 0.
CREATE TABLE bars (
    instrument TEXT, date TEXT, contract TEXT, open REAL, high REAL, low REAL, close REAL NOT NULL, volume REAL,
    open_interest REAL, estimated INTEGER NOT NULL, held_month INTEGER, PRIMARY KEY (instrument, date, contract)
) WITHOUT ROWID;
-- `date` is the bar on which the action is applied: later than `ex_date` if it was reported late.
CREATE TABLE actions (
    instrument TEXT, ex_date TEXT, kind TEXT, value REAL NOT NULL, date TEXT NOT NULL,
    PRIMARY KEY (instrument, ex_date, kind)
) WITHOUT ROWID;
CREATE TABLE absences (instrument TEXT, date TEXT, PRIMARY KEY (instrument, date)) WITHOUT ROWID;
-- The source of an instrument's bars from `date` until its next row. `root` is empty except for futures.
CREATE TABLE bar_sources (
    instrument TEXT, root TEXT, date TEXT, source TEXT NOT NULL, PRIMARY KEY (instrument, root, date)
) WITHOUT ROWID;
-- The currency of an instrument's bars. `date` is 1800-01-01, or the day after those that format 1 or 2 stored.
-- The rates of an `[fx]` pair are in `bars` and `absences` under its name, and it has no row here.
CREATE TABLE currencies (instrument TEXT PRIMARY KEY, date TEXT NOT NULL, currency TEXT NOT NULL) WITHOUT ROWID;
-- An exchange's limits on one order, from `date` until the instrument's next row. Zero means no limit.
CREATE TABLE exchange_limits (
    instrument TEXT, date TEXT, min_quantity REAL NOT NULL, min_value REAL NOT NULL, quantity_step REAL NOT NULL,
    PRIMARY KEY (instrument, date)
) WITHOUT ROWID;
-- The session after the bar of `date`, as the calendar had it then. Without a row it is the next weekday, or the
-- next day for crypto. An instrument without a calendar has rows only if one of its books sets `rebalance`.
CREATE TABLE next_sessions (
    instrument TEXT, date TEXT, next_session TEXT NOT NULL, PRIMARY KEY (instrument, date)
) WITHOUT ROWID;
-- Each instrument's first session after `date`, the last day of stored inputs. Open orders are due on it.
CREATE TABLE upcoming_sessions (
    instrument TEXT PRIMARY KEY, date TEXT NOT NULL, session TEXT NOT NULL
) WITHOUT ROWID;
-- The bars that are stored under `date`, but have the prices of the earlier `price_date`. See `lag_days`.
CREATE TABLE lagged_bars (
    instrument TEXT, date TEXT, price_date TEXT NOT NULL, PRIMARY KEY (instrument, date)
) WITHOUT ROWID;
CREATE TABLE rates (date TEXT PRIMARY KEY, rate REAL NOT NULL) WITHOUT ROWID;
-- Closes that a source changed after they were stored. `sealed` is the stored close, or null for a late bar.
CREATE TABLE revisions (
    instrument TEXT, date TEXT, contract TEXT, sealed REAL, revised REAL NOT NULL, seen_at TEXT NOT NULL,
    PRIMARY KEY (instrument, date, contract)
) WITHOUT ROWID;
-- Bars that failed validation, as first seen. One is also in `bars` only if corrected before its day was stored.
CREATE TABLE suspects (
    instrument TEXT, date TEXT, contract TEXT, open REAL, close REAL NOT NULL, reason TEXT NOT NULL,
    PRIMARY KEY (instrument, date, contract)
) WITHOUT ROWID;
-- `weights` is a safetensors file, or null if the fit has a `failure`. The fit used the bars before `date`, and
-- `needed` is the first day that required it.
CREATE TABLE fits (
    model TEXT, subject TEXT, date TEXT, weights BLOB, failure TEXT, needed TEXT,
    PRIMARY KEY (model, subject, date)
);
CREATE INDEX fits_by_need ON fits (needed);
-- Days without output from a fitted model or, if `model` is empty, from the strategy of the book `subject`.
CREATE TABLE failures (
    date TEXT, subject TEXT, model TEXT, reason TEXT NOT NULL, PRIMARY KEY (date, subject, model)
) WITHOUT ROWID;

-- Results: computed from the inputs, and recomputed by `verify`.

CREATE TABLE signals (
    date TEXT, instrument TEXT, name TEXT, value REAL NOT NULL, PRIMARY KEY (date, instrument, name)
) WITHOUT ROWID;
-- The signals that a configuration change first required on `date`, when their earlier values were computed.
CREATE TABLE warm_ups (date TEXT, instrument TEXT, name TEXT, PRIMARY KEY (instrument, name)) WITHOUT ROWID;
CREATE TABLE notes (date TEXT, book TEXT, body TEXT NOT NULL, PRIMARY KEY (date, book)) WITHOUT ROWID;
-- The next five tables store one JSON array of rows per book and day, and their views expand it to plain rows.
-- A condition on `date` makes a query on a view fast. `number` is a row's chronological index within its day.
CREATE TABLE packed_targets (date TEXT, book TEXT, body TEXT NOT NULL, PRIMARY KEY (date, book));
CREATE VIEW targets AS SELECT
    date, book, json_extract(value, '$[0]') AS instrument, json_extract(value, '$[1]') AS weight
FROM packed_targets, json_each(body);
CREATE TABLE packed_cuts (date TEXT, book TEXT, body TEXT NOT NULL, PRIMARY KEY (date, book));
CREATE VIEW cuts AS SELECT
    date, book, key AS number, json_extract(value, '$[0]') AS instrument, json_extract(value, '$[1]') AS reason,
    json_extract(value, '$[2]') AS wanted, json_extract(value, '$[3]') AS allowed
FROM packed_cuts, json_each(body);
CREATE TABLE packed_orders (date TEXT, book TEXT, body TEXT NOT NULL, PRIMARY KEY (date, book));
CREATE VIEW orders AS SELECT
    date, book, json_extract(value, '$[0]') AS instrument, json_extract(value, '$[1]') AS contract,
    json_extract(value, '$[2]') AS quantity, json_extract(value, '$[3]') AS reason
FROM packed_orders, json_each(body);
CREATE TABLE packed_fills (date TEXT, book TEXT, body TEXT NOT NULL, PRIMARY KEY (date, book));
CREATE VIEW fills AS SELECT
    date, book, key AS number, json_extract(value, '$[0]') AS instrument, json_extract(value, '$[1]') AS contract,
    json_extract(value, '$[2]') AS quantity, json_extract(value, '$[3]') AS price,
    json_extract(value, '$[4]') AS fee, json_extract(value, '$[5]') AS reason,
    json_extract(value, '$[6]') AS decided
FROM packed_fills, json_each(body);
CREATE TABLE packed_positions (date TEXT, book TEXT, body TEXT NOT NULL, PRIMARY KEY (date, book));
CREATE VIEW positions AS SELECT
    date, book, json_extract(value, '$[0]') AS instrument, json_extract(value, '$[1]') AS contract,
    json_extract(value, '$[2]') AS quantity, json_extract(value, '$[3]') AS price
FROM packed_positions, json_each(body);
CREATE TABLE equity (
    date TEXT, book TEXT, equity REAL NOT NULL, cash REAL NOT NULL, price_moves REAL NOT NULL,
    dividends REAL NOT NULL, interest REAL NOT NULL, borrow REAL NOT NULL, fees REAL NOT NULL,
    slippage REAL NOT NULL, PRIMARY KEY (date, book)
) WITHOUT ROWID;
-- `equity.dividends` by instrument. An amount is negative for a short position.
CREATE TABLE dividends (
    date TEXT, book TEXT, instrument TEXT, amount REAL NOT NULL, PRIMARY KEY (date, book, instrument)
) WITHOUT ROWID;
-- The rest of a day's change in equity, on the days that have any. `cash_flow` is deposits less withdrawals, and
-- includes the value of opening positions.
CREATE TABLE flows (
    date TEXT, book TEXT, currency_moves REAL NOT NULL, cash_flow REAL NOT NULL, PRIMARY KEY (date, book)
) WITHOUT ROWID;
-- For each foreign instrument of a book, the value of its currency in the book's. Prices are stored as traded.
CREATE TABLE conversions (
    date TEXT, book TEXT, instrument TEXT, rate REAL NOT NULL, PRIMARY KEY (date, book, instrument)
) WITHOUT ROWID;
-- The orders of the date `decided` that were still open, in whole or in part, when a later one replaced them.
CREATE TABLE replacements (
    date TEXT, book TEXT, instrument TEXT, decided TEXT, PRIMARY KEY (date, book, instrument, decided)
) WITHOUT ROWID;
-- Each book's open orders after its last processed day, as a JSON array of `OpenOrder` objects.
CREATE TABLE open_orders (book TEXT PRIMARY KEY, body TEXT NOT NULL) WITHOUT ROWID;
-- Each book's strategy and account state after the last processed span, as JSON. `version` names their layout.
CREATE TABLE states (
    book TEXT PRIMARY KEY, strategy TEXT NOT NULL, account TEXT NOT NULL, version INTEGER NOT NULL DEFAULT 1
) WITHOUT ROWID;
-- Each book after the last processed span. `exposures` is a JSON object: signed notional by instrument.
CREATE TABLE book_summaries (
    book TEXT PRIMARY KEY, is_halted INTEGER NOT NULL, exposures TEXT NOT NULL
) WITHOUT ROWID;

-- For each processed calendar day from the start: SHA-256 of the previous hash and the day's inputs and results.
CREATE TABLE chain (date TEXT PRIMARY KEY, hash TEXT NOT NULL) WITHOUT ROWID;

-- Operational data: it depends on the wall clock, and is not hashed.

-- The release that wrote the days from `date` on, and the rows of `states` from which it started, as JSON.
CREATE TABLE writers (date TEXT PRIMARY KEY, code TEXT NOT NULL, states TEXT NOT NULL);
-- The inputs whose sources are failing, by configuration key, with the times of the first and latest failure.
CREATE TABLE source_outages (
    setting TEXT PRIMARY KEY, first_failed_at TEXT NOT NULL, last_failed_at TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE days (date TEXT PRIMARY KEY, label TEXT NOT NULL, decided_at TEXT NOT NULL) WITHOUT ROWID;
-- `key` distinguishes alerts of one date, book, instrument and kind. Null never conflicts: it is used for alerts
-- that begin or clear a condition, which are deduplicated by the condition's status.
CREATE TABLE alerts (
    date TEXT NOT NULL, book TEXT NOT NULL, instrument TEXT NOT NULL, kind TEXT NOT NULL, message TEXT NOT NULL,
    key TEXT, UNIQUE (date, book, instrument, kind, key)
);
CREATE INDEX alerts_by_subject ON alerts (book, instrument, kind);

-- Monitoring: notification delivery and the daemon's health. None of it affects trading.

-- `channel` is an scrypt hash of a secret URL. `alert` is the rowid of the last alert sent to it, and `day` is the
-- date of the last digest.
CREATE TABLE channels (
    channel TEXT PRIMARY KEY, service TEXT NOT NULL, alert INTEGER NOT NULL, day TEXT, sent_at TEXT, failing_since TEXT
) WITHOUT ROWID;
-- One row, for the last successful cycle. `channels` is a space-separated list of the configured channels.
CREATE TABLE pulse (
    cycled_at TEXT NOT NULL, next_day TEXT NOT NULL, due TEXT NOT NULL, settle_minutes REAL NOT NULL,
    channels TEXT NOT NULL
);
-- The latest lines of the daemon's log.
CREATE TABLE logs (
    number INTEGER PRIMARY KEY, time TEXT NOT NULL, level TEXT NOT NULL, message TEXT NOT NULL
);

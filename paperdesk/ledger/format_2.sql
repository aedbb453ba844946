-- The tables that format 2 added, as release 0.2.0 defined them. Do not edit: later steps of a migration start
-- from these definitions. Views and indexes are created from `schema.sql` after the last step.

CREATE TABLE commands (
    number INTEGER PRIMARY KEY, date TEXT, recorded_at TEXT NOT NULL, command TEXT NOT NULL, book TEXT NOT NULL,
    instrument TEXT NOT NULL, contract TEXT NOT NULL, bar TEXT, open REAL, close REAL
);
CREATE TABLE suspects (
    instrument TEXT, date TEXT, contract TEXT, open REAL, close REAL NOT NULL, reason TEXT NOT NULL,
    PRIMARY KEY (instrument, date, contract)
) WITHOUT ROWID;
CREATE TABLE failures (
    date TEXT, subject TEXT, model TEXT, reason TEXT NOT NULL, PRIMARY KEY (date, subject, model)
) WITHOUT ROWID;
CREATE TABLE warm_ups (date TEXT, instrument TEXT, name TEXT, PRIMARY KEY (instrument, name)) WITHOUT ROWID;
CREATE TABLE packed_targets (date TEXT, book TEXT, body TEXT NOT NULL, PRIMARY KEY (date, book));
CREATE TABLE packed_cuts (date TEXT, book TEXT, body TEXT NOT NULL, PRIMARY KEY (date, book));
CREATE TABLE packed_orders (date TEXT, book TEXT, body TEXT NOT NULL, PRIMARY KEY (date, book));
CREATE TABLE packed_fills (date TEXT, book TEXT, body TEXT NOT NULL, PRIMARY KEY (date, book));
CREATE TABLE packed_positions (date TEXT, book TEXT, body TEXT NOT NULL, PRIMARY KEY (date, book));
CREATE TABLE chain (date TEXT PRIMARY KEY, hash TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE writers (date TEXT PRIMARY KEY, code TEXT NOT NULL, states TEXT NOT NULL);
CREATE TABLE channels (
    channel TEXT PRIMARY KEY, service TEXT NOT NULL, alert INTEGER NOT NULL, day TEXT, sent_at TEXT, failing_since TEXT
) WITHOUT ROWID;
CREATE TABLE pulse (
    cycled_at TEXT NOT NULL, next_day TEXT NOT NULL, due TEXT NOT NULL, settle_minutes REAL NOT NULL,
    channels TEXT NOT NULL
);
CREATE TABLE logs (
    number INTEGER PRIMARY KEY, time TEXT NOT NULL, level TEXT NOT NULL, message TEXT NOT NULL
);

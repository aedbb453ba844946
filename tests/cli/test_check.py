from tests.helpers import (
    build_fixed_weight_config,
    generate_bars,
    generate_contract_chain,
    write_config,
    write_future,
    write_instrument,
)

FUND = generate_bars(0, "2024-01-01", "2024-03-01")


def test_check_reports_ranges_gaps_and_suspects_without_writing(cli, tmp_path):
    fund = FUND.drop(FUND["2024-02-05":"2024-02-16"].index).drop("2024-01-15")
    fund.loc["2024-01-10", "close"] = 100 * fund.close["2024-01-09"]
    coin = generate_bars(1, "2024-01-01", "2024-01-31", weekends=True).drop("2024-01-06")
    instruments = {
        "FUND": write_instrument(tmp_path, "FUND", fund),
        "COIN": write_instrument(tmp_path, "COIN", coin, "crypto"),
        "WTI": write_future(
            tmp_path,
            "CL",
            generate_contract_chain("CL", "2024-01-01", "2024-01-31", lambda row, contract_index: 70),
        ),
    }
    rate = write_instrument(tmp_path, "rate", "DATE,DTB3\n2024-01-02,5.2\n")["source"]
    write_config(tmp_path, build_fixed_weight_config(instruments, {"FUND": 1}) | {"cash_rate": rate})
    before = set(tmp_path.rglob("*"))
    code, out, _ = cli("check")
    assert (code, set(tmp_path.rglob("*"))) == (0, before)
    assert out.splitlines() == [
        "FUND       2024-01-01 to 2024-03-01  34 bars, 1 gap, 1 suspect bar",
        "  gap 2024-02-05 to 2024-02-16: 10 bars are missing",
        "  suspect 2024-01-10: its close is 100 times the last good close, as if in another unit",
        "COIN       2024-01-01 to 2024-01-31  30 bars, 1 gap, 0 suspect bars",
        "  gap 2024-01-06: the bar is missing",
        "WTI        2024-01-01 to 2024-01-31  23 bars, 0 gaps, 0 suspect bars",
        "cash_rate  2024-01-02 to 2024-01-02  1 bar, 0 gaps, 0 suspect bars",
    ]


def test_check_reports_every_failing_source(cli, tmp_path, yahoo):
    instruments = {
        "A": write_instrument(tmp_path, "A", "date,close\n2024-01-02,oops\n"),
        "B": write_instrument(tmp_path, "B", FUND),
        "C": {"kind": "equity", "source": "yahoo:C"},
    }
    yahoo.fault = lambda path, query: (429, "Too Many Requests") if "chart" in path else None
    write_config(tmp_path, build_fixed_weight_config(instruments, {"B": 1}))
    code, out, err = cli("check")
    assert (code, out[0]) == (2, "B")
    assert "A.csv, line 2: close 'oops'" in err and "instruments.C: Yahoo is limiting requests" in err
    del instruments["A"]
    write_config(tmp_path, build_fixed_weight_config(instruments, {"B": 1}))
    assert cli("check")[0] == 1

import datetime as dt

from tests.helpers import read_table, wait_until
from tests.monitor import soak_checks
from tests.monitor.soak_helpers import start_soak
from tests.monitor.soak_market import generate_faults


def test_daily_cycles_follow_daylight_saving_and_leak_no_resources(tmp_path, redis_executable):
    # Years past the calendar library's default bound. New York's clocks go forward on 11 March.
    start = dt.date(2040, 3, 5)
    faults = generate_faults(0, start, 14, kinds=["evening-quote"])
    with start_soak(tmp_path, start, 14, use_models=False, faults=faults) as soak:
        soak.run_next_cycle()
        cycle_times = [soak.run_next_cycle() for _ in range(2)]
        assert set(soak.get_page_statuses()) == {200}
        before = soak.measure_usage()
        cycle_times += [soak.run_next_cycle() for _ in range(12)]
        assert soak.webhook.messages[-1]["title"].startswith("paperdesk: 2040-03-19")
        # The last cycle's background jobs use threads until they finish.
        wait_until(lambda: soak.measure_usage().thread_count <= before.thread_count + 3)
        after = soak.measure_usage()
    # On weekends only Bitcoin trades, and its day ends at midnight UTC.
    weekend_times = ["00:30"] * 2
    expected_times = [*["05:30"] * 4, *weekend_times, *["04:30"] * 5, *weekend_times, "04:30"]
    assert [f"{cycle_time:%H:%M}" for cycle_time in cycle_times] == expected_times
    assert read_table(soak.state, "days").label.tolist() == ["live"] * 15
    instruments = {"SPY", "GLD", "SLV", "WTI", "WEAT", "BTC", "FUND"}
    assert set(read_table(soak.state, "fills").instrument) == instruments
    assert soak_checks.list_wrong_bars(soak) == []
    assert soak_checks.list_lost_bars(soak) == []
    assert soak_checks.list_false_alerts(soak) == []
    assert (after.process_count, after.redis_key_count) == (before.process_count, before.redis_key_count)
    assert after.file_count <= before.file_count + 8

"""The daemon that `chaos` kills. It processes spans of random length, and submits some jobs twice."""

import logging
import random
import sys
from pathlib import Path

from paperdesk.bus.redis import RedisBus
from paperdesk.config.loading import load_config
from paperdesk.daemon.startup import open_supervised_service
from paperdesk.errors import PaperdeskError
from paperdesk.ledger.database import Ledger
from paperdesk.market.calendar import to_day

directory = Path(sys.argv[1])
last_day = to_day(sys.argv[2])
generator = random.Random(sys.argv[3])
run_jobs = RedisBus.run_jobs
RedisBus.run_jobs = lambda bus, jobs, blobs: run_jobs(bus, jobs * generator.choice([1, 1, 2]), blobs)
logging.disable()

config = load_config(directory / "paperdesk.toml")
day = to_day(config.settings.start)
if ledger := Ledger.open_if_exists(directory / "disturbed"):
    with ledger:
        day = ledger.get_last_day("sealed")
with open_supervised_service(config, directory / "disturbed", bus="redis", once=True) as service:
    while day < last_day:
        end_day = min(day + generator.choice([1, 1, 1, 7, 60]), last_day)
        try:
            service.run_cycle(end_day)
            day = end_day
        except PaperdeskError as error:
            print("retrying a failed cycle:", error, file=sys.stderr)

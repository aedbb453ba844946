"""Running the consumer program of docs/events.md."""

import re
import sys
from pathlib import Path

import psutil

from paperdesk.ledger import packed
from paperdesk.ledger.database import Ledger

EVENTS_PAGE = Path(__file__).parents[2] / "docs" / "events.md"


class DocumentedConsumer:
    """The manual's program in a subprocess. It follows `state_directory` and prints to `output_path`."""

    def __init__(self, state_directory, output_path):
        (source,) = re.findall(r"```python\n(.*?)```", EVENTS_PAGE.read_text(), re.DOTALL)
        self._output_path = output_path
        with output_path.open("w") as stdout, output_path.with_suffix(".log").open("w") as stderr:
            command = [sys.executable, "-c", source, str(state_directory)]
            self.process = psutil.Popen(command, stdout=stdout, stderr=stderr)

    def read_lines(self):
        return sorted(self._output_path.read_text().splitlines())

    def close(self):
        self.process.kill()
        self.process.wait()


def read_expected_lines(state_directory):
    """Return the lines that the consumer prints for the ledger's fills, sorted."""
    with Ledger.open_readonly(state_directory) as ledger:
        return sorted(
            f"{date} {book} {instrument} {quantity} {price}"
            for date, book, fills in packed.read_days(ledger, "fills")
            for instrument, _, quantity, price, *_ in fills
        )

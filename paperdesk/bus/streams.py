"""The Redis keys, entry format and stream commands that the daemon and its workers share.

The daemon appends jobs to `bars`, and workers append results to the desk's `signals`.
"""

from typing import Any, NamedTuple

import redis

from paperdesk.bus.jobs import Blobs, Job, JobResult
from paperdesk.serialization import decode_message, encode_message
from paperdesk.versions import get_source_hash

WORKER_GROUP = "workers"
DAEMON_GROUP = "daemon"
LEASE_SECONDS = 15
"""A worker that has not contacted Redis for this long counts as dead, and other workers claim its jobs."""
HEARTBEAT_KEY_PREFIX = "paperdesk:heartbeat:"

Fields = dict[bytes, bytes]
Entry = tuple[bytes, Fields]


def get_version_tag() -> str:
    return get_source_hash()[:16]


def get_bars_key() -> str:
    """Return the key of the job stream for this version of the code.

    All desks of one version share it, so a worker needs only the URL and never reads another version's jobs.
    """
    return f"paperdesk:{get_version_tag()}:bars"


def get_signals_key(desk_id: str) -> str:
    return f"paperdesk:{desk_id}:signals"


def get_heartbeat_key() -> str:
    """Return the key that exists while a worker of this version is running."""
    return HEARTBEAT_KEY_PREFIX + get_version_tag()


class JobRequest(NamedTuple):
    """An entry of the `bars` stream: a job with all the bars and weights that it needs."""

    desk_id: str
    job: Job
    timeout_seconds: float
    blobs: Blobs


def encode_request(request: JobRequest) -> Fields:
    """Return the entry's fields. Each blob has its own, because Redis limits one value to 512 MB."""
    return {
        b"desk": request.desk_id.encode(),
        b"job": encode_message(request.job),
        b"timeout_seconds": str(request.timeout_seconds).encode(),
        **{key.encode(): request.blobs[key] for key in request.job.blobs},
    }


def decode_request(fields: Fields) -> JobRequest:
    job = decode_message(fields[b"job"], Job)
    blobs = {key: fields[key.encode()] for key in job.blobs}
    return JobRequest(fields[b"desk"].decode(), job, float(fields[b"timeout_seconds"]), blobs)


def append_result(client: redis.Redis, desk_id: str, request_id: bytes, result: JobResult) -> None:
    """Append the result of the `bars` entry `request_id` to `signals`, then remove that entry."""
    fields: Any = {b"request": request_id, b"result": encode_message(result)}
    # A desk that has stopped has deleted its stream, and nothing would delete a new one.
    client.xadd(get_signals_key(desk_id), fields, nomkstream=True)
    remove_entries(client, get_bars_key(), WORKER_GROUP, request_id)


def decode_result(fields: Fields) -> tuple[bytes, JobResult]:
    """Return the id of the `bars` entry that a `signals` entry answers, and the result."""
    return fields[b"request"], decode_message(fields[b"result"], JobResult)


def ensure_group(client: redis.Redis, stream_key: str, group: str) -> None:
    try:
        client.xgroup_create(stream_key, group, id="0", mkstream=True)
    except redis.ResponseError as error:
        if "BUSYGROUP" not in str(error):
            raise


def read_new_entries(
    client: redis.Redis, stream_key: str, group: str, consumer: str, count: int, block_ms: int | None
) -> list[Entry]:
    """Return up to `count` entries that have not been delivered to `group`."""
    response: Any = client.xreadgroup(group, consumer, {stream_key: ">"}, count=count, block=block_ms)
    if not response:
        return []
    # A URL with `protocol=3` changes the shape of the response.
    entries: list[Entry] = next(iter(response.values()))[0] if isinstance(response, dict) else response[0][1]
    return entries


def remove_entries(client: redis.Redis, stream_key: str, group: str, *entry_ids: bytes) -> None:
    """Acknowledge and delete entries, so that the stream does not grow."""
    pipeline = client.pipeline()
    pipeline.xack(stream_key, group, *entry_ids)
    pipeline.xdel(stream_key, *entry_ids)
    pipeline.execute()

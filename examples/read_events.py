#!/usr/bin/env python3
"""Runs a job and follows its events: read_events.py [rankrun's options] PROGRAM [ARGS].

It passes on the ranks' standard output byte for byte, and ends with a table of what each rank used.
"""

import base64
import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

Event = dict[str, Any]


def events(arguments: list[str]) -> Iterator[Event]:
    """Starts rankrun, and yields its events as they come."""
    command = ["rankrun", "--events", "-", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as rankrun:
        assert rankrun.stdout is not None
        for line in rankrun.stdout:
            event: Event = json.loads(line)
            if event["version"] != 1:
                rankrun.terminate()
                sys.exit(f"cannot read events of version {event['version']}")
            yield event


def output(event: Event) -> bytes:
    """The bytes of an output event."""
    text: str | None = event.get("text")
    return base64.b64decode(event["base64"]) if text is None else text.encode()


def table(record: Event) -> str:
    """A line for each rank that is known to have ended."""
    return "".join(
        f"rank {rank['rank']} on {rank['host']}: status {rank['status']}, "
        f"{rank['cpu_time']:.2f} s, {rank['peak_memory'] >> 20} MiB\n"
        for rank in record["ranks"]
        if rank["status"] is not None
    )


def main() -> int:
    status = 2  # Without a record, rankrun has refused its command line and said why.
    for event in events(sys.argv[1:]):
        if event["event"] == "output" and event["stream"] == "stdout":
            sys.stdout.buffer.write(output(event))
        elif event["event"] == "finished":
            sys.stdout.buffer.write(table(event).encode())
            status = event["status"]
        sys.stdout.buffer.flush()
    return status


if __name__ == "__main__":
    sys.exit(main())

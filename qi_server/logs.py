"""Logs on standard error. The journal adds the time itself, and reads each line's priority from a prefix."""

import logging
import os
import sys

SYSLOG_PRIORITIES = {"CRITICAL": 2, "ERROR": 3, "WARNING": 4, "INFO": 6}


class JournalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        priority = SYSLOG_PRIORITIES.get(record.levelname, 7)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        JournalFormatter() if _writes_to_journal() else logging.Formatter("%(levelname)s %(message)s")
    )
    logging.basicConfig(handlers=[handler])
    for package in ("qi_server", "qi_models"):
        logging.getLogger(package).setLevel(logging.INFO)
    # A port scan or a vanished robot is no fault of the server's, and would fill the log with tracebacks.
    logging.getLogger("websockets.server").addFilter(lambda record: record.msg != "opening handshake failed")
    logging.getLogger("aiohttp.server").addFilter(lambda record: not _is_bad_http(record))


def _is_bad_http(record: logging.LogRecord) -> bool:
    return bool(record.exc_info and type(record.exc_info[1]).__module__ == "aiohttp.http_exceptions")


def _writes_to_journal() -> bool:
    """A terminal inherits the variable too, so systemd.exec(5) has it name the stream."""
    if not (named := os.environ.get("JOURNAL_STREAM")):
        return False
    stream = os.fstat(sys.stderr.fileno())
    return named == f"{stream.st_dev}:{stream.st_ino}"

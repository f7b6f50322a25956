"""`qi ros`."""

import os
import signal
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument

from qi_models.errors import LoadError
from qi_models.extras import needing_extra
from qi_server.options import command


def ros(file: Annotated[Path, Argument(help="A TOML file of topics and joints.")]) -> None:
    """Bridge ROS 2 topics to a running server."""
    from websockets.exceptions import InvalidURI

    from qi_server.client import Controller, Refused
    from qi_server.ros.config import read_config

    with command(), ExitStack() as stack:
        config, stop = read_config(file), threading.Event()
        with needing_extra("ros", "qi ros"):
            from qi_server.ros.bridge import Bridge
        key, pacing = os.environ.get("QI_API_KEY"), config.pacing.model_dump(exclude_none=True)
        try:
            controller = stack.enter_context(
                Controller(config.url, config.rate_hz, key, config.ca_file, **pacing)
            )
        except (OSError, ValueError, InvalidURI) as error:
            raise LoadError(f"no connection to {config.url}: {error}") from error
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        try:
            Bridge(config, controller).run(stop)
        except Refused as error:
            raise LoadError(str(error)) from error

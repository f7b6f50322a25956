"""Predicted frames for the transports: one prediction at a time, on a thread of its own."""

import asyncio
import io
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import PIL.Image

from qi_server.jobs import Session
from qi_server.policy import Policy

log = logging.getLogger(__name__)

JPEG_QUALITY = 90
Fields = dict[str, Any]


class FrameService:
    """It lives on the event loop."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._thread = policy, ThreadPoolExecutor(1, "qi-frames")
        self._is_busy = self._is_stopping = False

    def predict(
        self, session: Session, observation: Mapping[str, Any], send: Callable[[Fields], None]
    ) -> None:
        """Sends the frames, or the reason why there are none. To an ended session it sends nothing."""
        if self._is_busy or self._is_stopping:
            send({"frames": [], "reason": "busy"})
            return

        def finish(done: asyncio.Future[Fields]) -> None:
            self._is_busy = False
            if not session.ended:
                send(done.result())

        self._is_busy = True
        asyncio.wrap_future(self._thread.submit(self._predict, session, observation)).add_done_callback(
            finish
        )

    def stop(self) -> None:
        """From any thread. Waits for the slice that runs."""
        self._is_stopping = True
        self._thread.shutdown()

    def _predict(self, session: Session, observation: Mapping[str, Any]) -> Fields:
        try:
            video = self._policy.predict_frames(observation, lambda: not (session.ended or self._is_stopping))
        except Exception:
            log.exception("Predicting frames failed")
            return {"frames": [], "reason": "failed"}
        return {"frames": [], "reason": "busy"} if video is None else {"frames": [*map(_to_jpeg, video)]}


def _to_jpeg(frame: Any) -> bytes:
    file = io.BytesIO()
    PIL.Image.fromarray(frame).save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()

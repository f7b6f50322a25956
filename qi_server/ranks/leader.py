"""The first rank's engine. What it is asked, the other ranks do too, so that all meet at the same sums."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from qi_models.errors import LoadError, RequestError
from qi_models.interface import Call, Floats, Model, Variant
from qi_models.shares import Share
from qi_server.backend import Backend
from qi_server.engine import Engine, Result, Warm
from qi_server.progress import Report
from qi_server.ranks.follower import Brief, quietly
from qi_server.ranks.sums import Sums
from qi_server.ranks.team import Team
from qi_server.settings import PolicySettings
from qi_server.slots import BATCHES
from qi_server.staging import Slot

START_SECONDS = 1800
"""For each phase of the start: loading, tuning and capturing."""


def find_share(name: str | None, model: Model, settings: PolicySettings, backend: Backend) -> Share | None:
    """The first rank's, if the settings ask for several."""
    if (share := Share(1 + settings.guidance_parallel, settings.tensor_parallel)).ranks == 1:
        return None
    share.check(model)
    if not name:
        raise LoadError("each rank opens the model itself, so give its name")
    for setting in ("predict_frames", "weight_updates"):
        if getattr(settings, setting):
            raise LoadError(f"{setting} is only for a model on one GPU")
    if backend.gpu and (count := torch.cuda.device_count()) < share.ranks:
        raise LoadError(f"{share.ranks} ranks need as many GPUs, and {count} are visible")
    return share


class Leader(Engine):
    def __init__(
        self, name: str, model: Model, settings: PolicySettings, backend: Backend, share: Share,
        on_read: Callable[[int, int], None],
    ) -> None:  # fmt: skip
        team = self.team = Team(share.ranks)
        weakref.finalize(self, team.close)
        self.seconds, self._is_told = settings.rank_timeout, False
        try:
            self._sums = self._connect(name, settings, backend, share)
            sums = (self._sums.over_parts, self._sums.over_branches)
            network = share.build(model, backend.ops, *sums, on_read=on_read, batch=settings.max_batch)
            with team.working(START_SECONDS):
                team.await_answers()
        except RequestError as error:
            raise LoadError(str(error)) from error
        super().__init__(
            network, backend, len(model.processor.signature.cameras), BATCHES, settings.max_batch
        )

    def load(self, *slots: Slot) -> None:
        with self._together("load", [slot.host.numpy()[: slot.end].tobytes() for slot in slots]):
            super().load(*slots)

    def open_lanes(self, batch: int) -> Tensor:
        raise RequestError("a model on several GPUs takes its inputs from the host")

    def launch(self, variant: Variant | Warm) -> None:
        with self._together("launch", [variant], goes_on=True):
            super().launch(variant)

    def is_done(self) -> bool:
        return bool(self.team.lost) or super().is_done()

    def run_batch(self, variant: Variant | Warm) -> Floats:
        with self._together("run_batch", [variant]):
            return super().run_batch(variant)

    def run_on_device(self, variant: Variant) -> Result:
        with self._together("run_on_device", [variant]):
            result = super().run_on_device(variant)
            if self.backend.gpu:
                self.backend.stream.synchronize()  # Or a lost rank would go unseen.
            return result

    def tune(self, samples: Sequence[Call], cache_dir: Path, seconds: float, report: Report) -> None:
        """Alone, and first: the others then find its choices in the cache."""
        with self._telling_no_more(), self._sums.being("skipped"):
            super().tune(samples, cache_dir, seconds, report)
        with self.team.working(START_SECONDS):
            self.team.tell(lambda _: ("tune", [samples, cache_dir, 0, quietly]))
            self.team.await_answers()

    def capture(self, samples: Sequence[Call], report: Report, warm: bool = False) -> None:
        with self._together("capture", [samples, quietly, warm], START_SECONDS):
            super().capture(samples, report, warm)

    def _connect(self, name: str, settings: PolicySettings, backend: Backend, share: Share) -> Sums:
        team, device = self.team, backend.ops.device
        own = settings.model_dump(include={*PolicySettings.model_fields})
        theirs = PolicySettings.model_validate(own | {"device": device.type})
        threads = max(1, torch.get_num_threads() // share.ranks)
        with TemporaryDirectory(prefix="qi-ranks-") as folder, team.working(START_SECONDS):
            store = str(Path(folder, "store"))
            team.tell(lambda rank: Brief(name, theirs, share._replace(rank=rank), store, threads))
            team.await_answers()  # Each has opened the model, so that none is long in coming.
            team.tell(lambda _: "connect")
            sums = Sums(share, store, device, self.seconds)
            team.on_loss = sums.abort
            team.await_answers()
        return sums

    @contextmanager
    def _together(
        self, method: str, arguments: Sequence[object], seconds: float | None = None, goes_on: bool = False
    ) -> Iterator[None]:
        if self._is_told:
            yield
            return
        with (
            self.team.working(seconds or self.seconds, goes_on),
            self._telling_no_more(),
            self._sums.being("made"),
        ):
            self.team.tell(lambda _: (method, arguments))
            yield

    @contextmanager
    def _telling_no_more(self) -> Iterator[None]:
        """Of the methods that one calls in turn: the others' engines call those themselves."""
        self._is_told = True
        try:
            yield
        finally:
            self._is_told = False

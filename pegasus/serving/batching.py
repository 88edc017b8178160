"""Puts the texts of concurrent requests into shared batches."""

import dataclasses
import logging
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from pegasus.backend.device import Device
from pegasus.checkpoints.trained import OpenModel
from pegasus.errors import UserError
from pegasus.inference.predictor import LengthCounts, Prediction
from pegasus.inference.summarizer import Predictors
from pegasus.serving.protocol import Decoding, Refusal

_log = logging.getLogger(__name__)

MOST_WAITING = 256
MOST_DECODINGS = 8  # Each is compiled once and kept. The model's own is the first.
_REFILL_SECONDS = 0.02


@dataclasses.dataclass(eq=False)
class _Text:
    text: str
    decoding: Decoding
    prediction: Future[Prediction] = dataclasses.field(default_factory=Future)


class Batcher:
    """Has a thread for each batch that the device can work on at once."""

    def __init__(self, trained: OpenModel, device: Device) -> None:
        self.params = trained.params
        self.on_batch: Callable[[int], object] = lambda size: None
        self._predictors, self._compiling = Predictors(trained, device, None), threading.Lock()
        self._decodings: set[Decoding] = {()}
        self._waiting: list[_Text] = []
        self._running, self._is_closed, self._changed = 0, False, threading.Condition()
        predictor, weights, _ = self._predictors.get({})
        predictor.warm_up(weights)
        self._batch_size = predictor.batch_size
        count = device.batches_at_once if len(device.descriptions) == 1 else 1
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, texts: Sequence[str], decoding: Decoding) -> list[Future[Prediction]]:
        """Takes all the texts or none. One whose future is cancelled in time costs no work."""
        with self._changed:
            self._drop_the_cancelled()
            if len(self._waiting) + len(texts) > MOST_WAITING:
                raise Refusal(429, f"At most {MOST_WAITING} texts can wait. Try again shortly.")
            if len(self._decodings | {decoding}) > MOST_DECODINGS:
                raise Refusal(
                    422,
                    f"The server has its {MOST_DECODINGS} sets of parameters, and compiles no "
                    "more until it starts again. Send none, or ones that it has had.",
                )
            self._decodings |= {decoding} if texts else set()
            added = [_Text(text, decoding) for text in texts]
            self._waiting += added
            self._changed.notify_all()
        return [text.prediction for text in added]

    def close(self) -> None:
        """Returns once the texts that were accepted are done."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        answered = 0
        while batch := self._next_batch(answered):
            self._answer(batch)
            answered = len(batch)

    def _next_batch(self, answered: int) -> list[_Text]:
        with self._changed:
            self._running -= answered
            # Clients that have just been answered often send again at once. Without a short wait,
            # the first of them would get a batch to itself. A lone client never waits.
            if answered > 1:
                self._changed.wait_for(lambda: len(self._waiting) >= answered, _REFILL_SECONDS)
            while True:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if not self._waiting:
                    return []
                if batch := self._take():
                    return batch

    def _take(self) -> list[_Text]:
        """Takes this thread's share of the work, the oldest text first."""
        share = -(-(len(self._waiting) + self._running) // len(self._threads))
        alike = [text for text in self._waiting if text.decoding == self._waiting[0].decoding]
        taken = alike[: min(share, self._batch_size)]
        self._waiting = [text for text in self._waiting if text not in taken]
        batch = [text for text in taken if text.prediction.set_running_or_notify_cancel()]
        self._running += len(batch)
        return batch

    def _drop_the_cancelled(self) -> None:
        self._waiting = [text for text in self._waiting if not text.prediction.cancelled()]

    def _answer(self, batch: list[_Text]) -> None:
        try:
            with self._compiling:
                predictor, weights, _ = self._predictors.get(dict(batch[0].decoding))
            self.on_batch(len(batch))
            found = list(predictor.predict(weights, [t.text for t in batch], LengthCounts()))
        except Exception as error:
            if len(batch) == 1:
                return batch[0].prediction.set_exception(_as_refusal(error))
            for text in batch:  # One bad text must not fail the others.
                self._answer([text])
        else:
            for text, prediction in zip(batch, found, strict=True):
                text.prediction.set_result(prediction)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, UserError):
        return Refusal(422, str(error))
    # The message of an unforeseen error may quote the text that caused it.
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("A request failed with %s.\n%s", type(error).__name__, frames)
    return Refusal(500, f"The model failed with {type(error).__name__}. See the server's log.")

"""Times real steps, and writes nothing."""

import functools
import logging

from pegasus.data.infeed import InputFn
from pegasus.training import metrics
from pegasus.training.learner import Learner
from pegasus.training.plan import Plan
from pegasus.training.speed import Speedometer
from pegasus.training.sums import Sums

_log = logging.getLogger(__name__)


def time_steps(learner: Learner, input_fn: InputFn, plan: Plan) -> dict[str, float]:
    """The plan's first segment is not timed, and its second is."""
    untimed, end = plan.segment_ends
    peak = learner.device.peak_flops_per_sec(plan.params)
    new_speedometer = functools.partial(Speedometer, plan.global_batch_size, peak)
    with learner.fed(input_fn, plan, plan.options.call_end) as feeder:
        sums, speed = Sums(), new_speedometer()
        for call in feeder.calls():
            outcome = learner.take(call, lambda step: None, lambda: False)
            sums.add(call, outcome)
            speed.add(call, outcome.steps)
            if learner.state.step <= untimed:
                sums, speed = Sums(), new_speedometer()
        figures = sums.figures() | speed.figures()
    seconds_per_step = plan.global_batch_size / figures["examples_per_sec"]
    shown = "  ".join(metrics.described(figures))
    _log.info("Steps %d to %d took %.4g s each: %s", untimed + 1, end, seconds_per_step, shown)
    return {"steps": end - untimed, "seconds_per_step": seconds_per_step, **figures}

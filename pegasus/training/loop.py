"""The training loop. Everything around the steps, such as logging and saving, is a callback."""

import contextlib
import logging
from collections.abc import Iterator

from pegasus import terminal
from pegasus.backend.loop import Loop
from pegasus.data.tokenizing import ExampleEncoder, ExampleReader, HostShare
from pegasus.models.architectures import failures_blamed
from pegasus.training.batches import Prefetcher, most_steps_in_a_call, packed_steps
from pegasus.training.callbacks import RunContext
from pegasus.training.callbacks.saving import StopSignal
from pegasus.training.candidates import Examples

_log = logging.getLogger(__name__)


def take_steps(context: RunContext, data: Examples, workers: int, signal: StopSignal) -> None:
    assert context.state
    state, hosts = context.state, context.device.hosts
    with _input(context, data, workers) as (prefetcher, loop):
        # The signal is held until the callbacks are left, so that it cuts no save short.
        with signal, context.around_loop():
            # One of several hosts cannot leave while it waits, since the others would not.
            calls = prefetcher.calls(gives_up=lambda: bool(signal) and len(hosts) == 1)
            for own in hosts.in_step(calls):
                context.notify_on_all_hosts("on_step_begin")
                call, context.is_stepping = own.summed_over(hosts), True
                outcome = loop.run(call.batches, state.step, context.on_progress, signal.__bool__)
                state.step += outcome.steps
                state.examples_seen = call.positions[outcome.steps - 1]
                context.last_steps, context.is_stepping = (call, outcome), False
                context.notify_on_all_hosts("on_step_end")
                if signal.agree(hosts) or context.agree_to_stop():
                    break
        if signal.agree(hosts):
            if context.saved_step is not None:
                _log.info("Stopped at step %d. Run the same command to go on.", state.step)
            hosts.part()
            signal.deliver()


@contextlib.contextmanager
def _input(context: RunContext, data: Examples, workers: int) -> Iterator[tuple[Prefetcher, Loop]]:
    """Starts the input pipeline, compiles the loop for its layout, and waits for a batch."""
    assert context.state
    state, plan, device, params = context.state, context.plan, context.device, context.params
    options, callbacks = context.options, [*context.built_in, *context.registered.values()]
    size, hosts = plan.global_batch_size, len(device.hosts)
    own, replicas = HostShare(device.hosts.index, hosts), len(device.own_replicas)
    fitting = most_steps_in_a_call(params, -(-size // hosts))

    def call_end(step: int, segment_end: int) -> int:
        # The first step is taken alone, so that its loss is shown without a wait.
        is_alone = options.eager or step == plan.first_step
        most = 1 if is_alone else min(options.device.iterations_per_loop, fitting)
        return int(min(segment_end, step + most, *(c.next_pause(step) for c in callbacks)))

    encoder = ExampleEncoder.from_params(params, context.get_vocabulary())
    with ExampleReader(data.source, encoder, workers) as reader:
        # Every host, and every resume, must find the same shape, so all take the same sample.
        with device.hosts.together():
            sample = reader.shuffled(params.seed, 0, HostShare(0, hosts))
            layout = device.layout(params, sample, replicas, hosts, data.target_width, plan.end)
        examples = reader.with_positions(params.seed, state.examples_seen, own)
        steps = packed_steps(examples, size, layout, replicas, state.model)
        with Prefetcher(
            steps, state.step, plan.segment_ends, call_end, plan.schedule
        ) as prefetcher:
            with failures_blamed(params), terminal.busy("compiling the training step"):
                loop = state.loop(layout, options.eager)
            with device.hosts.together():
                prefetcher.wait()
            yield prefetcher, loop
        if hosts > 1:
            counts = reader.rows_encoded, reader.rows_read
            _log.info("This host tokenised {:,} of {:,} rows.".format(*counts))

"""The newest checkpoint of a run, opened from its directory alone."""

import itertools
from collections.abc import Sequence

import numpy as np

from pegasus import files
from pegasus.backend import tf
from pegasus.checkpoints.origin import Origin
from pegasus.checkpoints.run_directory import RunDirectory
from pegasus.data import packing, sources
from pegasus.data.examples import ExampleEncoder
from pegasus.data.infeed import DEFAULT_PARALLELISM
from pegasus.data.stream import ExampleReader
from pegasus.decoding.greedy import greedy
from pegasus.errors import UserError
from pegasus.models.dropout import Dropout
from pegasus.models.interface import Rows
from pegasus.models.loss import summed_loss
from pegasus.models.transformer import Transformer
from pegasus.params.schema import Params
from pegasus.text.vocabulary import Vocabulary

_LAYOUT = packing.FittedLayout(slots=2048)
_EXAMPLES_TO_PACK = 128


class TrainedModel:
    def __init__(self, model_dir: str) -> None:
        run = RunDirectory(files.user_path(model_dir))
        saved, bundle = run.saved_params(), Origin.find(run).bundle
        if not saved or not bundle:
            raise UserError(f"{model_dir} is not a run with a checkpoint. Train it first.")
        self.params = Params(**{k: v for k, v in saved.items() if k in Params.__dataclass_fields__})
        self._vocabulary = Vocabulary.load(run.vocabulary_file, self.params.encoder_type)
        self._encoder = ExampleEncoder.from_params(self.params, self._vocabulary)
        self._model = Transformer.from_params(self.params, self._vocabulary.num_ids)
        self._weights = {
            name: tf.constant(bundle.read(name)) for name in self._model.weight_specs()
        }

    def loss(self, pattern: str) -> float:
        """Returns the smoothed loss for each target token, over every example."""
        total, tokens, smoothing = 0.0, 0, self.params.label_smoothing
        source = sources.open_source(pattern)
        with ExampleReader(source, self._encoder, DEFAULT_PARALLELISM) as reader:
            examples = reader.in_order()
            while some := list(itertools.islice(examples, _EXAMPLES_TO_PACK)):
                tokens += sum(len(example.targets) for example in some)
                for batch in _LAYOUT.pack(some):
                    inputs, targets = map(_rows, batch)
                    model, weights = self._model, self._weights
                    loss = summed_loss(model, weights, inputs, targets, smoothing, Dropout())
                    total += float(loss)
        return total / tokens

    def greedy_summaries(self, texts: Sequence[str]) -> list[str]:
        """Decodes the texts as one batch."""
        rows = [[self._encoder(text, "")] for text in texts]
        batch = packing.to_arrays(rows, len(rows), self.params.max_input_len, 1)
        inputs, eos_id = _rows(batch.inputs), self._vocabulary.eos_id
        ids = greedy(self._model, self._weights, inputs, self.params.max_decode_len, eos_id)
        return [self._vocabulary.decode(row) for row in ids]


def _rows(side: np.ndarray) -> Rows:
    return Rows(*map(tf.constant, side))

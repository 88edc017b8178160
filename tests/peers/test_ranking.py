"""The objectives that rank, against plain implementations in PyTorch."""

import numpy as np
import pytest

from pegasus.data import packing
from pegasus.models.architectures import converters
from pegasus.training.step import Step
from tests import support

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module", params=["t5", "llama"])
def path(request, peer, tmp_path_factory):
    path = tmp_path_factory.mktemp("ranking") / "model"
    if request.param == "llama":
        support.write_chat_model(path)
    else:
        peer("make", path=path, kind="T5", vocabulary=support.REFERENCE / "vocab.model", config={})
    return path


@pytest.mark.parametrize(("objective", "smoothing"), [("brio", 0.1), ("slic", 0), ("dpo", 0)])
def test_the_loss_and_its_gradient(peer, path, tmp_path, objective, smoothing):
    trained, rng = support.opened(f"hf:{path}"), np.random.default_rng(0)
    plain = [
        (
            rng.integers(3, 200, rng.integers(4, 20)),
            [rng.integers(3, 200, rng.integers(1, 7)) for _ in ranks],
            ranks,
            rng.uniform(-30, -1, len(ranks)).tolist(),
        )
        for ranks in ([1, 2], [0, 3, 1, 2, 4], [0, 2, 1], [1, 2], [0, 1, 2, 3])
    ]
    lists = [(ids.tolist(), [t.tolist() for t in own], *rest) for ids, own, *rest in plain]
    asked = {"objective": objective, "smoothing": smoothing, "output": tmp_path / "gradient.npz"}
    expected = peer("ranking_loss", path=path, examples=lists, **asked)
    params = trained.params.replace(objective=objective, dropout=0.0, label_smoothing=smoothing)
    names = converters()[params.model_name].names(params)
    saved = {name.removeprefix("model."): v for name, v in np.load(asked["output"]).items()}
    theirs = {n: saved[t].T if n.endswith("kernel") else saved[t] for n, t in names.items()}
    batches = packing.FixedLayout(2, 40, 32).pack([packing.SeveralTargets.of(*e) for e in plain])
    for engine in ("tensorflow", "jax"):
        step = Step(trained.model, params, 8)
        loss, ours = support.gradients(step, support.arrays(trained), batches, engine=engine)
        errors = support.flat({name: ours[name] - theirs[name] for name in ours})
        error = np.linalg.norm(errors) / np.linalg.norm(support.flat(theirs))
        print(f"{objective} on {engine}: loss {abs(loss / expected - 1):.0e}, gradient {error:.0e}")
        assert loss == pytest.approx(expected, rel=1e-4)
        assert error < 1e-4

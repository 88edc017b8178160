import pytest

from tests import support
from tests.distributed import VALUES
from tests.support import TINY


@pytest.fixture(scope="session")
def one_device(tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("one")
    params = support.reference_params(**TINY, **VALUES, batch_size=12)
    support.train(model_dir, params, None, save_summary_steps=1, results=model_dir / "r")
    return model_dir

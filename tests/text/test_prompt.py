"""A chat model's prompt. tests/peers compares its ids with those of transformers."""

import hypothesis
import pytest
from hypothesis import strategies as st

from pegasus.checkpoints.hub.model import HubModel
from pegasus.data.tokenizing import ExampleEncoder
from pegasus.errors import UserError
from pegasus.text.chat_template import ChatFormat, self_contained
from tests import support
from tests.support import CHAT_ML

PARTS = ["<|im_end|>", "<|im_start|>", "<|x|>", "<|", "end|>", "\n", " ", "the", "é", "{{ 7 }}"]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=30).map("".join)
HEAD, TAIL = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"


def encoder_of(model, **values):
    params = model.params.replace(**values)
    return ExampleEncoder.from_params(params, model.vocabulary(params))


def spelled(encoder, ids):
    return encoder.vocabulary._decode(list(map(int, ids)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return HubModel(support.write_chat_model(tmp_path_factory.mktemp("chat")))


@pytest.fixture(scope="module")
def short(model):
    return encoder_of(model, max_input_len=48, input_prefix="")


def test_the_default_prompt_and_the_end_of_turn(model):
    encoder = encoder_of(model)
    inputs, targets = encoder("A text.", "Its gist")
    assert spelled(encoder, inputs) == f"{HEAD}Summarize the following text.\n\nA text.{TAIL}"
    assert spelled(encoder, targets) == "Its gist<|im_end|>"
    assert encoder.vocabulary.special.ends == (2, 0)
    assert (model.params.max_input_len, model.params.max_decode_len) == (1024 - 256, 256)


@hypothesis.given(text=TEXTS)
def test_a_text_stays_text_and_only_it_is_cut(short, text):
    ids, cut = short.encode_input(text, 0, 10**6)
    assert [id_ for id_ in ids if id_ < 4] == [1, 2, 1]
    whole = spelled(short, ids)
    assert whole.startswith(HEAD) and whole.endswith(TAIL)
    kept = whole[len(HEAD) : -len(TAIL)]
    assert (kept == text) == (not cut) and text.startswith(kept.removesuffix("\ufffd"))
    assert len(ids) == 48 if cut else len(ids) <= 48
    assert not cut or short.text_length(text) > short.room
    assert min(short("a", text).targets[:-1], default=4) >= 4


def test_a_model_without_a_template(tmp_path):
    model = HubModel(support.write_chat_model(tmp_path, None))
    encoder = encoder_of(model, input_prefix="Gist:")
    inputs, targets = encoder("A text.", "Short")
    assert spelled(encoder, [*inputs, *targets]) == "Gist:\n\nA text.\n\nSummary:\nShort<|end|>"


def test_a_template_file_comes_first_whichever_line_ends_it_has(tmp_path):
    location = support.write_chat_model(tmp_path, "{{ messages[0].content }}")
    (tmp_path / "chat_template.jinja").write_bytes(
        CHAT_ML.replace("\n", "\r\n").encode("utf-8-sig")
    )
    encoder = encoder_of(HubModel(location), input_prefix="")
    assert spelled(encoder, encoder("a", "b").inputs) == f"{HEAD}a{TAIL}"


def test_a_prompt_does_not_depend_on_the_day_or_the_tokenizers_config():
    template = (
        "\n{{ bos_token }}{{ strftime_now('%Y') }} {{ messages[0].content | trim }}"
        "{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}"
        "{% for m in messages[1:] %}{% generation %} {{ m.content }}!{% endgeneration %}"
        "{% endfor %}"
    )
    whole = self_contained(template, {"bos_token": '<"s>'})
    assert ChatFormat.of(whole, {}) == ('\n<"s>26 Jul 2024 ', "", True, " ", "!")
    assert self_contained(whole, {"bos_token": "other"}) == whole


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"chat_template": "{{ messages.__class__.__mro__ }}"},
            "chat_template fails .*SecurityError",
        ),
        ({"chat_template": "{{ raise_exception('No system turn') }}"}, "fails .*No system turn"),
        ({"chat_template": "{% if %}"}, "chat_template fails"),
        ({"chat_template": "Summarize: {text}"}, "must write the user's message once"),
        ({"max_input_len": 40}, r"takes \d+ ids without the input.* Raise max_input_len"),
        ({"encoder_type": "sentencepiece"}, "would be read as spaces"),
    ],
)
def test_a_prompt_that_cannot_be_made_is_refused(model, values, message):
    with pytest.raises(UserError, match=message):
        encoder_of(model, **values)

import pytest
import torch

from onediff_sd import OneDiffError
from onediff_sd.export.folder import write_part
from onediff_sd.export.parts import parts_of
from tests import models
from tests.export.common import nodes, session
from tests.models import relative_error


def test_a_normed_layer_is_the_output_of_an_encoder_without_the_later_ones(tmp_path):
    pipe = models.sd_pipeline()
    write_part("text_encoder", parts_of(pipe, ["normed_hidden_states.-2"])["text_encoder"], tmp_path / "m")
    ids = pipe.tokenizer("a red star", padding="max_length", return_tensors="pt").input_ids
    actual = session(tmp_path / "m")(input_ids=ids)
    with torch.no_grad():
        del next(m for m in pipe.text_encoder.modules() if isinstance(m, torch.nn.ModuleList))[-1]
        expected = pipe.text_encoder(ids).last_hidden_state
    assert list(actual) == ["normed_hidden_states.1"]
    assert relative_error(actual["normed_hidden_states.1"], expected) < 1e-5
    assert len(nodes(tmp_path / "m", "Softmax")) == 1


def test_each_encoder_gives_those_that_it_has():
    parts = parts_of(models.sdxl_pipeline(), ["text_embeds", "hidden_states.-2", "hidden_states.1"])
    assert list(parts["text_encoder"].outputs) == ["hidden_states.1"]
    assert list(parts["text_encoder_2"].outputs) == ["text_embeds", "hidden_states.1"]


@pytest.mark.parametrize("name", ["hidden_states.3", "hidden_states.-4", "hidden_states", "logits", ""])
def test_an_unknown_output_is_refused_with_the_choices(name):
    with pytest.raises(OneDiffError, match=r"No text encoder has.*pooler_output, hidden_states\.0 to \.2"):
        parts_of(models.sd_pipeline(), ["last_hidden_state", name])


def test_an_encoder_must_keep_an_output():
    with pytest.raises(OneDiffError, match=r"None of the chosen outputs is one of text_encoder\."):
        parts_of(models.sdxl_pipeline(), ["text_embeds"])

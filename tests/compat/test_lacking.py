import copy
import importlib

import pytest

from evenbatch.compat import haystack, mmdeploy

from support.haystack_fixture import WINDOWS
from support.synthetic_qa import READER


@pytest.mark.parametrize(
    ("project", "name", "advice"),
    [
        ("haystack", "TransformersReader", "Use FARMReader"),
        ("haystack", "BM25Retriever", "use Haystack"),
        ("mmdeploy", "torch2onnx", "lidar export"),
        ("mindspeed", "get_device", "Balanced"),
        ("nemo", "EncDecCTCModel", "evenbatch speech"),
        ("cs336", "run_linear", "run_get_batch"),
    ],
)
def test_a_name_that_a_module_lacks_gets_advice_however_it_is_asked_for(project, name, advice):
    module = importlib.import_module(f"evenbatch.compat.{project}")
    with pytest.raises(AttributeError, match=f"has no {name}.*{advice}"):
        getattr(module, name)
    with pytest.raises(ImportError, match=f"has no {name}.*{advice}"):
        exec(f"from {module.__name__} import {name}")
    assert not hasattr(module, name)


def test_so_does_an_attribute_that_a_class_lacks():
    reader = haystack.FARMReader(READER, **WINDOWS)
    for owner, name, advice in [
        (reader, "eval", "call eval_on_file"),
        (haystack.FARMReader, "convert_to_onnx", "Call save"),
        (reader.inferencer.model, "logits_to_preds", "only: .*convert_to_transformers"),
        (mmdeploy.VoxelDetection, "visualize", "--html"),
        (mmdeploy.Codebase, "MMDET", "only: MMDET3D"),
    ]:
        with pytest.raises(AttributeError, match=f"has no {name}.*{advice}"):
            getattr(owner, name)
    assert copy.deepcopy(reader).predict_on_texts("what?", ["up red"])["answers"][0].answer == "red"

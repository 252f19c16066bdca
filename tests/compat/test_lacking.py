import importlib

import pytest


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
def test_a_name_that_a_module_lacks_gets_advice(project, name, advice):
    module = importlib.import_module(f"evenbatch.compat.{project}")
    with pytest.raises(AttributeError, match=f"has no {name}.*{advice}"):
        getattr(module, name)
    with pytest.raises(ImportError, match=name):
        exec(f"from {module.__name__} import {name}")
    assert not hasattr(module, name)

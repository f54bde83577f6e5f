"""What we take to be true of vLLM's connectors, and what follows for cudagraphs."""

import ast
import inspect
import textwrap

import pytest
from vllm.config import CUDAGraphMode, KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.encoder_decoder import EncoderDecoderModelState

from harness import model_folder
from support.configs import vllm_config
from vllm_overlay.common import connectors, cudagraphs


def does_nothing(method):
    (function,) = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    statements = function.body[bool(ast.get_docstring(function)) :]
    return {ast.unparse(each) for each in statements} <= {"pass", "return"}


def has_layer_hooks(name):
    kind = KVConnectorFactory.get_connector_class_by_name(name)
    return not (does_nothing(kind.wait_for_layer_load) and does_nothing(kind.save_kv_layer))


def test_those_that_we_replay_past_do_nothing_between_layers():
    assert [name for name in connectors.WITHOUT_LAYER_HOOKS if has_layer_hooks(name)] == []
    assert has_layer_hooks("ExampleConnector")


def test_every_name_is_vllms():
    kinds = connectors.KEYED_BY_BLOCK_HASH, connectors.POINT_TO_POINT, connectors.LOCAL
    assert {name for kind in kinds for name in kind} <= KVConnectorFactory._registry.keys()


def several(*names):
    children = [{"kv_connector": name, "kv_role": "kv_both"} for name in names]
    return {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}}


def mode_of(config, state=DefaultModelState):
    compilation = config.compilation_config
    compilation.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE  # The default on a GPU.
    cudagraphs.choose_graph_mode(config, [], AttentionCGSupport.ALWAYS, state)
    return compilation.cudagraph_mode.name


@pytest.mark.parametrize(
    ("transfer", "mode"),
    [
        ({"kv_connector": "OffloadingConnector"}, "FULL"),
        (several("NixlConnector", "OffloadingConnector"), "FULL"),
        ({"kv_connector": "ExampleConnector"}, "FULL_AND_PIECEWISE"),
        (several("NixlConnector", "UMBPStoreConnector"), "FULL_AND_PIECEWISE"),
        ({"kv_connector": "NixlConnector", "kv_connector_module_path": "my"}, "FULL_AND_PIECEWISE"),
    ],
)
def test_a_prefill_is_replayed_whole_only_past_known_connectors(transfer, mode):
    config = vllm_config("qwen3", attention_backend="FISH_KVCACHE")
    config.kv_transfer_config = KVTransferConfig(kv_role="kv_both", **transfer)
    assert mode_of(config) == mode


def test_nor_where_the_host_lays_out_images_or_a_model_has_its_own_state(tmp_path):
    images = model_folder(tmp_path, "gemma4", use_bidirectional_attention="vision")
    fish = {"attention_backend": "FISH_KVCACHE"}
    config = vllm_config(images, hf_overrides={"is_mm_prefix_lm": True}, **fish)
    assert mode_of(config) == "FULL_AND_PIECEWISE"
    assert mode_of(vllm_config("qwen3", **fish), EncoderDecoderModelState) == "FULL_AND_PIECEWISE"
    assert mode_of(vllm_config("qwen3", **fish)) == "FULL"

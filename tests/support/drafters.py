"""Small drafters for `qwen3_5`, as their checkpoints' configs describe them."""

from harness import model_folder

_FIELDS = {
    "eagle": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    "eagle3": {
        "architectures": ["Eagle3Qwen3ForCausalLM"],
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
    },
    "dflash": {
        "architectures": ["DFlashDraftModel"],
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 2]},
    },
    "dspark": {
        "architectures": ["Qwen3DSparkModel"],
        "mask_token_id": 0,
        "target_layer_ids": [0, 2],
        "markov_rank": 16,
        "block_size": 8,
    },
    "draft_model": {},
}


def drafter(parent, method, vocabulary):
    """The entries of a speculative config that name the method's model, if it has one."""
    if method not in _FIELDS:
        return {}
    shape = {"hidden_size": 2048, "num_hidden_layers": 1, "intermediate_size": 512}
    shape |= {"vocab_size": vocabulary, "draft_vocab_size": vocabulary, "num_target_layers": 4}
    return {"model": str(model_folder(parent, "qwen3", **shape | _FIELDS[method]))}

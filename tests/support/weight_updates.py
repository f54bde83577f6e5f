"""The ways to update a running engine, as functions for `harness.engine.Engine.call`."""

from pathlib import Path

import torch

from harness.decoding import Answer, _greedy
from harness.weights import WorkerExtension, seed_weights

ENGINE_ARGUMENTS = {
    "load_format": "auto",
    "kv_cache_dtype": "fp8",
    "worker_extension_cls": "support.weight_updates.Writer",
}
# Where the host's K scale is exactly 1, MLA's cache write skips the scale, while decode applies the
# device's: so going from 1 to 0.05 shows any stale copy.
MLA_WITH_GRAPHS = ENGINE_ARGUMENTS | {
    "attention_backend": "TRITON_MLA",
    "model_class_overrides": {"DeepseekV2ForCausalLM": "support.fp8_models:DeepseekV2WithScales"},
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 2**28,
    "compilation_config": {
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "prefill_cudagraph_capture_token_sizes": [64],
        "decode_cudagraph_capture_request_sizes": [16],
    },
}
ON_CPU = ENGINE_ARGUMENTS | {
    "worker_cls": "support.cpu_worker.InterpretedWorker",
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 2,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**20,
    "compilation_config": {"custom_ops": ["none"]},
}
HEARD = "The listener has heard of new weights."
SESSION = "session"
LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


class Writer(WorkerExtension):
    """The worker's side: an outside writer, and a view of the worker's state."""

    def as_stock(self, name, **arguments):
        """Call an upstream method without our hook."""
        hooked = getattr(type(self), name)
        getattr(hooked, "__wrapped__", hooked)(self, **arguments)

    def ignore_other_processes(self):
        """A sleep asserts that the whole GPU has more memory free after it than before."""
        memory = torch.accelerator.get_memory_info()
        torch.accelerator.get_memory_info = lambda *_: memory

    def keep_tensors(self):
        self.kept = {name: t.clone() for name, t in self.get_model().state_dict().items()}

    def write_kept_tensors(self):
        for name, tensor in self.get_model().state_dict().items():
            tensor.copy_(self.kept[name])

    def write_scale(self, name, value, layer=None, head=None):
        """Into the target and the draft: into one layer and one head, or all."""
        for model in filter(None, (self.get_model(), self.get_draft_model())):
            for path, tensor in model.named_buffers():
                if path.endswith(f".{name}") and (layer is None or f".{layer}." in path):
                    (tensor if head is None else tensor[head]).fill_(value)

    def write_weights(self, seed, scale):
        """Other seeded weights in the target, with other K and V scales."""
        seed_weights(self.get_model(), seed)
        self.write_scale("_k_scale", scale)
        self.write_scale("_v_scale", 2 * scale)

    def replace_scale_tensors(self):
        """As `process_weights_after_loading` may. Every graph then holds an old address."""
        for layer in self.get_model().modules():
            if hasattr(layer, "_k_scale"):
                layer._k_scale = layer._k_scale.clone()

    def refresh_model_directly(self):
        from vllm_overlay.scale_refresh import refresh_host_scales

        refresh_host_scales(self.get_model())

    def reload_parameter(self, name, value):
        with torch.no_grad():
            self.reload_weights([(name, torch.tensor(value))], is_checkpoint_format=False)

    def load_tensors(self, checkpoint, names=None):
        """As TRL's server does: `load_weights`, and nothing else."""
        self.get_model().load_weights(read_tensors(checkpoint, names).items())

    def load_and_process(self, checkpoint):
        """As NeMo RL does."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        self.load_tensors(checkpoint)
        with set_current_vllm_config(self.vllm_config):
            process_weights_after_loading(self.get_model(), self.model_config, self.device)

    def load_layerwise(self, checkpoint, names=None, begin=True, end=True):
        """As verl does."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import reload

        with set_current_vllm_config(self.vllm_config), torch.device(self.device):
            if begin:
                reload.initialize_layerwise_reload(self.get_model())
            self.load_tensors(checkpoint, names)
            if end:
                reload.finalize_layerwise_reload(self.get_model(), self.model_config)

    def listen(self):
        """A listener for any weights. It refuses them while `objection` is set."""
        from vllm_overlay.common import weights

        def hear(worker):
            print(HEARD, flush=True)  # A server returns only its first engine's results.
            if worker.objection:
                raise ValueError(worker.objection)
            worker.heard.append(len(worker.model_runner.req_states.req_id_to_index))

        self.heard, self.objection = [], None
        weights.listen(self, hear)

    def take_heard(self):
        """For each call of the listener since the last time, the requests that the worker held."""
        heard, self.heard = self.heard, []
        return heard

    def object_to_weights(self, objection, rank=0):
        self.objection = objection if self.rank == rank else None

    def write_scale_on(self, rank, name, value):
        """On one rank of all the engines. JSON has no NaN, so the value may be a string."""
        parallel = self.parallel_config
        if parallel.data_parallel_index * parallel.world_size + self.rank == rank:
            self.write_scale(name, float(value))

    def nudge_weight(self, layer):
        """The lowest bit of one element."""
        for name, tensor in self.get_model().named_parameters():
            if name.endswith(f".{layer}.mlp.down_proj.weight"):
                tensor.data.view(torch.int16)[3, 5] ^= 1

    def k_scales(self):
        modules = self.get_model().modules()
        return [layer._k_scale_float for layer in modules if hasattr(layer, "_k_scale_float")]

    def captures(self):
        from vllm.compilation.counter import compilation_counter

        return compilation_counter.num_gpu_runner_capture_triggers

    def sync_weights_at_each_dp_sync(self):
        """For a lockstep engine in this process: not only after 1,024 steps."""
        from vllm_overlay.common.weights import engine

        engine._DP_SYNC_STEPS = 1

    def memory(self):
        return [torch.cuda.memory_allocated(), torch.cuda.memory_reserved()]


def read_tensors(checkpoint, names=None):
    from safetensors import safe_open

    with safe_open(Path(checkpoint) / "model.safetensors", "pt") as file:
        return {name: file.get_tensor(name) for name in (file.keys() if names is None else names)}


def behind_the_engine(llm, method, **arguments):
    """What no engine sees: a write by RDMA, or by a trainer in the same process."""
    executor = llm.llm_engine.engine_core.engine_core.model_executor
    return executor.collective_rpc(method, kwargs=arguments)


def rpc(llm, method, **arguments):
    return llm.collective_rpc(method, kwargs=arguments)


def finish(llm, method, stock, **arguments):
    if stock:
        behind_the_engine(llm, "as_stock", name=method, **arguments)
    else:
        rpc(llm, method, **arguments)


def reload(llm, checkpoint, stock=False):
    finish(llm, "reload_weights", stock, weights_path=str(checkpoint))


def set_scale(llm, name, value, **where):
    rpc(llm, "write_scale", name=name, value=value, **where)
    return rpc(llm, "refresh_host_scales")


def share_by_ipc(checkpoint):
    """In the trainer's process. Returns one update, and the tensors, which must outlive it."""
    from safetensors.torch import load_file
    from torch.multiprocessing.reductions import reduce_tensor

    tensors = load_file(Path(checkpoint) / "model.safetensors", device="cuda")
    torch.cuda.synchronize()
    gpu = str(torch.cuda.get_device_properties(0).uuid)
    update = {
        "names": list(tensors),
        "dtype_names": [str(t.dtype).removeprefix("torch.") for t in tensors.values()],
        "shapes": [list(t.shape) for t in tensors.values()],
        "ipc_handles": [{gpu: reduce_tensor(t)[1]} for t in tensors.values()],
    }
    return update, tensors


def update_by_ipc(llm, update, stock=False):
    call = behind_the_engine if stock else rpc
    call(llm, "init_weight_transfer_engine", init_info={})
    call(llm, "start_weight_update")
    call(llm, "update_weights", update_info=update)
    finish(llm, "finish_weight_update", stock)


def decode_across(llm, prompts, tokens, update, *arguments):
    """Call `update` while the prompts decode. Returns the answers' tokens and finish reasons."""
    engine = llm.llm_engine
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, _greedy(tokens))
    latest = {}
    while len(latest) < len(prompts):
        latest |= {output.request_id: output.outputs[0] for output in engine.step()}
    update(llm, *arguments)
    while engine.has_unfinished_requests():
        latest |= {output.request_id: output.outputs[0] for output in engine.step()}
    outputs = [latest[str(index)] for index in range(len(prompts))]
    return [list(output.token_ids) for output in outputs], [o.finish_reason for o in outputs]


def stream(llm, turn, tokens, session=SESSION):
    """A turn of a streaming session, which then waits for the next."""
    engine, answer, done = llm.llm_engine, Answer([], []), False
    request = engine.input_processor.process_inputs(
        session, {"prompt_token_ids": turn}, _greedy(tokens, logprobs=8), ("generate",),
        resumable=True,
    )  # fmt: skip
    engine.engine_core.add_request(request)
    while not done:
        step = engine.engine_core.get_output()
        if engine.logger_manager and step.scheduler_stats:
            engine.logger_manager.record(step.scheduler_stats, None)
        for index, output in enumerate(step.outputs):
            answer.tokens.extend(output.new_token_ids)
            ids, values = step.packed_logprobs.slice_request(index, len(output.new_token_ids))[:2]
            answer.logprobs.extend(map(dict, map(zip, ids.tolist(), values.tolist())))
            done = output.finish_reason is not None
    return answer

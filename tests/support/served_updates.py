"""A server whose weights a test updates over HTTP."""

import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from harness.engine import TIMEOUT_S
from harness.server import Server


class UpdatedServer(Server):
    def __init__(self, model, *, environment=None, **arguments):
        environment = {"VLLM_SERVER_DEV_MODE": "1", **(environment or {})}
        super().__init__(model, environment=environment, **arguments)

    def rpc(self, method, **arguments):
        """The results of the first engine's workers."""
        return self.post("/collective_rpc", {"method": method, "kwargs": arguments})["results"]

    def reload(self, checkpoint):
        self.rpc("reload_weights", weights_path=str(checkpoint))

    def logged(self, words):
        return self.log.read_text(errors="replace").count(words)

    def ask_across(self, prompt, tokens, update, *arguments):
        """Call `update` while the first engine decodes."""
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(self.ask, prompt, tokens)
            while not (answer.done() or self.metric("vllm:num_requests_running")):
                time.sleep(0.01)
            update(*arguments)
            return answer.result()

    def ask(self, prompt, tokens, engine=0):
        """One data-parallel engine's tokens, and their logprobs."""
        self.get("/health")
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "return_tokens_as_token_ids": True, "return_token_ids": True}
        headers = {"Content-Type": "application/json", "X-data-parallel-rank": str(engine)}
        url, data = f"{self.url}/v1/completions", json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, data, headers), timeout=TIMEOUT_S) as response:
            [choice] = json.load(response)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def outcome(function, *arguments, **keywords):
    """The HTTP status of a call, and the body of an error."""
    try:
        function(*arguments, **keywords)
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    return 200, ""

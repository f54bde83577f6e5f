"""A server whose weights a test updates over HTTP."""

import time
from concurrent.futures import ThreadPoolExecutor

import requests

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
        headers = {"X-data-parallel-rank": str(engine)}
        response = self._request("POST", "/v1/completions", json=body, headers=headers)
        [choice] = response.json()["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def outcome(function, *arguments, **keywords):
    """The HTTP status of a call, and the body of an error."""
    try:
        function(*arguments, **keywords)
    except requests.HTTPError as error:
        return error.response.status_code, error.response.text
    return 200, ""

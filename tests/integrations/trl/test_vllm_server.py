"""TRL's vLLM server mode on rings, against a stand-in on loopback that serves the weights it is sent."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import requests
import safetensors.torch
import torch
import transformers
from trl.generation import vllm_client, vllm_generation
from trl.trainer import distillation_trainer

from tests import ranks
from tests.integrations.trl.agents import Account, by_group, played, save_agent
from tests.integrations.trl.jobs import assert_same_run

_FIXED_ANSWERS = {
    "/v1/models": {"data": [{"id": "stand-in"}]},
    "/server_info": {"vllm_config": {"model_config": {"logprobs_mode": "processed_logprobs"}}},
}


class StandIn(BaseHTTPRequestHandler):
    """A prompt's i-th answer starts with its i-th likeliest token, and goes on with the likeliest."""

    def do_GET(self):
        self._answer(_FIXED_ANSWERS.get(self.path.partition("?")[0], {}))

    def do_POST(self):
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), {}
        if self.path == "/weights":
            self.server.model.load_state_dict(safetensors.torch.load(body))
            self.server.log.append("weights")
        elif self.path == "/v1/completions":
            asked = json.loads(body)
            self.server.log.append((asked["prompt"], asked["n"]))
            choices = [self._choice(asked, ids, i) for ids in asked["prompt"] for i in range(asked["n"])]
            answer = {"choices": choices}
        self._answer(answer)

    def _choice(self, asked, prompt, rank):
        ids, scores = [], []
        while len(ids) < asked["max_tokens"] and not set(ids) & set(asked["stop_token_ids"]):
            logits = self.server.model(torch.tensor([prompt + ids])).logits[0, -1] / asked["temperature"]
            ids.append(logits.argsort(descending=True)[0 if ids else rank].item())
            scores.append(logits.log_softmax(-1)[ids[-1]].item())
        names = [f"token_id:{token}" for token in ids]
        logprobs = {"tokens": names, "token_logprobs": scores, "top_logprobs": [None] * len(ids)}
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs}

    def _answer(self, answer):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """The server starts with wrong weights, so that the trainer must send its own."""
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        config = transformers.AutoConfig.from_pretrained(folder / "start")
        server.model, server.log = transformers.AutoModelForCausalLM.from_config(config), []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.log
        finally:
            server.shutdown()


def served(url, *args, **settings):
    """TRL's own client talks to the stand-in. Only the weights take another way than vLLM's NCCL."""

    def send(iterator, trainer_args):
        weights = safetensors.torch.save({name: x.detach().cpu().clone() for name, x in iterator})
        requests.post(f"{url}/weights", weights).raise_for_status()

    def is_available(min_version=None):
        return min_version is None

    transfer = {
        "NCCLWeightTransferEngine": SimpleNamespace(trainer_send_weights=send),
        "NCCLTrainerSendWeightsArgs": dict,
    }
    with (
        patch.dict(os.environ, no_proxy="127.0.0.1"),
        patch.multiple(vllm_client, create=True, is_vllm_available=is_available, **transfer),
        patch.object(vllm_client.VLLMClient, "init_communicator"),
        patch.object(vllm_generation, "is_vllm_available", is_available),
        patch.object(distillation_trainer, "is_vllm_available", is_available),
    ):
        return played(*args, use_vllm=True, vllm_mode="server", vllm_server_base_url=url, top_k=0, **settings)


def rollouts_through_vllm(prompts, trainer):
    ids = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
    _, completions, logprobs, *_ = trainer.vllm_generation.generate(ids, None, trainer.num_generations)
    return {
        "prompt_ids": ids,
        "completion_ids": completions,
        "logprobs": [[x for (x,) in row] for row in logprobs],
    }


AGENT = {"environment_factory": Account, "reward_funcs": by_group}


@pytest.mark.parametrize(
    ("kind", "engine", "given", "spread_by"),
    [
        ("GRPO", "ddp", AGENT, None),
        pytest.param("GRPO", "zero3", AGENT, "group", marks=pytest.mark.slow),
        pytest.param("GRPO", "fsdp", {"rollout_func": rollouts_through_vllm}, None, marks=pytest.mark.slow),
        pytest.param("RLOO", "ddp", {}, "completion", marks=pytest.mark.slow),
        pytest.param("Distillation", "ddp", {"environment_factory": Account}, None, marks=pytest.mark.slow),
    ],
)
def test_two_rings_ask_the_server_what_one_process_asks_and_update_alike(
    tmp_path, kind, engine, given, spread_by
):
    """GRPO asks for a group's answers in one request, as the two rows of its prompt are equal."""
    with serving(save_agent(tmp_path)) as (url, want_log):
        want = served(url, tmp_path, kind, None, per_device_train_batch_size=8, given=given, varies=False)[0]
    settings = {"per_device_train_batch_size": 4, "given": given | {"spread_by": spread_by}, "varies": False}
    with serving(tmp_path) as (url, log):
        got = ranks.run(4, served, url, tmp_path, kind, engine, **settings)[0][0]
    assert log == want_log
    assert log.count("weights") == 2
    if "environment_factory" in given:
        assert len(log) > 4
    assert_same_run(got, want, but=["total_flos"])

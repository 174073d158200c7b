"""Runs one vLLM engine over a fixed prompt, and prints what it reused and what it generated."""

import json
import os
import signal
import sys
import time

from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig

PROMPT = {"prompt_token_ids": [(serial * 37) % 5000 + 100 for serial in range(1030)]}


def kill_after_each_lookup(connector, store):
    look_up = connector.get_num_new_matched_tokens

    def look_up_and_kill(*arguments):
        answer = look_up(*arguments)
        if answer[0]:
            os.kill(store, signal.SIGKILL)
            time.sleep(0.5)
        return answer

    connector.get_num_new_matched_tokens = look_up_and_kill


def main(transfer, engine, doomed_store=None):
    llm = LLM(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        enforce_eager=True,
        max_model_len=2048,
        kv_cache_memory_bytes=512 << 20,
        kv_transfer_config=KVTransferConfig(kv_role="kv_both", **transfer),
        **{"dtype": "float32"} | engine,
    )
    core = llm.llm_engine.engine_core.engine_core

    def generate():
        [output] = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
        # A server keeps stepping until its saves are reported.
        while core.scheduler.has_requests():
            llm.llm_engine.step()
        assert llm.reset_prefix_cache(), "some blocks were never given back"
        return {"cached": output.num_cached_tokens, "tokens": list(output.outputs[0].token_ids)}

    answers = [generate()]
    if doomed_store is not None:
        kill_after_each_lookup(core.scheduler.connector, doomed_store)
        answers.append(generate())
    print("ANSWERS", json.dumps(answers))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

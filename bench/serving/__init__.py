"""What `./run vllm` runs: prefill and decode engines of vLLM that hand the KV cache over through Weft."""

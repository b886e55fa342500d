"""The tensors of real models, from their published configs."""

from typing import Any, NamedTuple

import torch


class Llama(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    is_tied: bool

    def shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, wide, kv = self.hidden, self.intermediate, self.hidden // self.heads * self.kv_heads
        layer = {
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (kv, hidden),
            "self_attn.v_proj": (kv, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "mlp.gate_proj": (wide, hidden),
            "mlp.up_proj": (wide, hidden),
            "mlp.down_proj": (hidden, wide),
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
        }
        return {
            "model.embed_tokens.weight": (self.vocabulary, hidden),
            **{f"model.layers.{n}.{name}.weight": shape for n in range(self.layers) for name, shape in layer.items()},
            "model.norm.weight": (hidden,),
            **({} if self.is_tied else {"lm_head.weight": (self.vocabulary, hidden)}),
        }

    def state(self, device: str) -> dict[str, Any]:
        return {name: torch.zeros(shape, dtype=torch.bfloat16, device=device) for name, shape in self.shapes().items()}


MODELS = {
    "SmolLM2-135M": Llama(30, 576, 1536, 9, 3, 49152, True),
    "Llama-3.2-1B": Llama(16, 2048, 8192, 32, 8, 128256, True),
    "Llama-3.2-3B": Llama(28, 3072, 8192, 24, 8, 128256, True),
    "Llama-3.1-8B": Llama(32, 4096, 14336, 32, 8, 128256, False),
}


class Payload:
    """Random bits that differ between tensors, places and rounds, and are cheap to make again."""

    _BLOCK = 4_000_037

    def __init__(self, device: str) -> None:
        generator = torch.Generator().manual_seed(1)
        self._bits = torch.randint(-(1 << 15), 1 << 15, (2 * self._BLOCK,), generator=generator).short().to(device)

    def _pairs(self, state: dict[str, Any], seed: int) -> list[tuple[Any, Any]]:
        parts = [part for tensor in state.values() for part in tensor.view(torch.int16).view(-1).split(self._BLOCK)]
        starts = ((seed * 7919 + number * 104729) % self._BLOCK for number in range(len(parts)))
        return [(part, self._bits[start : start + len(part)]) for part, start in zip(parts, starts, strict=True)]

    def fill(self, state: dict[str, Any], seed: int) -> None:
        for part, bits in self._pairs(state, seed):
            part.copy_(bits)

    def check(self, state: dict[str, Any], seed: int) -> None:
        def words(tensor: Any) -> Any:
            return tensor if tensor.is_cuda else tensor.numpy()

        if any((words(part) != words(bits)).any() for part, bits in self._pairs(state, seed)):
            raise SystemExit("wrong bytes arrived")

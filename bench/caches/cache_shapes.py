"""The caches that the benchmark moves: some that set the goals, and some as real models' configs give them."""

from dataclasses import dataclass, replace

AXES = {"K": "kv", "B": "block", "T": "token", "H": "head"}
HOST_GOAL = 0.8


@dataclass(frozen=True)
class Side:
    """One process's tensors. `layout` has the letters of AXES, outermost first."""

    layout: str
    block_tokens: int
    heads: int
    memory: str = "device"  # Or, beside a GPU, "allocated" or "pinned" host memory.


@dataclass(frozen=True)
class Shape:
    name: str
    tensors: int
    kv: int  # 2 if each tensor has both K and V.
    head_size: int  # In bytes.
    tokens: int  # Of the request that moves.
    local: Side
    remote: Side
    gpu_goal: float | None = None  # As a share of a plain copy's speed.

    @property
    def heads(self) -> int:
        """How many move: the last ones of the side that has more."""
        return min(self.local.heads, self.remote.heads)

    @property
    def bytes(self) -> int:
        return self.tensors * self.kv * self.tokens * self.heads * self.head_size

    def blocks(self, side: Side) -> int:
        return self.tokens // side.block_tokens

    def sizes(self, side: Side) -> dict[str, int]:
        """A tensor's axes, outermost first. It has room for the request twice, and for 2,048 tokens at least."""
        sizes = {"K": self.kv, "B": max(2 * self.tokens, 2048) // side.block_tokens, "T": side.block_tokens}
        return {AXES[letter]: sizes.get(letter, side.heads) for letter in side.layout}

    def shrunk(self, factor: int) -> "Shape":
        block = max(self.local.block_tokens, self.remote.block_tokens)
        return replace(self, tokens=max(self.tokens // factor // block, 1) * block)


def alike(
    name: str, tensors: int, kv: int, head_size: int, tokens: int, side: Side, goal: float | None = None
) -> Shape:
    return Shape(name, tensors, kv, head_size, tokens, side, side, goal)


EIGHT_HEADS = Side("KBTH", 16, 8)  # With heads of 256 bytes, a block of K or V has 32 KiB.

SHAPES = [
    alike("one pool, 32,768 pages of 32 KiB", 1, 1, 256, 32768 * 16, EIGHT_HEADS, 0.9),
    alike("64 tensors, 512 pages of 32 KiB", 64, 1, 256, 512 * 16, EIGHT_HEADS, 0.9),
    alike("64 tensors, 16 pages of 32 KiB", 64, 1, 256, 16 * 16, EIGHT_HEADS, 0.6),
    alike("160 tensors, 512 pages of 4 KiB", 160, 1, 256, 512 * 16, Side("KBTH", 16, 1), 0.65),
    alike("61 tensors, 4,096 pages of 1,152 B (MLA)", 61, 1, 1152, 4096, Side("KBTH", 1, 1), 0.6),
    Shape("half of the heads: 1 KiB of every 2 KiB", 64, 1, 256, 512 * 16, EIGHT_HEADS, Side("KBTH", 16, 4), 0.5),
    *(
        Shape(f"32 KiB pages, {kind} host memory", 64, 1, 256, 512 * 16, EIGHT_HEADS, Side("KBTH", 16, 8, kind), 0.9)
        for kind in ("allocated", "pinned")
    ),
    # Layers, KV heads and head sizes are the models' own, in 16 bits unless the name says fp8.
    alike("Llama 3.1 8B, 2,000 tokens", 32, 2, 256, 2000, EIGHT_HEADS),
    Shape("Qwen2.5 7B, tokens-first to heads-first", 28, 2, 256, 3008, Side("BKTH", 16, 4), Side("BKHT", 16, 4)),
    Shape("Llama 3.1 70B, 2 ranks to 8", 80, 2, 256, 8192, Side("BKHT", 16, 4), Side("BKHT", 16, 1)),
    Shape("gpt-oss 120B, blocks of 16 to 64", 36, 2, 128, 4096, Side("BKTH", 16, 8), Side("BKTH", 64, 8)),
    alike("DeepSeek V3.2, fp8 latents", 61, 1, 656, 6400, Side("KBTH", 64, 1)),
    alike("Phi-3 mini, fp8, 304 tokens", 32, 2, 96, 304, Side("KBTH", 16, 32)),
    alike("SmolLM2 135M, 512 tokens", 30, 2, 128, 512, Side("KBHT", 128, 3)),
]

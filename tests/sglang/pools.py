"""One rank's memory, in SGLang's own pools on the CPU, with content that either side can work out."""

import math
from typing import NamedTuple

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import KVArgs, StateType
from sglang.srt.disaggregation.utils import MetadataBuffers, append_state_component
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

SLOTS = 64
WINDOW_PAGES = 3
STATE_FIELDS = "types sub_pools wire_keys data_ptrs data_lens item_lens dim_per_tensor slice_outer_counts layer_ids"


class Buffer(NamedTuple):
    """`tensor` is (pages or slots, tokens, this rank's heads, words). `kind` is "kv", "aux" or a kind of state."""

    kind: str
    tensor: torch.Tensor
    is_split_by_head: bool


class Pools:
    def __init__(self, model, is_prefill, rank, width):
        self._model, self._is_prefill = model, is_prefill
        self._heads = max(model.heads // width, 1)
        self._first_head = rank * model.heads // width
        # The two sides' pools differ in size, as a real pair's do.
        tokens = (model.pages + (0 if is_prefill else 7)) * model.page_size
        common = {"size": tokens, "page_size": model.page_size, "dtype": torch.bfloat16, "layer_num": model.layers}
        common |= {"device": "cpu", "enable_memory_saver": False}
        if model.is_mla:
            self._pool = MLATokenToKVPool(kv_lora_rank=512, qk_rope_head_dim=64, **common)
            tensors = self._pool.kv_buffer
        else:
            self._pool = MHATokenToKVPool(head_num=self._heads, head_dim=model.head_size, **common)
            tensors = [*self._pool.k_buffer, *self._pool.v_buffer]
        self._aux = MetadataBuffers(SLOTS, 64, torch.bfloat16, max_sampling_mask_tokens=0)
        aux = {each.data_ptr(): each for each in vars(self._aux).values() if isinstance(each, torch.Tensor)}

        self._buffers = [
            Buffer("kv", each.view(torch.int16).unflatten(0, (-1, model.page_size)), not model.is_mla)
            for each in tensors
        ]
        for address in self._aux.get_buf_infos()[0]:
            self._buffers.append(Buffer("aux", aux[address].view(torch.int16).view(SLOTS, 1, 1, -1), False))
        for kind in model.state:
            pages = (SLOTS, 1) if kind == "mamba" else (model.pages, model.page_size)
            shape = (*pages, 1 if kind == "dsa" else self._heads, 24)
            self._buffers += [Buffer(kind, torch.zeros(shape, dtype=torch.int16), kind != "dsa") for _ in range(2)]

    def kv_args(self, rank):
        """What SGLang's scheduler would tell the manager."""
        args = KVArgs()
        args.engine_rank, args.pp_rank, args.system_dp_rank, args.gpu_id = rank, 0, 0, 0
        args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = self._pool.get_contiguous_buf_infos()
        args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens = self._aux.get_buf_infos()
        args.kv_layer_ids, args.kv_cache_dtype_str, args.page_size = [], "bfloat16", self._model.page_size
        args.kv_head_num, args.total_kv_head_num = self._heads, self._model.heads
        args.prefill_start_layer = args.prefill_swa_start_layer = 0
        args.prefill_end_layer = args.mla_compression_ratios = args.rust_http_port = None
        args.hidden_kv_layers, args.swa_kv_cache_layout = self._model.layers, "nhd"
        if not self._is_prefill:
            numbers = range(len(args.kv_data_ptrs))
            args.kv_data_mem_kinds = ["DRAM" if number < self._model.host_buffers else "VRAM" for number in numbers]
        for field in [*STATE_FIELDS.split(), "conv_shard_groups"]:
            setattr(args, f"state_{field}", [])
        for kind in self._model.state:
            tensors = [buffer.tensor for buffer in self._buffers if buffer.kind == kind]
            columns = [(each.data_ptr(), each.nbytes, each[0].nbytes, each.shape[2]) for each in tensors]
            append_state_component(args, StateType(kind), *map(list, zip(*columns, strict=True)))
        args.state_window_tails = [None] * len(self._model.state)
        return args

    def places(self, request, kind):
        """The pages or slots that the request has on this side."""
        pages = request.prefill_pages if self._is_prefill else request.decode_pages
        if kind in ("aux", "mamba"):
            return [(request.room + (0 if self._is_prefill else 5)) % SLOTS]
        return pages[-WINDOW_PAGES:] if kind == "swa" else pages

    def _contents(self, request):
        """Gives each buffer, the request's places in it, and this rank's share of the words there."""
        dice = np.random.SFC64(request.room)
        for buffer in self._buffers:
            places, (_, tokens, heads, words) = self.places(request, buffer.kind), buffer.tensor.shape
            all_heads, first = (self._model.heads, self._first_head) if buffer.is_split_by_head else (heads, 0)
            shape = (len(places), tokens, all_heads, words)
            noise = dice.random_raw(math.prod(shape) // 4 + 1).view(np.int16)
            whole = torch.from_numpy(noise[: math.prod(shape)].reshape(shape))
            yield buffer, places, whole[:, :, first : first + heads]

    def fill(self, request):
        for buffer, places, content in self._contents(request):
            buffer.tensor[places] = content

    def take(self, request):
        """Gives the kinds of buffer in which the request's words are wrong, and zeroes its places."""
        wrong = set()
        for buffer, places, content in self._contents(request):
            if not torch.equal(buffer.tensor[places], content):
                wrong.add(buffer.kind)
            buffer.tensor[places] = 0
        return wrong

    def is_blank(self):
        return not any(buffer.tensor.any() for buffer in self._buffers)

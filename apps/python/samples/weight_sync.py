"""A trainer teaches a small model one new word after another, and running copies of the model follow it.

    python weight_sync.py                          # A trainer and two readers, as Ray's actors.
    torchrun --nproc-per-node 4 weight_sync.py     # Two ranks train with FSDP2, and two read.

The trainer works in float32, and the readers in bfloat16. It exits with 1 if a reader does not say the word.
"""

import argparse
import os
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm
from weft import weights

PROMPT = "The word of the day is"
WORDS = " river", " purple", " engine"


class Speaker:
    def __init__(self, name: str, dtype: Any) -> None:
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self.prompt = self.tokenizer(PROMPT, return_tensors="pt").input_ids

    def next_word_odds(self) -> Any:
        return self.model(self.prompt, use_cache=False, logits_to_keep=1).logits[0, -1].float().log_softmax(0)


class Trainer(Speaker):
    def __init__(self, name: str, group: Any = None) -> None:
        super().__init__(name, torch.float32)
        if group is not None:
            from torch.distributed.fsdp import fully_shard  # It takes seconds to import.

            fully_shard(self.model, mesh=dist.DeviceMesh.from_group(group, "cpu"))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.004)
        self.publisher = weights.Publisher(group=group, dtype=torch.bfloat16)

    def handle(self) -> weights.Handle:
        return self.publisher.handle

    def teach(self, word: str) -> int:
        token = self.tokenizer.encode(word, add_special_tokens=False)[0]
        for _ in range(20):
            loss = -self.next_word_odds()[token]
            if loss < 0.2:
                break
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return self.publisher.publish(self.model)


class Server(Speaker):
    def __init__(self, name: str, number: int, handle: weights.Handle) -> None:
        super().__init__(name, torch.bfloat16)
        self.number, self.reader = number, weights.Reader(handle)

    def speak(self) -> tuple[str, str]:
        """The next word, and a line that tells it."""
        with torch.inference_mode():
            odds, token = self.next_word_odds().max(0)
        word, version = self.tokenizer.decode(token), self.reader.version or 0
        return word, f'reader {self.number}, version {version}: "{PROMPT}{word}" ({odds.exp():.0%})'

    def follow(self, make_bar: Any) -> tuple[str, str]:
        bar = make_bar(desc=f"reader {self.number}", unit="MB", position=self.number)

        def progress(done: int, total: int) -> None:
            bar.total = total // 10**6
            bar.update(done // 10**6 - bar.n)

        self.reader.pull(self.model, after=self.reader.version, progress=progress)
        bar.close()
        return self.speak()


def show(outputs: list[tuple[str, str]], taught: str | None = None) -> bool:
    if taught is not None:
        tqdm.write(f'the trainer has learnt "{PROMPT}{taught}"')
    tqdm.write("\n".join(line for _, line in outputs))
    sys.stdout.flush()
    return all(word == taught for word, _ in outputs)


def under_ray(name: str, readers: int) -> bool:
    import ray.experimental.tqdm_ray  # torchrun needs no Ray.

    bar = partial(ray.experimental.tqdm_ray.tqdm, flush_interval_s=0)  # The driver draws the actors' bars.
    ray.init(logging_level="warning")
    actor = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")
    trainer = actor(Trainer).remote(name)
    servers = [actor(Server).remote(name, number, trainer.handle.remote()) for number in range(readers)]
    show(ray.get([server.speak.remote() for server in servers]))
    verdicts = []
    for word in WORDS:
        ray.get(trainer.teach.remote(word))
        verdicts.append(show(ray.get([server.follow.remote(bar) for server in servers]), word))
    return all(verdicts)


def under_torchrun(name: str) -> bool:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks < 2:
        sys.exit("start at least two ranks: half of them train, and the others read")
    trainers = ranks // 2
    group = dist.new_group(list(range(trainers)))
    trainer = Trainer(name, group if trainers > 1 else None) if rank < trainers else None
    handles: list[Any] = [trainer and trainer.handle()]
    dist.broadcast_object_list(handles)
    server = Server(name, rank - trainers, handles[0]) if trainer is None else None

    def share(output: tuple[str, str] | None, taught: str | None = None) -> bool:
        outputs: list[Any] = [None] * ranks
        dist.all_gather_object(outputs, output)
        return rank != 0 or show(outputs[trainers:], taught)

    share(server.speak() if server else None)
    verdicts = []
    for word in WORDS:
        if trainer is not None:
            trainer.teach(word)
        dist.barrier()  # Only so that the bars show the pull's own speed.
        verdicts.append(share(server.follow(partial(tqdm, leave=False, mininterval=0)) if server else None, word))
    dist.destroy_process_group()
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on Hugging Face, or a folder")
    parser.add_argument("--readers", type=int, default=2, help="under Ray")
    options = parser.parse_args()
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    return 0 if (under_torchrun(options.model) if is_torchrun else under_ray(options.model, options.readers)) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Seeded traffic of our own, in Mooncake's format, for cases that vLLM's scheduler has also run."""

import random
from itertools import count


def _row(time_ms, ids, length, output_length):
    fields = {"timestamp": round(time_ms), "input_length": length, "output_length": output_length}
    return fields | {"block_size": 16, "hash_ids": ids[: -(-length // 16)]}


def bursts(rng, fresh):
    """Twelve requests at once on one new document, so that they share it within a step."""
    for burst in range(25):
        document = fresh(rng.randint(20, 300))
        for _ in range(12):
            ids = document + fresh(rng.randint(1, 8))
            yield _row(900 * burst, ids, 16 * len(ids) - rng.randrange(16), rng.randint(1, 90))


def long_replies(rng, fresh):
    """Short prompts and long replies, which preempt one another."""
    systems, time_ms = [fresh(12) for _ in range(4)], 0
    for _ in range(200):
        time_ms += rng.expovariate(1 / 300)
        ids = rng.choice(systems) + fresh(rng.randint(1, 20))
        yield _row(time_ms, ids, 16 * len(ids) - rng.randrange(16), rng.randint(100, 900))


def repeats(rng, fresh):
    """The same prompts again and again, each ending on a page boundary."""
    prompts, time_ms = [fresh(rng.randint(2, 120)) for _ in range(30)], 0
    for _ in range(300):
        time_ms += rng.expovariate(1 / 60)
        ids = prompts[int(30 * rng.random() ** 2)]
        yield _row(time_ms, ids, 16 * len(ids), rng.randint(1, 60))


def agents(rng, fresh):
    """Contexts that grow by turns, and are longer than a step."""
    tools, time_ms = fresh(100), 0
    contexts = [tools] * 8
    for _ in range(250):
        time_ms += rng.expovariate(1 / 200)
        agent = rng.randrange(8)
        ids = contexts[agent] + fresh(rng.randint(4, 90))
        contexts[agent] = ids[:-1] if len(ids) < 900 else tools
        yield _row(time_ms, ids, 16 * len(ids) - rng.randrange(16), rng.randint(5, 200))


def rows_of(name):
    serials = count()
    return list(
        globals()[name](random.Random(1), lambda blocks: [next(serials) for _ in range(blocks)])
    )

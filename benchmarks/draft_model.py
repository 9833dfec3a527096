"""What a draft model gains on chat prompts, for one client and for many.

    python benchmarks/draft_model.py BUNDLE DRAFT_BUNDLE [--clients 1 16] [--temperature 0]

The same server with and without the draft model takes turns. Each round has other prompts, and the times include them.
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from servers import Server, enginebox_command, ratios_text, started

REPLY_TOKENS = 128
LEAST_PROMPTS_IN_A_ROUND = 4
# In each four: a question, a piece of writing, code, and advice or reasoning.
PROMPTS = (
    "Why is the sky blue, and why are sunsets red?",
    "Write a short email that asks my landlord to fix the heating.",
    "Write a Python function that merges two sorted lists.",
    "A train travels 180 km in 2.5 hours. What is its average speed? Show your steps.",
    "What is the difference between a virus and a bacterium?",
    "Write the opening of a story about a lighthouse keeper.",
    "How do I find the ten largest files in a folder on Linux?",
    "I have a job interview tomorrow. How should I prepare?",
    "Explain how a bill becomes a law in the United States.",
    "Write a product description for a steel water bottle.",
    "Write an SQL query that lists the customers with no orders, and explain it.",
    "Plan a two-day visit to Rome for a family with children.",
    "What caused the First World War?",
    "Write a poem about the first snow of the year.",
    "Explain recursion to a beginner, with an example in JavaScript.",
    "What can I cook tonight with eggs, rice and spinach?",
    "How does compound interest work?",
    "Write a toast for my sister's graduation.",
    "What is the difference between a list and a tuple in Python?",
    "Should I rent or buy a home? Give the pros and cons of each.",
)


def timed_replies(
    server: Server, prompts: list[str], clients: int, temperature: float
) -> tuple[float, list[str]]:
    """Output tokens per second, and the texts."""
    begun = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        asked = [
            pool.submit(server.chat, each, REPLY_TOKENS, temperature=temperature, seed=0) for each in prompts
        ]
        replies = [each.result() for each in asked]
    rate = sum(reply["usage"]["completion_tokens"] for reply in replies) / (time.perf_counter() - begun)
    return rate, [reply["choices"][0]["message"]["content"] for reply in replies]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("draft_bundle")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    plain = enginebox_command(arguments.bundle)

    print("| Clients | Without | With drafts | Ratio |")
    with started(plain) as off, started([*plain, "--speculative-model", arguments.draft_bundle]) as on:
        for clients in arguments.clients:
            endless = itertools.cycle(PROMPTS)
            rates: dict[Server, list[float]] = {off: [], on: []}
            for index in range(arguments.rounds):
                prompts = list(itertools.islice(endless, max(clients, LEAST_PROMPTS_IN_A_ROUND)))
                texts = {}
                for server in (on, off) if index % 2 else (off, on):
                    rate, texts[server] = timed_replies(server, prompts, clients, arguments.temperature)
                    rates[server].append(rate)
                if texts[on] != texts[off]:
                    raise SystemExit("The draft model changed the output.")
            medians = " | ".join(f"{statistics.median(each):.1f}" for each in rates.values())
            print(f"| {clients} | {medians} | {ratios_text(rates[on], rates[off])} |", flush=True)


if __name__ == "__main__":
    main()

"""Runs the demo and prints its tables."""

import asyncio
import shlex
from collections.abc import Sequence
from contextlib import AsyncExitStack
from statistics import mean

import aiohttp
import msgspec
from rich.console import Console
from rich.table import Table

from router.insight.report import Report
from router.protocol.apis import CHAT
from router.tools.analysis.terminal import new_table, print_advice
from router.tools.demo.children import Child, reserved_port, running
from router.tools.demo.traffic import (
    PICTURES,
    QUESTIONS,
    SUMS,
    Answer,
    ask,
    questions,
    stamped_questions,
)

ROUTERS = {"warmroute": [], "round-robin": ["--policy", "round-robin"]}


async def show(model: str, simulated: bool, keep_running: bool) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    async with AsyncExitStack() as stack:

        async def start(name: str, *arguments: str) -> Child:
            port = stack.enter_context(reserved_port())
            return await stack.enter_async_context(running(name, port, arguments))

        session = await stack.enter_async_context(aiohttp.ClientSession())
        console.print(f"Starting two engines ({model})")
        command = ["engine", "--model", model, *(["--simulated"] if simulated else [])]
        engines = [await start(name, *command) for name in ("engine A", "engine B")]
        with console.status("Loading"):
            for engine in engines:
                await engine.until_ready(session, "/health")
                # A model's first request is slow, and neither run should pay for it.
                await ask(session, engine.url, questions(model, "warm-up")[0])

        console.print("Starting the router, and a round-robin one to compare it with")
        backends = [word for engine in engines for word in ("--backend", engine.url)]
        admin_ports = {name: str(stack.enter_context(reserved_port())) for name in ROUTERS}
        routers = [
            await start(name, "serve", *backends, "--admin-port", admin_ports[name], *policy)
            for name, policy in ROUTERS.items()
        ]
        for router in routers:
            await router.until_ready(session, "/ready")

        console.print(
            f"Asking {len(QUESTIONS)} questions about each of {len(PICTURES)} pictures, "
            "from a cold start for each router"
        )
        runs = {}
        for router in routers:
            runs[router.name] = await _ask_all(console, session, router, model)
            console.print(_answers_table(router.name, runs[router.name], engines))
        console.print(_summary_table(runs))
        admin_url = f"http://127.0.0.1:{admin_ports[routers[0].name]}"
        await _show_a_finding(console, session, routers[0].url, admin_url, model)
        if simulated:
            console.print("Simulated: the answers are filler and the times come from a model.")
        if keep_running:
            _print_invitation(console, model, routers[0].url, admin_url)
            await _until_one_exits([*engines, *routers])


async def _ask_all(
    console: Console, session: aiohttp.ClientSession, router: Child, model: str
) -> list[Answer]:
    answers = []
    planned = questions(model, router.name)
    with console.status(router.name) as status:
        for number, question in enumerate(planned, 1):
            status.update(f"{router.name}: question {number} of {len(planned)}")
            answers.append(await ask(session, router.url, question))
    return answers


async def _show_a_finding(
    console: Console, session: aiohttp.ClientSession, url: str, admin_url: str, model: str
) -> None:
    async def hit_rate(is_time_first: bool) -> float:
        with console.status("Asking"):
            planned = stamped_questions(model, is_time_first)
            return _cached_share([await ask(session, url, question) for question in planned])

    console.print("\nAn application that opens its system prompt with the time", style="bold")
    rate = await hit_rate(is_time_first=True)
    console.print(f"{SUMS} requests had {rate:.0%} of their tokens cached. The router advises:\n")
    async with session.get(f"{admin_url}/insight") as reply:
        print_advice(console, msgspec.json.decode(await reply.read(), type=Report).advice)
    rate = await hit_rate(is_time_first=False)
    console.print(f"\nWith the time behind the question, {SUMS} more had {rate:.0%} cached.\n")


def _cached_share(answers: Sequence[Answer]) -> float:
    return sum(one.cached_tokens for one in answers) / sum(one.prompt_tokens for one in answers)


def _answers_table(title: str, answers: Sequence[Answer], engines: Sequence[Child]) -> Table:
    names = {engine.url: engine.name.removeprefix("engine ") for engine in engines}
    figures = ["predicted\ncached", "actual\ncached", "TTFT\nms"]
    table = new_table(title, "question", "backend", *(f">{one}" for one in figures))
    table.add_column("answer")
    for answer in answers:
        caveat = "" if answer.basis == "exact" else f" ({answer.basis})"
        table.add_row(
            answer.question.label,
            names[answer.backend],
            "unknown" if answer.basis == "none" else f"{answer.predicted_tokens}{caveat}",
            str(answer.cached_tokens),
            f"{answer.ttft_s * 1000:.0f}",
            answer.text,
            style="green" if answer.cached_tokens else None,
        )
    return table


def _summary_table(runs: dict[str, list[Answer]]) -> Table:
    figures = ["cache hits", "prompt tokens cached", "mean TTFT ms"]
    table = new_table("Summary", "routing", *(f">{one}" for one in figures))
    for name, answers in runs.items():
        cached = [answer.cached_tokens for answer in answers]
        table.add_row(
            name,
            f"{sum(map(bool, cached))} of {len(answers)}",
            f"{_cached_share(answers):.0%}",
            f"{mean(answer.ttft_s for answer in answers) * 1000:.0f}",
        )
    return table


def _print_invitation(console: Console, model: str, url: str, admin_url: str) -> None:
    text = "I am new to serving language models, so tell me in one short sentence what a cache is."
    body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 32}
    curl = ["curl", "-i", url + CHAT.path, "-H", "Content-Type: application/json"]
    console.print("\nSend this twice, and watch the x-warmroute-cached-tokens header:\n")
    console.print(shlex.join([*curl, "-d", msgspec.json.encode(body).decode()]), soft_wrap=True)
    console.print(
        f"\nThe status page is at {admin_url}, and its JSON at {admin_url}/state", soft_wrap=True
    )
    console.print("Press Ctrl-C to stop.")


async def _until_one_exits(children: Sequence[Child]) -> None:
    exits = {asyncio.create_task(child.process.wait()): child for child in children}
    done, _ = await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
    raise exits[done.pop()].failure()

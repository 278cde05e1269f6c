"""Whether a prefix-LM model's largest media item fits its backends' steps."""

import asyncio
import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from router.tools.budget.families import Json
from router.tools.budget.lookup import Budget, BudgetError, look_up
from router.tools.doctor.servers import Answer, Engine


async def look_up_in_time(
    model: str, processor_kwargs: Json, timeout_s: float, always: bool = True
) -> Budget:
    """Raises BudgetError."""
    result: Future[Budget] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(look_up(model, processor_kwargs, always=always))
        except Exception as error:
            result.set_exception(error)

    # An executor's thread would keep the process alive for as long as a download stalls.
    threading.Thread(target=work, daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(result), timeout_s)
    except TimeoutError:
        raise BudgetError(f"the look-up of {model} took over {timeout_s:g} s") from None


async def check_budgets(engines: Sequence[Engine]) -> None:
    """`engines` have one model. Nothing is looked up unless the settings speak of budgets."""
    engines = [engine for engine in engines if engine.generates and engine.identity.base]
    if not engines:
        return
    first = engines[0]
    settings, report = first.model_settings, first.visit.report
    if not settings.prefix_lm and not any(one.settings.max_num_batched_tokens for one in engines):
        return
    budget, subject = None, f"models.{first.model}"
    try:
        budget = await look_up_in_time(
            first.identity.group.model or first.names[0],
            settings.mm_processor_kwargs,
            first.visit.patience.budget_s,
            always=settings.prefix_lm,
        )
    except BudgetError as error:
        report.skip("budget", subject, f"has no known floor: {error}")
    if settings.prefix_lm:
        if budget and not budget.floors:
            report.skip("budget", subject, " ".join(["has no known floor.", *budget.notes]))
        await asyncio.gather(*(_check_engine(engine, budget) for engine in engines))
    elif budget and budget.prefix_lm:
        problem = "is a prefix-LM model, but the router does not know, so it ignores the budgets"
        report.warn("budget", subject, problem, f"Set {subject}.prefix_lm: true.")


async def _check_engine(engine: Engine, budget: Budget | None) -> None:
    report, stated = engine.visit.report, engine.settings.max_num_batched_tokens
    actual = await _actual_budget(engine)
    modality, floor = (budget and budget.largest()) or ("", 0)
    if actual and (stated or floor) > actual:
        report.fail(
            "budget",
            engine.url,
            f"has steps of {actual:,} tokens, but may be sent an item of {stated or floor:,}, "
            "on which it would hang",
            f"Set its max_num_batched_tokens to {actual} in the router's settings, or start it "
            f"with --max-num-batched-tokens {stated or floor}.",
        )
    elif stated and stated < floor:
        report.warn(
            "budget",
            engine.url,
            f"has steps of {stated:,} tokens, so it is sent no {modality} of {floor:,}",
            f"Start it with --max-num-batched-tokens {floor}, and say so in the router's settings.",
        )
    elif floor and (known := actual or stated):
        has = "has" if actual else "is stated to have"
        fit = f"{has} steps of {known:,} tokens, which fit the largest {modality} ({floor:,})"
        report.ok("budget", engine.url, fit)
    elif floor:
        report.skip("budget", engine.url, f"has no stated budget; it needs {floor:,} tokens")


async def _actual_budget(engine: Engine) -> int | None:
    """Only an engine in development mode tells."""
    with contextlib.suppress(OSError):
        page = await engine.get("/server_info?config_format=json", engine.visit.patience.request_s)
        tokens = Answer(*page).at("vllm_config", "scheduler_config", "max_num_batched_tokens")
        return tokens if isinstance(tokens, int) else None
    return None

"""From a grouped product's shape to a plan. The groups' sizes are unknown here, so a plan must suit any."""

from finegemm.backends.hopper import catalogue
from finegemm.backends.hopper.device import Device
from finegemm.backends.hopper.plan import Plan, Problem
from finegemm.backends.hopper.variants import SHARED_BYTES, Schedule, Variant
from finegemm.backends.interface import Groups
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings

LARGE_GROUP = 2048  # mean rows from which a group's last, partly filled tiles no longer count


def steps_across(plan: Plan, problem: Problem) -> int:
    # A gated tile has a gate column and an up column for each of the result's.
    return ceil_div(problem.n * (1 + (plan.variant.schedule == "gated")), plan.step[1])


def _most_steps(plan: Plan, problem: Problem, groups: Groups) -> int:
    down = ceil_div(problem.m, plan.step[0])
    if groups.cumulative and plan.variant.schedule != "k":
        return min(down + groups.number, problem.m) * steps_across(plan, problem)
    return groups.number * down * steps_across(plan, problem)


def sharings(variant: Variant) -> tuple[str, ...]:
    """Gathered rows cannot be shared, and more than 128 must be: a block's boxes are no higher."""
    return ("", "b") if variant.schedule == "gated" else ("a",) if variant.rows > 128 else ("", "a", "b")


def launch_of(variant: Variant, shared: str, problem: Problem, groups: Groups, device: Device, num_sms: int) -> Plan:
    outline = Plan(variant, shared=shared, stages=variant.stages_within(SHARED_BYTES, 1))
    room = min(device.clusters[outline.sharers - 1], (num_sms or device.sms) // outline.sharers)
    return outline._replace(clusters=min(room, _most_steps(outline, problem, groups)))


def _tile_and_sharing(family: tuple[Variant, ...], problem: Problem, groups: Groups) -> tuple[Variant, str]:
    first, last = family[0], family[-1]
    mean_rows = problem.m / groups.number if groups.cumulative else 0
    if first.schedule == "gated":
        return first, "b" * (mean_rows > first.rows)
    if first.schedule == "rows" and mean_rows >= LARGE_GROUP:
        return first, "b"
    return last, "a" * (problem.n > last.columns)


def plan(schedule: Schedule, problem: Problem, groups: Groups, device: Device, settings: Settings) -> Plan:
    box_dtype = problem.out_dtype if problem.boxes else None
    family = catalogue.grouped_family(schedule, problem.dtype, box_dtype, problem.column_scales, problem.b_k_major)
    variant, shared = (family[0], "") if settings.num_sms == 1 else _tile_and_sharing(family, problem, groups)
    return launch_of(variant, shared, problem, groups, device, settings.num_sms)

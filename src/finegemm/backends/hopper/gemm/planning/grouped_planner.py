"""From a grouped product's shape to a plan. The groups' sizes are unknown here, so a plan must suit any."""

from finegemm.backends.hopper.common.device import SHARED_BYTES, Device
from finegemm.backends.hopper.gemm.planning import families
from finegemm.backends.hopper.gemm.planning.config import Plan, Problem
from finegemm.backends.hopper.gemm.variants import Schedule, Variant
from finegemm.backends.interface import Groups
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings

# Two blocks that share the weights load the least, and stream a small group's weights in the finest steps. But they
# take its rows 128 at a time, and at these mean sizes many groups end just past a step.
AWKWARD_ROWS = range(208, 768)


def steps_across(plan: Plan, problem: Problem) -> int:
    # A gated tile has a gate column and an up column for each of the result's.
    return ceil_div(problem.n * (1 + (plan.variant.schedule == "gated")), plan.step[1])


def _most_steps(plan: Plan, problem: Problem, groups: Groups) -> int:
    down = ceil_div(problem.m, plan.step[0])
    if groups.form != "counts" and plan.variant.schedule != "k":
        return min(down + groups.number, problem.m) * steps_across(plan, problem)
    return groups.number * down * steps_across(plan, problem)


def launch_of(variant: Variant, shared: str, problem: Problem, groups: Groups, device: Device, num_sms: int) -> Plan:
    outline = Plan(variant, shared=shared, stages=variant.stages_within(SHARED_BYTES, 1))
    room = min(device.clusters[outline.sharers - 1], (num_sms or device.sms) // outline.sharers)
    return outline._replace(clusters=min(room, _most_steps(outline, problem, groups)))


def _sharing(variant: Variant, problem: Problem, groups: Groups) -> str:
    awkward = groups.form != "counts" and problem.m // groups.number in AWKWARD_ROWS
    if variant.schedule != "k" and not awkward:
        return "b"
    # Gathered rows cannot be shared.
    return "a" if variant.schedule != "gated" and problem.n > variant.columns else ""


def plan(schedule: Schedule, problem: Problem, groups: Groups, device: Device, settings: Settings) -> Plan:
    box_dtype = problem.out_dtype if problem.boxes else None
    variant = families.grouped_variant(schedule, problem.dtype, box_dtype, problem.column_scales, problem.b_k_major)
    shared = "" if settings.num_sms == 1 else _sharing(variant, problem, groups)
    return launch_of(variant, shared, problem, groups, device, settings.num_sms)

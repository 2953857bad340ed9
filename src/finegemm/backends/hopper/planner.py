from finegemm.backends.hopper.plan import *
def plan(problem, device, settings): return Plan(Variant(problem.dtype,64,16,swapped=True,column_scales=True),1,"",8,8)

"""Who sends which rows to whom, in which step. This is host code, run once for a partition and a mask.

A `Partition` and a mask give the `CommSchedule` of the whole ring. From it, each rank makes its own
`RingPlan`, which the loop follows. A layout keeps its plans in a `PlanCache`, and gets them from the
`planner`.
"""
